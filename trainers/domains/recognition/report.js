// Recognition's part of `launcher report`. For each verification set, it shows
// the ROC of every run, and the scores and the worst pairs of a chosen one.

const KINDS = { genuine: "#0ba5bd", impostor: "#d6336c" };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

class Verification {
  constructor(section, view, name) {
    const part = document.getElementById("verification").content.firstElementChild.cloneNode(true);
    Object.assign(this, { part, view, name, runs: view.runs.filter((run) => run.plots[name]) });
    part.querySelector("h2").textContent = `Verification on ${name}`;
    this.choice = part.querySelector("select");
    this.choice.append(...this.runs.map((run) => new Option(run.name)));
    this.choice.parentElement.hidden = this.runs.length < 2;
    this.choice.onchange = () => this.show();
    section.querySelector(".swept").before(part);
    view.charts.push(this.addRoc(), (this.scores = this.addScores()));
    this.show();
  }

  get run() {
    return this.runs[this.choice.selectedIndex];
  }

  addRoc() {
    const { view, name } = this;
    const plan = (log) => {
      const runs = view.charted.filter((run) => run.plots[name]?.roc);
      const marks = runs.map((run) => ({ run, x: run.plots[name].roc.far, y: run.plots[name].roc.tar }));
      const xAxis = numberAxis([1, ...marks.map((mark) => mark.x[0])], log, 0);
      return { xAxis, yAxis: numberAxis([1, ...marks.map((mark) => mark.y[0])], false, 0.04), marks };
    };
    const describe = ({ x, y }, i) => `TAR ${formatNumber(y[i])} at FAR ${formatNumber(x[i], 2)}`;
    const title = "ROC: true against false accept rate";
    return new Chart(this.part.querySelector(".charts"), view, { title, plan, describe, log: true });
  }

  addScores() {
    const plan = (log) => {
      const scores = this.run.plots[this.name].scores;
      if (!scores) return { xAxis: numberAxis([]), yAxis: numberAxis([]), marks: [] };
      const shares = [...scores.genuine, ...scores.impostor].filter((share) => share > 0);
      const [least, most] = extent(shares);
      const floor = log ? least / 2 : 0;
      const x = scores.edges.flatMap((edge) => [edge, edge]);
      const marks = Object.entries(KINDS).map(([kind, colour]) => {
        const counted = [0, ...scores[kind].flatMap((share) => [share, share]), 0];
        const y = counted.map((share) => Math.max(share, floor));
        const text = (i) => `${formatNumber(100 * counted[i], 3)}% of the ${kind} pairs at ${x[i]}`;
        return { run: { colour }, x, y, low: y.map(() => floor), high: y, text };
      });
      const text = () => `${scores.label} ${formatNumber(scores.threshold, 3)}`;
      marks.push({ run: { colour: themed("text") }, x: [scores.threshold, scores.threshold], y: [floor, most], text });
      return { xAxis: numberAxis([...x, scores.threshold], false, 0.02), yAxis: numberAxis([floor, most], log, 0), marks };
    };
    // These marks are no runs, so the table points at the chosen one.
    const view = { point: (_, tip) => this.view.point(tip ? this.run : null, tip), togglePointed() {} };
    const title = "Share of the pairs, by cosine";
    const chart = new Chart(this.part.querySelector(".charts"), view, { title, plan, describe: (mark, i) => mark.text(i) });
    const key = ([kind, colour]) => element("span", { className: "status", style: `--dot: ${colour}` }, kind);
    this.threshold = key(["", "var(--text)"]);
    chart.plot.after(element("p", { className: "legend" }, ...Object.entries(KINDS).map(key), this.threshold));
    return chart;
  }

  show() {
    const { scores, pairs } = this.run.plots[this.name];
    this.threshold.textContent = scores ? `${scores.label} ${scores.threshold.toFixed(3)}` : "";
    this.scores.draw();
    const card = ({ cosine, names, images }) =>
      element(
        "figure",
        {},
        element("div", {}, ...images.map((image, i) => element("img", { src: `data:image/jpeg;base64,${image}`, alt: names[i] }))),
        element("figcaption", {}, cosine.toFixed(3)),
        ...names.map((name) => element("p", { className: "faint" }, name)),
      );
    this.part.querySelector(".worst").hidden = !pairs;
    this.part.querySelectorAll(".pairs").forEach((row, index) => {
      row.replaceChildren(...(pairs?.pairs ?? []).filter((pair) => pair.same === (index === 0)).map(card));
    });
  }
}

DOMAIN_PARTS.push((section, view) => {
  const isVerification = ([, plots]) => plots.roc || plots.scores || plots.pairs;
  const sets = view.runs.flatMap((run) => Object.entries(run.plots).filter(isVerification));
  for (const name of new Set(sets.map(([name]) => name))) new Verification(section, view, name);
});
