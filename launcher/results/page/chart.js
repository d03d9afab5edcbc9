"use strict";
// A chart on two canvases: all runs below, and the runs under the pointer above.

const MARGIN = { left: 44, right: 8, top: 8, bottom: 22 };
const REACH = 30; // pixels within which the pointer picks a line
const SNAP = 6; // pixels within which it prefers one of a mark's `notable` points

const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

// Text from runs only ever goes into the page as text nodes, as it does here.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const legendKey = (text, colour) => element("span", { className: "status", style: `--dot: ${colour}` }, text);

function formatNumber(value, digits = 5) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= 1e7) ? rounded.toExponential() : String(rounded);
}

function extent(values) {
  return values.reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
}

function roundTicks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, count) {
  const decades = Math.log10(high / low);
  if (decades < 1) return roundTicks(low, high, count);
  const ticks = [];
  for (let e = Math.floor(Math.log10(low)); 10 ** e <= high; e += Math.ceil(decades / count)) {
    ticks.push(...(decades < 2.5 ? [1, 3] : [1]).map((factor) => factor * 10 ** e));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

// An axis maps a value to a share of the plot's side, or to NaN if it has no place there.
function numberAxis(values, log, padding) {
  const scaled = log ? Math.log10 : (value) => value;
  let [low, high] = extent(values.map(scaled).filter(Number.isFinite));
  if (low > high) [low, high] = [0, 1];
  const flat = high - low <= Math.abs(high) * 1e-9;
  const room = flat ? Math.abs(high) * 0.1 || 1 : (high - low) * padding;
  [low, high] = [low - room, high + room];
  const ticks = log ? logTicks(10 ** low, 10 ** high, 6) : roundTicks(low, high, 6);
  return {
    share: (value) => (value === null || (log && value <= 0) ? NaN : (scaled(value) - low) / (high - low)),
    ticks: ticks.map((tick) => [tick, formatNumber(tick, 7)]),
  };
}

function categoryAxis(names) {
  return {
    named: true,
    share: (value) => (value + 0.5) / names.length,
    ticks: names.map((name, index) => [index, name]),
  };
}

// Returns the marks that an axis must fit. A run that goes far beyond both the typical run and the
// best one, which is first, would flatten all others. A curve that `falls` has no reason to rise
// far above its start, even if most runs do.
function withoutOutliers(marks, falls) {
  const ranges = new Map(marks.map((mark) => [mark, extent(mark.y.filter((y) => y !== null))]));
  const expected = ([mark, [low, high]]) => [low, falls ? mark.y.find((y) => y !== null) : high];
  const drawn = [...ranges].map(expected).filter(([low, high]) => low <= high);
  if (!drawn.length) return marks;
  const median = (values) => values.sort((a, b) => Math.abs(a) - Math.abs(b))[(values.length - 1) >> 1];
  const [low, high] = extent([...drawn[0], ...[0, 1].map((end) => median(drawn.map((range) => range[end])))]);
  // Final scores may well lie further apart than curves, which share their start.
  const factor = marks.every((mark) => mark.y.length === 1) ? 10 : 2;
  const room = factor * Math.max(high - low, Math.abs(low), Math.abs(high)) || Infinity;
  return marks.filter((mark) => ranges.get(mark)[0] >= low - room && ranges.get(mark)[1] <= high + room);
}

// Returns how far a point is from the line between two others, and the share of the way at which it is nearest.
function distanceToLine(x, y, x0, y0, x1, y1) {
  const [dx, dy] = [x1 - x0, y1 - y0];
  const share = Math.max(0, Math.min(1, ((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy || 1)));
  return [Math.hypot(x0 + share * dx - x, y0 + share * dy - y), share];
}

// The script of a domain adds a function here, which is given a `View` and adds its part to it.
const DOMAIN_PARTS = [];

class Chart {
  // `plan(log, fit)` gives the axes and the marks: {run, x, y}, with `low` and `high` for a range.
  // It may call `fit(marks, falls)` for those of its marks that the y axis should hold.
  // `describe(mark, index)` words one point, and `view` knows the runs that are pointed at.
  constructor(parent, view, { title, plan, describe, log = false, canLog = true }) {
    const figure = document.getElementById("chart").content.firstElementChild.cloneNode(true);
    Object.assign(this, { view, plan, describe, marks: [], stale: true, inView: false });
    this.plot = figure.querySelector(".plot");
    this.plot.ariaLabel = figure.querySelector("span").textContent = title;
    [this.all, this.log] = figure.querySelectorAll("input");
    this.log.checked = log;
    this.log.parentElement.hidden = !canLog;
    this.all.onchange = this.log.onchange = () => this.update();
    this.plot.onpointermove = (event) => this.pick(event);
    this.plot.onpointerleave = () => view.point([]);
    this.plot.onclick = () => view.choosePointed();
    parent.append(figure);
    new ResizeObserver(() => this.update()).observe(this.plot);
    new IntersectionObserver((entries) => {
      this.inView = entries.at(-1).isIntersecting;
      if (this.inView && this.stale) this.draw();
    }).observe(this.plot);
    addEventListener("beforeprint", () => this.draw());
  }

  // Only the charts in view are drawn, so that typing a filter stays quick with a thousand runs.
  update() {
    this.stale = true;
    if (this.inView) this.draw();
  }

  clear(layer) {
    const canvas = this.plot.children[layer];
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.lineJoin = "round";
    return pen;
  }

  clip(pen) {
    pen.rect(0, MARGIN.top - 5, this.width, this.bottom - MARGIN.top + 10);
    pen.clip();
  }

  fit(marks, falls = false) {
    const usual = withoutOutliers(marks, falls);
    this.all.parentElement.hidden = usual.length === marks.length;
    this.all.nextElementSibling.textContent = `${marks.length - usual.length} off scale`;
    return this.all.checked ? marks : usual;
  }

  draw() {
    [this.width, this.height] = [this.plot.clientWidth, this.plot.clientHeight];
    if (!this.width) return;
    this.stale = false;
    const { xAxis, yAxis, marks } = this.plan(this.log.checked, this.fit.bind(this));
    const [right, bottom] = [this.width - MARGIN.right, this.height - MARGIN.bottom];
    this.x = (value) => MARGIN.left + xAxis.share(value) * (right - MARGIN.left);
    // A canvas draws nothing for a line that ends very far outside it.
    this.y = (value) => bottom - Math.max(-1e3, Math.min(1e3, yAxis.share(value))) * (bottom - MARGIN.top);
    this.bottom = bottom;
    this.marks = marks.map((mark) => this.place(mark));
    const pen = this.clear(0);
    this.drawAxes(pen, xAxis, yAxis, right, bottom);
    this.clip(pen);
    const grey = themed("faint");
    const coloured = this.marks.filter((mark) => mark.run.colour).reverse();
    const faintness = Math.max(0.1, Math.min(0.4, 2 / Math.sqrt(marks.length)));
    for (const mark of this.marks.filter((mark) => !mark.run.colour)) {
      this.drawMark(pen, mark, grey, mark.x.length > 1 ? faintness : 0.45, 0.8);
    }
    const crowded = coloured.length > 12;
    for (const mark of coloured) {
      if (!crowded) this.drawRange(pen, mark, mark.run.colour, 0.08);
      this.drawMark(pen, mark, mark.run.colour, crowded ? 0.6 : 1, crowded ? 1 : 1.6);
    }
    this.drawPointed();
  }

  // Adds the mark's pixels. A single point that is off the scale stays at its edge.
  place(mark) {
    const [left, top] = [mark.x.map(this.x), mark.y.map(this.y)];
    const within = Math.max(MARGIN.top, Math.min(this.bottom, top[0]));
    const beyond = top.length === 1 && Math.sign(top[0] - within);
    return { ...mark, left, top: beyond ? [within] : top, beyond };
  }

  drawAxes(pen, xAxis, yAxis, right, bottom) {
    const [rule, faint] = [themed("rule"), themed("faint")];
    pen.font = "11px system-ui, sans-serif";
    pen.textAlign = "right";
    for (const [value, label] of yAxis.ticks) {
      const y = Math.round(this.y(value));
      pen.fillStyle = rule;
      pen.fillRect(MARGIN.left, y, right - MARGIN.left, 1);
      pen.fillStyle = faint;
      pen.fillText(label, MARGIN.left - 6, y + 4, MARGIN.left - 6);
    }
    pen.textAlign = "center";
    const room = xAxis.named ? Math.max(60, (right - MARGIN.left) / xAxis.ticks.length - 8) : Infinity;
    let taken = -Infinity;
    for (const [value, label] of xAxis.ticks) {
      let text = label;
      for (let n = label.length - 1; n > 0 && pen.measureText(text).width > room; n--) {
        text = `…${label.slice(-n)}`; // paths and targets differ at their ends
      }
      const half = pen.measureText(text).width / 2;
      const x = Math.min(this.x(value), this.width - half);
      if (x - half < taken) continue;
      pen.fillText(text, x, bottom + 17);
      taken = x + half + 4;
    }
  }

  drawMark(pen, { left, top, y, beyond }, colour, opacity, width) {
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, globalAlpha: opacity, lineWidth: width });
    const [line, dots] = [new Path2D(), new Path2D()];
    const radius = top.length > 1 ? width : 1.5 + 1.5 * width;
    top.forEach((down, i) => {
      if (Number.isNaN(down)) return;
      if (Number.isFinite(top[i - 1])) return line.lineTo(left[i], down);
      line.moveTo(left[i], down);
      if (Number.isFinite(top[i + 1])) return;
      dots.moveTo(left[i], down + (beyond ? beyond * radius : 0));
      if (!beyond) return dots.arc(left[i], down, radius, 0, 2 * Math.PI);
      for (const side of [-1, 1]) dots.lineTo(left[i] + side * radius, down - beyond * radius);
    });
    pen.stroke(line);
    pen.fill(dots);
    // A cross marks the point after which a curve was never finite again.
    const last = y.findLastIndex((value) => value !== null);
    if (last < 0 || last === y.length - 1) return;
    Object.assign(pen, { globalAlpha: 1, lineWidth: 1.5 });
    pen.stroke(new Path2D(`M${left[last] - 3} ${top[last] - 3} l6 6 m0 -6 l-6 6`));
  }

  drawRange(pen, mark, colour, opacity) {
    if (!mark.low) return;
    const edge = (values) => values.map((value, i) => [mark.left[i], this.y(value)]);
    Object.assign(pen, { fillStyle: colour, globalAlpha: opacity });
    pen.beginPath();
    for (const [x, y] of [...edge(mark.high), ...edge(mark.low).reverse()]) pen.lineTo(x, y);
    pen.fill();
  }

  drawPointed() {
    if (!this.inView) this.stale = true;
    if (this.stale) return;
    const pen = this.clear(1);
    this.clip(pen);
    const marks = this.marks.filter((mark) => this.view.pointed.includes(mark.run));
    // A veil over the other runs, which leaves the axes' labels alone.
    Object.assign(pen, { fillStyle: themed("card"), globalAlpha: marks.length ? 0.55 : 0 });
    pen.fillRect(MARGIN.left - 4, 0, this.width, this.bottom + 5);
    for (const mark of marks) {
      const colour = mark.run.colour || themed("text");
      this.drawRange(pen, mark, colour, 0.15);
      this.drawMark(pen, mark, colour, 1, 2.2);
    }
    return pen;
  }

  // Returns the line that is nearest to a pixel, and the index of its point that is nearest along it.
  nearest(x, y) {
    let found = { distance: REACH };
    for (const mark of this.marks) {
      const { left, top } = mark;
      for (let i = 0; i < top.length; i++) {
        const next = Number.isFinite(top[i + 1]) ? i + 1 : i;
        const [away, share] = distanceToLine(x, y, left[i], top[i], left[next], top[next]);
        const distance = mark.run.colour ? away - 1 : away; // a coloured line lies on top
        if (distance < found.distance) found = { distance, mark, index: share < 0.5 ? i : next };
      }
    }
    const notable = found.mark?.notable?.find((i) => Math.abs(found.mark.left[i] - x) < SNAP);
    return { mark: found.mark, index: notable ?? found.index };
  }

  pick(event) {
    const box = this.plot.getBoundingClientRect();
    const { mark, index } = this.nearest(event.clientX - box.left, event.clientY - box.top);
    if (!mark) return this.view.point([]);
    this.view.point([mark.run], { event, text: this.describe(mark, index) });
    const pen = this.drawPointed();
    Object.assign(pen, { fillStyle: themed("card"), globalAlpha: 1 });
    pen.beginPath();
    pen.arc(mark.left[index], mark.top[index], 3.5, 0, 2 * Math.PI);
    pen.fill();
    pen.stroke();
  }
}
