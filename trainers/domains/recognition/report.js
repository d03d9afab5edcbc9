// Recognition's part of `launcher report`. For each verification set, it shows
// the ROC of every listed run, and the scores and the worst pairs of one of them.

const KINDS = { genuine: "#0ba5bd", impostor: "#d6336c" };

class Verification {
  constructor(view, name) {
    const part = document.getElementById("verification").content.firstElementChild.cloneNode(true);
    Object.assign(this, { part, view, name, runs: [] });
    part.querySelector("h2").textContent = `Verification on ${name}`;
    this.choice = part.querySelector("select");
    this.choice.onchange = () => view.select(this.runs[this.choice.selectedIndex]);
    view.section.querySelector(".more").before(part);
    view.parts.push(this);
    view.charts.push(this.addRoc(), this.addScores());
  }

  get plots() {
    return this.run?.plots[this.name] ?? {};
  }

  addRoc() {
    const { view, name } = this;
    const plan = (log) => {
      const marks = view.charted.flatMap((run) => {
        const { far, tar } = run.plots[name]?.roc ?? {};
        // The run reports its TAR at these rates, so the pointer snaps to them.
        const notable = far?.flatMap((rate, index) => (rate.toExponential().startsWith("1e") ? index : []));
        return far ? { run, x: far, y: tar, notable } : [];
      });
      const xAxis = numberAxis([1, ...marks.map((mark) => mark.x[0])], log, 0);
      return { xAxis, yAxis: numberAxis([1, ...marks.map((mark) => mark.y[0])], false, 0.04), marks };
    };
    const describe = ({ x, y }, i) => `TAR ${formatScore(y[i])} at FAR ${x[i].toExponential()}`;
    const title = "ROC: TAR against FAR";
    return new Chart(this.part.querySelector(".charts"), view, { title, plan, describe, log: true });
  }

  addScores() {
    const plan = (log) => {
      const scores = this.plots.scores;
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
    const view = { pointed: [], point: (_, tip) => this.view.point(tip ? [this.run] : [], tip), choosePointed() {} };
    const title = "Share of the pairs, by cosine";
    const chart = new Chart(this.part.querySelector(".charts"), view, { title, plan, describe: (mark, i) => mark.text(i) });
    const keys = Object.entries(KINDS).map(([kind, colour]) => legendKey(kind, colour));
    this.threshold = legendKey("", "var(--text)");
    chart.plot.after(element("p", { className: "legend" }, ...keys, this.threshold));
    return chart;
  }

  update() {
    const { listed, selected } = this.view;
    this.runs = listed.filter((run) => run.plots[this.name]);
    this.run = this.runs.includes(selected) ? selected : this.runs[0];
    this.part.hidden = !this.run;
    this.choice.replaceChildren(...this.runs.map((run) => new Option(run.name, "", false, run === this.run)));
    const { scores, pairs } = this.plots;
    this.threshold.textContent = scores ? `${scores.label} ${scores.threshold.toFixed(3)}` : "";
    const card = ({ cosine, names, images }) =>
      element(
        "figure",
        {},
        element("div", {}, ...images.map((image, i) => element("img", { src: `data:image/jpeg;base64,${IMAGES[image]}`, alt: names[i] }))),
        element("figcaption", {}, cosine.toFixed(3)),
        ...names.map((name) => element("p", { className: "faint" }, name)),
      );
    this.part.querySelector(".worst").hidden = !pairs;
    this.part.querySelectorAll(".pairs").forEach((row, index) => {
      row.replaceChildren(...(pairs?.pairs ?? []).filter((pair) => pair.same === (index === 0)).map(card));
    });
  }
}

DOMAIN_PARTS.push((view) => {
  const isVerification = ([, plots]) => plots.roc || plots.scores || plots.pairs;
  const sets = view.runs.flatMap((run) => Object.entries(run.plots).filter(isVerification));
  for (const name of new Set(sets.map(([name]) => name))) new Verification(view, name);
});
