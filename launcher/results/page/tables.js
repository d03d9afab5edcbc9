// The two tables of a ranking: its runs, and their means.

const naturally = new Intl.Collator("en", { numeric: true }).compare;

function compareCells(a, b) {
  const [x, y] = [a, b].map((text) => asNumber(text.replace(/^\((.*)\)$/, "$1")));
  // Numbers come before text.
  if (Number.isNaN(x)) return Number.isNaN(y) ? naturally(a, b) : 1;
  return Number.isNaN(y) ? -1 : x - y;
}

// Formats a number as `launcher runs` does, in the notation of `like`.
function formatScore(value, like = value) {
  const size = Math.abs(like);
  return size === 0 || (size >= 0.01 && size < 1e5) ? value.toFixed(4) : value.toExponential(3);
}

class RunTable {
  constructor(table, view) {
    Object.assign(this, { table, view, body: table.tBodies[0] });
    const rows = [...this.body.rows];
    view.runs.forEach((run, index) => {
      run.row = rows[index];
      run.box = run.row.querySelector("input");
      run.box.onchange = () => view.tick(run, run.box.checked);
      const choose = (event) => event.target !== run.box && view.select(view.selected === run ? null : run);
      run.row.onclick = choose;
      run.row.onkeydown = (event) => event.key === "Enter" && choose(event);
      run.row.onpointerenter = () => view.point([run]);
      run.row.onpointerleave = () => view.point([]);
    });
    this.all = table.tHead.querySelector("input");
    this.all.onchange = () => view.tickFirst(this.all.checked);
    for (const button of table.tHead.querySelectorAll("button")) {
      button.onclick = () => this.sort(button.parentElement);
    }
  }

  sort(header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const text = (run) => run.row.cells[header.cellIndex].textContent;
    const isEmpty = (run) => ["", "nan", "(nan)"].includes(text(run));
    const filled = this.view.runs.filter((run) => !isEmpty(run));
    filled.sort((a, b) => sign * compareCells(text(a), text(b)));
    this.body.append(...[...filled, ...this.view.runs.filter(isEmpty)].map((run) => run.row));
    this.update();
  }

  update() {
    const { runs, listed, selected } = this.view;
    for (const run of runs) {
      run.row.hidden = !run.isListed;
      run.row.classList.toggle("selected", run === selected);
      run.box.checked = Boolean(run.colour);
      run.box.style.accentColor = run.colour ?? "";
    }
    this.all.checked = listed.some((run) => run.colour);
    this.body.querySelector(".details")?.remove();
    selected?.row.after(this.details(selected));
  }

  details({ name, cause, best, metrics, row }) {
    const entry = ([key, value]) =>
      element("div", {}, element("dt", {}, key), element("dd", {}, value === null ? "nan" : formatNumber(value)));
    const isScore = ([key]) => /^(val|test)\//.test(key);
    const entries = Object.entries(metrics).sort((a, b) => isScore(b) - isScore(a));
    const sentences = [cause, best && `The best ${this.view.objective} was ${formatScore(best.value)}, at step ${best.step}.`];
    const content = element(
      "div",
      {},
      element("p", {}, element("code", {}, name)),
      ...sentences.filter(Boolean).map((text) => element("p", {}, text)),
      element("dl", {}, ...entries.map(entry)),
    );
    return element("tr", { className: "details" }, element("td", { colSpan: row.cells.length }, content));
  }
}

// The means are those of the listed runs. Each still counts the runs that the filter hides as missing.
class MeanTable {
  constructor(table, view) {
    Object.assign(this, { table, view });
  }

  update() {
    const { groups, runs, objective, mode } = this.view;
    const listed = groups.flatMap(({ samples, expected }) => {
      const kept = samples.map((sample) => sample.map((index) => runs[index]).filter((run) => run.isListed));
      const finished = kept.map((sample) => sample.filter((run) => run.finished)).filter((sample) => sample.length);
      const mean = summarize(finished, objective).mean;
      const cost = Number.isNaN(mean) ? Number.MAX_VALUE : mode === "max" ? -mean : mean;
      return kept.flat().length ? [{ members: kept.flat(), finished, expected, cost }] : [];
    });
    listed.sort((a, b) => a.cost - b.cost);
    this.table.tBodies[0].replaceChildren(...listed.map((group) => this.row(group)));
  }

  row({ members, finished, expected }) {
    const { view } = this;
    const scoreCell = (metric) => {
      const { mean, deviation, count } = summarize(finished, metric);
      const parts = [count && formatScore(mean), count > 1 && `± ${formatScore(deviation, mean)}`];
      const note = count < finished.length ? [element("span", { className: "incomplete" }, ` (${count} of ${expected})`)] : [];
      const className = metric === view.objective ? "number score" : "number";
      return element("td", { className }, parts.filter(Boolean).join(" "), ...note);
    };
    const isWhole = finished.length === expected;
    const settings = view.swept.map((key) => view.cellOf(members[0], key));
    return element(
      "tr",
      { onpointerenter: () => view.point(members), onpointerleave: () => view.point([]) },
      ...settings.map((text) => element("td", { title: text }, text)),
      ...view.columns.map(scoreCell),
      element("td", { className: isWhole ? "number" : "number incomplete" }, isWhole ? expected : `${finished.length} of ${expected}`),
    );
  }
}

// Returns a metric's mean and sample standard deviation. Each sample is a list of runs.
function summarize(samples, metric) {
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const finite = samples.map((runs) => runs.map((run) => run.metrics[metric]).filter(Number.isFinite));
  const values = finite.filter((each) => each.length).map((each) => sum(each) / each.length);
  const mean = sum(values) / values.length;
  const deviation = Math.sqrt(sum(values.map((value) => (value - mean) ** 2)) / (values.length - 1));
  return { mean, deviation, count: values.length };
}
