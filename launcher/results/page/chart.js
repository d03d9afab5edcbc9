"use strict";
// A chart on two canvases: all runs below, and the run under the pointer above.

const MARGIN = { left: 50, right: 14, top: 10, bottom: 24 };
const REACH = 40; // pixels within which the pointer picks a point

const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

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
  const ticks = log ? logTicks(10 ** low, 10 ** high, 6) : roundTicks(low, high, 7);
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

// The script of a domain adds a function (section, view) here, which draws its part of a ranking.
const DOMAIN_PARTS = [];

class Chart {
  // `plan(log)` gives the axes and the marks: {run, x, y}, with `low` and `high` for a range.
  // `describe(mark, index)` words one point, and `view` knows the colours and the pointed run.
  constructor(parent, view, { title, plan, describe, log = false, canLog = true }) {
    const figure = document.getElementById("chart").content.firstElementChild.cloneNode(true);
    Object.assign(this, { view, plan, describe, marks: [] });
    this.plot = figure.querySelector(".plot");
    this.plot.ariaLabel = figure.querySelector("span").textContent = title;
    this.log = figure.querySelector("input");
    this.log.checked = log;
    this.log.parentElement.hidden = !canLog;
    this.log.onchange = () => this.draw();
    this.plot.onpointermove = (event) => this.pick(event);
    this.plot.onpointerleave = () => view.point(null);
    this.plot.onclick = () => view.togglePointed();
    parent.append(figure);
    new ResizeObserver(() => this.draw()).observe(this.plot);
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

  draw() {
    [this.width, this.height] = [this.plot.clientWidth, this.plot.clientHeight];
    if (!this.width) return;
    const { xAxis, yAxis, marks } = this.plan(this.log.checked);
    const [right, bottom] = [this.width - MARGIN.right, this.height - MARGIN.bottom];
    this.x = (value) => MARGIN.left + xAxis.share(value) * (right - MARGIN.left);
    this.y = (value) => bottom - yAxis.share(value) * (bottom - MARGIN.top);
    this.marks = marks;
    const pen = this.clear(0);
    this.drawAxes(pen, xAxis, yAxis, right, bottom);
    const grey = themed("faint");
    const faintness = Math.max(0.1, Math.min(0.4, 2 / Math.sqrt(marks.length)));
    for (const mark of marks.filter((mark) => !mark.run.colour)) {
      this.drawMark(pen, mark, grey, mark.x.length > 1 ? faintness : 0.5, 1);
    }
    for (const mark of marks.filter((mark) => mark.run.colour).reverse()) {
      this.drawRange(pen, mark, mark.run.colour, 0.1);
      this.drawMark(pen, mark, mark.run.colour, 1, 1.6);
    }
    this.drawPointed();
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

  drawMark(pen, mark, colour, opacity, width) {
    Object.assign(pen, { strokeStyle: colour, fillStyle: colour, globalAlpha: opacity, lineWidth: width });
    const [line, dots] = [new Path2D(), new Path2D()];
    const heights = mark.y.map(this.y);
    heights.forEach((y, i) => {
      if (Number.isNaN(y)) return;
      const x = this.x(mark.x[i]);
      if (Number.isFinite(heights[i - 1])) return line.lineTo(x, y);
      line.moveTo(x, y);
      if (Number.isFinite(heights[i + 1])) return;
      dots.moveTo(x, y);
      dots.arc(x, y, mark.x.length > 1 ? width : 1.5 + 1.7 * width, 0, 2 * Math.PI);
    });
    pen.stroke(line);
    pen.fill(dots);
  }

  drawRange(pen, mark, colour, opacity) {
    if (!mark.low) return;
    const edge = (values) => values.map((value, i) => [this.x(mark.x[i]), this.y(value)]);
    Object.assign(pen, { fillStyle: colour, globalAlpha: opacity });
    pen.beginPath();
    for (const [x, y] of [...edge(mark.high), ...edge(mark.low).reverse()]) pen.lineTo(x, y);
    pen.fill();
  }

  drawPointed() {
    if (!this.width) return;
    const pen = this.clear(1);
    const mark = this.marks.find((mark) => mark.run === this.view.pointed);
    this.plot.children[0].style.opacity = mark ? 0.6 : 1;
    if (!mark) return;
    const colour = mark.run.colour || themed("text");
    this.drawRange(pen, mark, colour, 0.2);
    this.drawMark(pen, mark, colour, 1, 2.4);
  }

  pick(event) {
    const box = this.plot.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    let nearest = { distance: REACH };
    for (const mark of this.marks) {
      mark.x.forEach((value, index) => {
        const distance = Math.hypot(this.x(value) - x, this.y(mark.y[index]) - y);
        if (distance < nearest.distance) nearest = { distance, mark, index };
      });
    }
    const { mark, index } = nearest;
    this.view.point(mark?.run ?? null, mark && { event, text: this.describe(mark, index) });
  }
}
