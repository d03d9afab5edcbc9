// Ties each ranking's table to its charts. Text from runs only ever goes into textContent.

const COLOURS = ["#2f6fde", "#e8710a", "#1a9e63", "#d6336c", "#8a5cf0", "#0ba5bd", "#b08900", "#a0522d"];
const COLOURED_AT_FIRST = 6;
const CURVES_AT_FIRST = 3;
const MOST_CATEGORIES = 8; // a number with more values than this gets no tick for each

const naturally = new Intl.Collator("en", { numeric: true }).compare;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 }).format;
const asNumber = (text) => (text === "" ? NaN : Number(text.replace(/^\((.*)\)$/, "$1")));

function compareCells(a, b) {
  const [x, y] = [asNumber(a), asNumber(b)];
  // Numbers come before text.
  if (Number.isNaN(x)) return Number.isNaN(y) ? naturally(a, b) : 1;
  return Number.isNaN(y) ? -1 : x - y;
}

class View {
  constructor(section, data) {
    Object.assign(this, data, { section, charts: [], pointed: null });
    this.others = section.querySelector(".others");
    this.others.onchange = () => this.draw();
    this.wireTable(section.querySelector(".runs"));
    section.querySelector(".filter").oninput = (event) => this.filter(event.target.value);
    this.addCurves(section.querySelector(".curves"));
    for (const addPart of DOMAIN_PARTS) addPart(section, this);
    this.addSweptKeys(section.querySelector(".swept"));
    this.colourFirst(COLOURED_AT_FIRST);
  }

  wireTable(table) {
    this.body = table.tBodies[0];
    this.runs.forEach((run, index) => {
      run.row = this.body.rows[index];
      run.box = run.row.querySelector("input");
      run.pairs = this.keys.flatMap((key, i) => (run.settings[i] ? `${key}=${run.settings[i]}` : []));
      run.box.onchange = () => this.toggle(run);
      run.row.onpointerenter = () => this.point(run);
      run.row.onpointerleave = () => this.point(null);
    });
    this.all = table.tHead.querySelector("input");
    this.all.onchange = () => this.colourFirst(this.all.checked ? COLOURS.length : 0);
    for (const button of table.tHead.querySelectorAll("button")) {
      button.onclick = () => this.sort(button.parentElement);
    }
  }

  sort(header) {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const text = (run) => run.row.cells[header.cellIndex].textContent;
    const filled = this.runs.filter((run) => text(run));
    const empty = this.runs.filter((run) => !text(run));
    filled.sort((a, b) => sign * compareCells(text(a), text(b)));
    this.runs = [...filled, ...empty];
    this.body.append(...this.runs.map((run) => run.row));
  }

  filter(query) {
    const words = query.toLowerCase().split(/\s+/);
    for (const run of this.runs) {
      const status = run.row.querySelector(".status").textContent;
      const texts = [run.name, status, ...run.pairs].map((text) => text.toLowerCase());
      // seed=1 must not find seed=10.
      const has = (word) => texts.some((text) => (/=./.test(word) ? text.endsWith(word) : text.includes(word)));
      run.row.hidden = !words.every(has);
    }
    this.draw();
  }

  get listed() {
    return this.runs.filter((run) => !run.row.hidden);
  }

  get charted() {
    return this.listed.filter((run) => run.colour || this.others.checked);
  }

  setColour(run, colour) {
    run.colour = colour;
    run.box.checked = Boolean(colour);
    run.box.style.accentColor = colour ?? "";
  }

  colourFirst(count) {
    for (const run of this.runs) this.setColour(run, null);
    this.listed.slice(0, count).forEach((run, index) => this.setColour(run, COLOURS[index]));
    this.draw();
  }

  toggle(run) {
    const uses = (colour) => this.runs.filter((other) => other.colour === colour).length;
    const leastUsed = COLOURS.reduce((best, colour) => (uses(colour) < uses(best) ? colour : best));
    this.setColour(run, run.colour ? null : leastUsed);
    this.draw();
  }

  togglePointed() {
    if (this.pointed) this.toggle(this.pointed);
  }

  draw() {
    this.all.checked = this.runs.some((run) => run.colour);
    for (const chart of this.charts) chart.draw();
  }

  point(run, tip) {
    if (run !== this.pointed) {
      this.pointed?.row.classList.remove("pointed");
      run?.row.classList.add("pointed");
      this.pointed = run;
      for (const chart of this.charts) chart.drawPointed();
    }
    const box = document.getElementById("tip");
    box.hidden = !tip;
    if (!tip) return;
    box.textContent = [tip.text, run.name, ...run.pairs].join("\n");
    const beside = (at, size, limit) => `${Math.max(0, at + size + 32 < limit ? at + 14 : at - size - 14)}px`;
    box.style.left = beside(tip.event.clientX, box.offsetWidth, innerWidth);
    box.style.top = beside(tip.event.clientY, box.offsetHeight, innerHeight);
  }

  addCurves(part) {
    const [first, more] = part.querySelectorAll(".charts");
    part.hidden = !this.metrics.length;
    more.parentElement.hidden = this.metrics.length <= CURVES_AT_FIRST;
    more.previousElementSibling.textContent += ` (${this.metrics.length - CURVES_AT_FIRST})`;
    this.metrics.forEach((metric, index) => {
      const plan = (log) => {
        const runs = this.charted.filter((run) => run.curves[metric]);
        const marks = runs.map((run) => ({ run, ...run.curves[metric] }));
        const heights = marks.flatMap((m) => (m.low && m.run.colour ? [...m.low, ...m.high] : m.y));
        const xAxis = numberAxis(marks.flatMap((mark) => [mark.x[0], mark.x.at(-1)]), false, 0);
        xAxis.ticks = xAxis.ticks.flatMap(([x]) => (Number.isInteger(x) && x >= 0 ? [[x, compact(x)]] : []));
        return { xAxis, yAxis: numberAxis(heights.filter((y) => y !== null), log, 0.04), marks };
      };
      const describe = ({ x, y, low, high }, i) =>
        low && low[i] !== high[i]
          ? `${formatNumber(y[i])} around step ${x[i]} (${formatNumber(low[i])} to ${formatNumber(high[i])})`
          : `${formatNumber(y[i])} at step ${x[i]}`;
      this.charts.push(new Chart(index < CURVES_AT_FIRST ? first : more, this, { title: metric, plan, describe }));
    });
  }

  addSweptKeys(part) {
    for (const key of this.swept) {
      const valueOf = (run) => run.settings[this.keys.indexOf(key)];
      const scored = this.runs.filter((run) => run.score !== null && valueOf(run));
      const values = [...new Set(scored.map(valueOf))].sort(compareCells);
      if (!values.length) continue;
      const numbers = values.map(asNumber);
      const continuous = values.length > MOST_CATEGORIES && numbers.every(Number.isFinite);
      // Runs with the same value are spread sideways, so that none hides another.
      const spread = (index) => (((index * 0.618 + 0.5) % 1) - 0.5) * 0.3;
      const place = (run, index) => (continuous ? asNumber(valueOf(run)) : values.indexOf(valueOf(run)) + spread(index));
      const all = scored.map((run, index) => ({ run, x: [place(run, index)], y: [run.score] }));
      const plan = (log) => {
        const marks = all.filter((mark) => !mark.run.row.hidden);
        const xAxis = continuous ? numberAxis(numbers, log, 0.04) : categoryAxis(values);
        return { xAxis, yAxis: numberAxis(marks.map((mark) => mark.y[0]), false, 0.06), marks };
      };
      const describe = (mark) => `${this.objective} ${formatNumber(mark.y[0])}`;
      // Log-uniform draws crowd the low end of a linear axis.
      const canLog = continuous && numbers[0] > 0;
      const log = canLog && numbers[Math.floor(numbers.length / 2)] < numbers.at(-1) / 4;
      part.hidden = false;
      this.charts.push(new Chart(part.querySelector(".charts"), this, { title: key, plan, describe, log, canLog }));
    }
  }
}

const sections = document.querySelectorAll("section");
const views = JSON.parse(document.getElementById("data").textContent).map((data, i) => new View(sections[i], data));
matchMedia("(prefers-color-scheme: dark)").onchange = () => views.forEach((view) => view.draw());
