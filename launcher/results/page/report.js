// Ties each ranking's tables to its charts, and the filter to both.

const COLOURS = ["#2f6fde", "#e8710a", "#1a9e63", "#d6336c", "#8a5cf0", "#0ba5bd", "#b08900", "#a0522d"];
const COLOURED_AT_FIRST = 6;
const CURVES_AT_FIRST = 3;
const MOST_CATEGORIES = 8; // a number with more values than this gets no tick for each

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 }).format;

// Makes tabs of the buttons. `show` is given the index of the chosen one.
function wireTabs(buttons, show) {
  const choose = (chosen) => {
    buttons.forEach((button, index) => (button.ariaPressed = index === chosen));
    show(chosen);
  };
  buttons.forEach((button, index) => (button.onclick = () => choose(index)));
  choose(0);
  return choose;
}

// One ranking. Its `runs` are in the order of their rank, and `listed` are those that pass the filter.
class View {
  constructor(section, data) {
    Object.assign(this, data, { section, pointed: [], selected: null, listed: [], charts: [] });
    for (const run of this.runs) run.pairs = this.keys.flatMap((key, i) => (run.cells[i] ? `${key}=${run.cells[i]}` : []));
    this.filter = new Filter(this);
    this.addTables();
    this.addControls();
    this.addCurves();
    this.addSweptKeys(section.querySelector(".swept"));
    for (const addPart of DOMAIN_PARTS) addPart(this);
  }

  cellOf(run, key) {
    return run.cells[this.keys.indexOf(key)];
  }

  valuesOf(key, runs) {
    return [...new Set(runs.map((run) => this.cellOf(run, key)).filter(Boolean))].sort(compareCells);
  }

  get charted() {
    return this.listed.filter((run) => run.colour || this.others.checked);
  }

  addTables() {
    const tables = this.section.querySelectorAll("table");
    tables[0].style = "min-width: 0; width: max-content";
    this.section.style.setProperty("--table-width", `${tables[0].offsetWidth + 16}px`);
    tables[0].style = "";
    // Each of the parts has a method `update`, which is called when the runs to show have changed.
    this.parts = [new RunTable(tables[0], this), new MeanTable(tables[1], this)];
    const show = (chosen) => tables.forEach((table, index) => (table.hidden = index !== chosen));
    this.showTable = wireTabs(this.section.querySelectorAll(".tabs button"), show);
  }

  addControls() {
    this.others = this.section.querySelector(".others");
    this.others.onchange = () => this.update();
    this.colouring = this.section.querySelector(".colouring");
    this.colouring.append(...this.swept.map((key) => new Option(key, key)));
    this.colouring.parentElement.hidden = !this.swept.length;
    this.colouring.onchange = () => this.recolour();
  }

  // Lists the runs that pass, and returns the query's keys that they don't have.
  applyFilter(query) {
    const { passes, unknown } = this.filter.parse(query);
    for (const run of this.runs) run.isListed = passes(run);
    this.listed = this.runs.filter((run) => run.isListed);
    if (!this.selected?.isListed) this.selected = null;
    this.recolour();
    return unknown;
  }

  update() {
    for (const part of [...this.parts, ...this.charts]) part.update();
  }

  // Colours the runs by a setting, or else the best of those listed. What the user has ticked stays.
  recolour() {
    const key = this.colouring.value;
    const colours = key ? this.coloursOfValues(key) : new Map();
    for (const run of this.runs) run.colour = key && run.ticked !== false ? colours.get(this.cellOf(run, key)) : null;
    if (!key) {
      const wanted = (run, place) => run.ticked ?? place < COLOURED_AT_FIRST;
      this.listed.filter(wanted).forEach((run, index) => (run.colour = COLOURS[index % COLOURS.length]));
    }
    const keys = [...colours].filter((_, index) => index % Math.ceil(colours.size / MOST_CATEGORIES) === 0);
    const legend = this.section.querySelector(".plots > .legend");
    legend.replaceChildren(...keys.map(([value, colour]) => legendKey(value, colour)));
    legend.hidden = !key;
    this.update();
  }

  coloursOfValues(key) {
    const values = this.valuesOf(key, this.listed);
    const graded = (index) => `oklch(0.62 0.17 ${270 - (240 * index) / (values.length - 1)})`;
    const isScale = values.length > COLOURS.length || (values.length > 3 && values.map(asNumber).every(Number.isFinite));
    return new Map(values.map((value, index) => [value, isScale ? graded(index) : COLOURS[index]]));
  }

  tick(run, ticked) {
    run.ticked = ticked;
    if (this.colouring.value) return this.recolour();
    // The other runs keep their colours.
    const uses = (colour) => this.listed.filter((other) => other.colour === colour).length;
    run.colour = ticked ? COLOURS.reduce((best, colour) => (uses(colour) < uses(best) ? colour : best)) : null;
    this.update();
  }

  tickFirst(ticked) {
    for (const run of this.listed) run.ticked = ticked ? undefined : false;
    this.recolour();
  }

  select(run) {
    this.selected = run;
    this.update();
    run?.row.nextElementSibling.scrollIntoView({ block: "nearest" });
    run?.row.scrollIntoView({ block: "nearest" });
  }

  choosePointed() {
    const [run] = this.pointed;
    if (!run) return;
    if (!run.colour) this.tick(run, true);
    this.showTable(0);
    this.select(run);
  }

  point(runs, tip) {
    if (runs.length !== this.pointed.length || runs[0] !== this.pointed[0]) {
      for (const run of this.pointed) run.row.classList.remove("pointed");
      for (const run of runs) run.row.classList.add("pointed");
      this.pointed = runs;
      for (const chart of this.charts) chart.drawPointed();
    }
    const box = document.getElementById("tip");
    box.hidden = !tip;
    if (!tip) return;
    const [{ name, status, pairs }] = runs;
    box.textContent = [tip.text, status === "finished" ? name : `${name} (${status})`, pairs.join(", ")].join("\n");
    const beside = (at, size, limit) => `${Math.max(0, at + size + 32 < limit ? at + 14 : at - size - 14)}px`;
    box.style.left = beside(tip.event.clientX, box.offsetWidth, innerWidth);
    box.style.top = beside(tip.event.clientY, box.offsetHeight, innerHeight);
  }

  addCurves() {
    const more = this.section.querySelector(".more");
    more.hidden = this.curves.length <= CURVES_AT_FIRST;
    more.querySelector("summary").textContent = `More curves (${this.curves.length - CURVES_AT_FIRST})`;
    this.curves.forEach((metric, index) => {
      const isRate = /^lr(\/|$)/.test(metric); // a sweep means these to be far apart
      const plan = (log, fit) => {
        const runs = this.charted.filter((run) => run.curves[metric]);
        const marks = runs.map((run) => ({ run, ...run.curves[metric] }));
        const fitted = isRate ? marks : fit(marks, metric.endsWith("loss"));
        const heights = fitted.flatMap((m) => (m.low && m.run.colour ? [...m.low, ...m.high] : m.y));
        const xAxis = numberAxis(marks.flatMap((mark) => [mark.x[0], mark.x.at(-1)]), false, 0);
        xAxis.ticks = xAxis.ticks.flatMap(([x]) => (Number.isInteger(x) && x >= 0 ? [[x, compact(x)]] : []));
        return { xAxis, yAxis: numberAxis(heights.filter((y) => y !== null), log, 0.04), marks };
      };
      const describe = ({ x, y, low, high }, i) =>
        low && low[i] !== high[i]
          ? `${formatNumber(y[i])} around step ${x[i]} (${formatNumber(low[i])} to ${formatNumber(high[i])})`
          : `${formatNumber(y[i])} at step ${x[i]}`;
      const parent = index < CURVES_AT_FIRST ? this.section.querySelector(".curves") : more.querySelector(".charts");
      this.charts.push(new Chart(parent, this, { title: metric, plan, describe }));
    });
  }

  addSweptKeys(part) {
    for (const key of this.swept) {
      const scored = this.runs.filter((run) => run.score !== null && this.cellOf(run, key));
      const numbers = this.valuesOf(key, scored).map(asNumber);
      if (numbers.length < 2) continue;
      const continuous = numbers.length > MOST_CATEGORIES && numbers.every(Number.isFinite);
      const plan = (log, fit) => {
        const runs = scored.filter((run) => run.isListed);
        const values = this.valuesOf(key, runs);
        // Runs with the same value are spread sideways, so that none hides another.
        const spread = (index) => (((index * 0.618 + 0.5) % 1) - 0.5) * 0.5;
        const place = (text, index) => (continuous ? asNumber(text) : values.indexOf(text) + spread(index));
        const marks = runs.map((run, index) => ({ run, x: [place(this.cellOf(run, key), index)], y: [run.score] }));
        const xAxis = continuous ? numberAxis(values.map(asNumber), log, 0.04) : categoryAxis(values);
        return { xAxis, yAxis: numberAxis(fit(marks).map((mark) => mark.y[0]), false, 0.06), marks };
      };
      const describe = (mark) => `${this.objective} ${formatScore(mark.y[0])}`;
      // Log-uniform draws crowd the low end of a linear axis.
      const canLog = continuous && numbers[0] > 0;
      const log = canLog && numbers[Math.floor(numbers.length / 2)] < numbers.at(-1) / 4;
      part.hidden = false;
      this.charts.push(new Chart(part.querySelector(".charts"), this, { title: key, plan, describe, log, canLog }));
    }
  }
}

const { rankings, images: IMAGES } = JSON.parse(document.getElementById("data").textContent);
const views = [...document.querySelectorAll("section")].map((section, index) => new View(section, rankings[index]));
const [filterBox, found] = ["filter", "found"].map((id) => document.getElementById(id));
const [rankingTabs, statusButtons] = ["nav button", "header button"].map((each) => document.querySelectorAll(each));
const showRanking = wireTabs(rankingTabs, (chosen) => views.forEach((view, index) => (view.section.hidden = index !== chosen)));
const written = found.textContent;

function applyFilter(query) {
  const unknown = views.map((view) => view.applyFilter(query));
  const count = (field) => views.reduce((sum, view) => sum + view[field].length, 0);
  const typo = !count("listed") && unknown[0].find((key) => unknown.every((keys) => keys.includes(key)));
  found.textContent = typo ? `No single key is called ${typo}` : query ? `${count("listed")} of ${count("runs")} runs` : written;
  views.forEach((view, index) => (rankingTabs[index].lastChild.textContent = view.listed.length));
  for (const button of statusButtons) button.ariaPressed = query === `status=${button.dataset.status}`;
  const isEmpty = (view) => !view.listed.length;
  if (count("listed") && isEmpty(views.find((view) => !view.section.hidden))) showRanking(views.findIndex((view) => !isEmpty(view)));
}

// The filter lives in the page's address, so that Back, a reload and a link all bring it along.
const addressOf = (query) => `#${query && new URLSearchParams({ filter: query })}`;

function followAddress() {
  filterBox.value = new URLSearchParams(location.hash.slice(1)).get("filter") ?? "";
  applyFilter(filterBox.value.trim());
}

filterBox.oninput = () => {
  applyFilter(filterBox.value.trim());
  history.replaceState(null, "", addressOf(filterBox.value));
};
for (const button of statusButtons) {
  button.onclick = () => (location.hash = addressOf(button.ariaPressed === "true" ? "" : `status=${button.dataset.status}`));
}
followAddress();
addEventListener("hashchange", followAddress);
addEventListener("pageshow", (event) => event.persisted && followAddress());
matchMedia("(prefers-color-scheme: dark)").onchange = () => views.forEach((view) => view.update());
