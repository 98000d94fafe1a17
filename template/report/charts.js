// Draws each figure.chart from the JSON in it. A pointer, a finger and the keys all move one cursor, and zoom.
"use strict";

const COLOURS = "#2f6fde #e07b00 #14936b #c8408a #8458d6 #0f93ad #b5452c #6f8a00 #a87b00 #5b6b8c #d14b5a #3f7f3f".split(" ");
const MARGIN = { l: 52, r: 14, t: 8, b: 28 };
const FEWEST_ROUNDS = 4; // in view
const DOTTED_ROUNDS = 60; // in view, up to which each has a dot
const KEYS = "Arrow keys, Home and End move between rounds. Plus and minus zoom, and 0 shows all.";

function element(tag, parent, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A line's rounds and values, with a null in each gap. A point with no neighbour needs a dot to be seen.
function broken(points, stride) {
  const [x, y, alone] = [[], [], []];
  const joins = (one, other) => one && other && (stride === null || other[0] - one[0] <= stride);
  points.forEach((point, at) => {
    if (at && !joins(points[at - 1], point)) x.push(point[0] - 0.5), y.push(null);
    if (!joins(points[at - 1], point) && !joins(point, points[at + 1])) alone.push(point);
    x.push(point[0]), y.push(point[1]);
  });
  return { x, y, alone };
}

class Chart {
  constructor(figure) {
    const box = figure.querySelector(".drawing");
    this.figure = figure;
    this.zoomed = null; // the first and last round in view
    this.cursor = null; // a round
    this.frame = element("div", box, { className: "frame", tabIndex: 0, role: "application" });
    this.plot = element("div", this.frame, { className: "plot", ariaHidden: "true" });
    this.rule = element("div", this.frame, { className: "rule", hidden: true });
    const below = element("div", box, { className: "below" });
    this.readout = element("output", below);
    const buttons = element("div", below, { className: "zoom" });
    for (const [sign, name, factor] of [["+", "Zoom in", 0.5], ["−", "Zoom out", 2], ["all", "Show all rounds", Infinity]]) {
      element("button", buttons, { type: "button", textContent: sign, ariaLabel: name, onclick: () => this.zoom(factor) });
    }
    this.frame.onpointerdown = this.frame.onpointermove = (event) => this.point(event.clientX);
    this.frame.onkeydown = (event) => this.press(event);
  }

  async load() {
    const json = this.figure.querySelector("script").textContent;
    if (json === this.json) return;
    const isFirst = this.json === undefined;
    this.json = json;
    this.data = JSON.parse(json);
    const inOrder = (line) => Object.entries(line).map(([round, value]) => [Number(round), value]); // as whole keys come
    this.lines = Object.entries(this.data.lines).map(([name, line]) => [name, inOrder(line)]);
    this.rounds = [...new Set(this.lines.flatMap(([, points]) => points.map(([round]) => round)))].sort((a, b) => a - b);
    this.frame.ariaLabel = `${this.figure.querySelector("h2").textContent}. ${KEYS}`;
    await this.draw();
    if (isFirst) this.plot.on("plotly_relayout", (change) => this.dragged(change));
  }

  get range() {
    const [first, last] = this.zoomed ?? [this.rounds[0], this.rounds.at(-1)];
    const pad = Math.max(0.3, (last - first) / 100);
    return [first - pad, last + pad];
  }

  traces() {
    const [first, last] = this.range;
    return this.lines.flatMap(([, points], at) => {
      const { x, y, alone } = broken(points.filter(([round]) => first <= round && round <= last), this.data.stride);
      const color = COLOURS[at % COLOURS.length];
      const style = { line: { color, width: 2 }, marker: { color, size: 5 } };
      if (this.data.stacked) return [{ x, y, ...style, mode: "lines", stackgroup: "all" }];
      const dots = { x: alone.map(([round]) => round), y: alone.map(([, value]) => value), ...style, mode: "markers" };
      return [{ x, y, ...style, mode: last - first <= DOTTED_ROUNDS ? "lines+markers" : "lines" }, dots];
    });
  }

  async draw() {
    const style = getComputedStyle(this.figure);
    const axis = { gridcolor: style.getPropertyValue("--line"), zeroline: false, automargin: false };
    const [first, last] = this.range;
    const layout = {
      margin: MARGIN,
      showlegend: false,
      hovermode: false,
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger's drag scrolls, or moves the cursor
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      font: { family: style.fontFamily, size: 12, color: style.getPropertyValue("--soft") },
      xaxis: { ...axis, range: [first, last], showgrid: false, tickformat: ",d", dtick: last - first < 10 ? 1 : undefined },
      yaxis: {
        ...axis,
        fixedrange: true,
        rangemode: this.data.from_zero ? "tozero" : "normal",
        ticksuffix: this.data.unit,
        exponentformat: "SI",
      },
    };
    await Plotly.react(this.plot, this.traces(), layout, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
    this.tell();
  }

  // Gives the values at the cursor, or else the newest in view.
  tell() {
    const [first, last] = this.range;
    const isInView = this.cursor !== null && first <= this.cursor && this.cursor <= last;
    const round = isInView ? this.cursor : this.nearest(Math.floor(last));
    const place = `${MARGIN.l}px + (100% - ${MARGIN.l + MARGIN.r}px) * ${(round - first) / (last - first)}`;
    this.rule.style.left = `calc(${place})`;
    this.rule.hidden = !isInView;
    this.readout.ariaLive = document.activeElement === this.frame ? "polite" : "off";
    this.readout.replaceChildren();
    element("strong", this.readout, { textContent: `Round ${round.toLocaleString("en")}` });
    this.lines.forEach(([name, points], at) => {
      const value = points.find(([number]) => number === round)?.[1];
      const exact = value?.toLocaleString("en", Number.isInteger(value) ? {} : { maximumSignificantDigits: 7 });
      const text = exact === undefined ? "unknown" : `${exact} ${this.data.unit}`.trim();
      this.readout.append(" ");
      element("span", this.readout, { textContent: `${name}: ${text}` }).style.setProperty("--colour", COLOURS[at % COLOURS.length]);
    });
  }

  nearest(round) {
    return this.rounds.reduce((best, each) => (Math.abs(each - round) < Math.abs(best - round) ? each : best));
  }

  point(clientX) {
    const { left, width } = this.frame.getBoundingClientRect();
    const [first, last] = this.range;
    const share = Math.min(1, Math.max(0, (clientX - left - MARGIN.l) / (width - MARGIN.l - MARGIN.r)));
    this.cursor = this.nearest(first + share * (last - first));
    this.tell();
  }

  // Shows so many rounds, as nearly centred on `middle` as the ends allow.
  view(middle, span) {
    const [first, last] = [this.rounds[0], this.rounds.at(-1)];
    span = Math.max(FEWEST_ROUNDS, span);
    const start = Math.min(last - span, Math.max(first, middle - span / 2));
    this.zoomed = span >= last - first ? null : [start, start + span];
    return this.draw();
  }

  zoom(factor) {
    const [first, last] = this.zoomed ?? [this.rounds[0], this.rounds.at(-1)];
    return this.view(this.cursor ?? last, (last - first) * factor);
  }

  dragged({ "xaxis.range[0]": first, "xaxis.range[1]": last }) {
    if (first !== undefined && last !== undefined) this.view((first + last) / 2, last - first);
  }

  press(event) {
    const factor = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity }[event.key];
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if ((factor ?? move) === undefined || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (factor) return this.zoom(factor);
    const at = this.rounds.indexOf(this.nearest(this.cursor ?? Math.floor(this.range[1])));
    this.cursor = this.rounds[Math.min(this.rounds.length - 1, Math.max(0, at + move))];
    const isOutOfView = this.zoomed && (this.cursor < this.zoomed[0] || this.cursor > this.zoomed[1]);
    return isOutOfView ? this.zoom(1) : this.tell();
  }
}

const charts = new WeakMap();

function drawCharts() {
  for (const figure of document.querySelectorAll("figure.chart")) {
    if (!charts.has(figure)) charts.set(figure, new Chart(figure));
    charts.get(figure).load();
  }
}

document.addEventListener("refreshed", drawCharts);
drawCharts();
