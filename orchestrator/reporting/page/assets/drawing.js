// A chart as SVG. Text enters the page through textContent alone.

const COLOURS = 7;
const DASHES = ["none", "6 3", "2 3", "8 3 2 3"]; // for the lines that outnumber the colours
const SHAPES = { best: "m0 -6l6 6-6 6-6-6z", stop: "m-4 -4h8v8h-8z", restart: "m0 -5l5 9h-10z", gap: "m-3 -3l6 6m0-6-6 6" };
const AXIS_NAMES = { step: "step", examples: "examples", seconds: "training time" };
const LETTER = 6.4; // about the width of one, in pixels
const NARROWEST_CHART = 120; // in pixels. A browser passes through smaller sizes as it captures a whole page

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function coloured(element, colour) {
  element.style.color = colour < 0 ? "var(--grey)" : `var(--c${colour % COLOURS})`;
  element.style.strokeDasharray = DASHES[Math.floor(Math.max(colour, 0) / COLOURS) % DASHES.length];
  return element;
}

// Leaves in `chart.drawn` what the pointer needs.
function draw(chart, view) {
  const { svg, isLog } = chart;
  const { width, height } = svg.getBoundingClientRect();
  if (width < NARROWEST_CHART) return;
  const axis = chart.ownAxis ? "step" : view.axis;
  const lines = chart.lines
    .filter((line) => !view.hidden.has(line.run))
    .map((line) => ({ line, points: pointsOf(line, axis) }));
  const marks = chart.ownAxis ? [] : view.marks.filter((mark) => !view.hidden.has(mark.run) && mark[axis] !== null);
  const all = lines.flatMap(({ points }) => points);
  svg.replaceChildren();
  chart.drawn = null;
  if (!all.length) return void add(svg, "text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "Nothing to show");

  const range = chart.ownAxis ? ownRange(chart, all) : view.range;
  const across = (chart.ownAxis ? chart.zoom : view.zoom) ?? range;
  const whole = makeScale(range, [0, 1], chart.isLogX);
  const isWithin = (place) => across[0] <= place && place <= across[1];
  const fits = (value) => value !== null && (!isLog || value > 0);
  const curves = lines.flatMap(({ line, points }) => {
    const smooth = view.isSmoothed && line.trend ? [points.map(({ x, place }) => ({ x, y: line.trend[place] }))] : [];
    return [points, ...smooth].map((own) => ({ points: own, style: line.style }));
  });
  const inView = curves.flatMap((curve) => [
    ...curve.points.filter(({ x }) => isWithin(x)).map(({ y }) => y),
    ...across.map((edge) => valueAt(curve, edge, whole, fits, isLog)),
  ]);
  const values = [...inView.filter(fits).map((value) => limited(chart, value)), chart.target].filter(fits);
  const up = values.length ? valueRange(chart, values) : [1, 10];
  const upTicks = values.length ? ticks(up, (height - 50) / 26, isLog) : [];
  const left = Math.max(34, 12 + LETTER * Math.max(0, ...upTicks.map((tick) => tickText(tick).length)));
  const box = { left, right: width - 14, top: 18, bottom: height - 34 };
  const x = makeScale(across, [box.left, box.right], chart.isLogX);
  const y = makeScale(up, [box.bottom, box.top], isLog);

  for (const tick of upTicks) {
    add(svg, "path", { class: "grid", d: `M${box.left} ${y(tick)}H${box.right}` });
    add(svg, "text", { x: box.left - 7, y: y(tick) + 4, "text-anchor": "end" }, tickText(tick));
  }
  drawAxis(chart, axis, across, x, box);
  if (!values.length) add(svg, "text", { x: (left + box.right) / 2, y: box.bottom / 2, "text-anchor": "middle" }, "No values in this range");
  if (isLog && all.some((point) => point.y !== null && point.y <= 0 && isWithin(point.x))) {
    add(svg, "text", { class: "left-out", x: left, y: box.bottom + 31 }, "values ≤ 0 are left out");
  }
  if (fits(chart.target)) {
    add(svg, "path", { class: "rule", d: `M${box.left} ${y(chart.target)}H${box.right}` });
    add(svg, "text", { class: "label", x: box.left + 4, y: y(chart.target) - 5 }, "target");
  }
  const visible = marks.filter((mark) => isWithin(mark[axis]));
  const drawn = { axis, box, x, y, whole, across, lines, marks: visible, fits, isWithin };
  if (view.runs.length === 1) drawRules(svg, visible, (mark) => x(mark[axis]), box);

  drawLines(svg, drawn, view.isSmoothed);
  for (const mark of visible.filter(({ kind }) => kind !== "best")) {
    const shape = add(svg, "path", { class: `mark ${mark.kind}`, d: `M${x(mark[axis])} ${box.bottom}${SHAPES[mark.kind]}` });
    shape.style.color = view.runs.length > 1 ? `var(--c${mark.run % COLOURS})` : "var(--soft)";
  }
  chart.drawn = { ...drawn, overlay: add(svg, "g") };
}

function drawLines(svg, { lines, box, x, y, fits, isWithin }, smooths) {
  // An inner svg clips what a zoom leaves outside.
  const inner = [box.left - 6, 0, box.right - box.left + 12, box.bottom + 6];
  const area = add(svg, "svg", { x: inner[0], y: 0, width: inner[2], height: inner[3], viewBox: inner.join(" ") });
  const near = (pixel) => Math.max(-1e5, Math.min(1e5, pixel)).toFixed(1);
  const at = (place, value) => (fits(value) ? `${near(x(place))} ${near(y(value))}` : null);
  const [behind, ahead, onTop] = [add(area, "g"), add(area, "g"), add(area, "g")];
  for (const { line, points } of lines) {
    const group = coloured(add(line.isChosen ? onTop : ahead, "g"), line.colour);
    const isSmoothed = smooths && line.trend;
    const raw = points.map((point) => at(point.x, point.y));
    if (isSmoothed) coloured(add(behind, "path", { class: "line raw", d: pathThrough(raw) }), line.colour);
    const main = isSmoothed ? points.map((point) => at(point.x, line.trend[point.place])) : raw;
    const weight = line.isChosen ? " bold" : line.style === "faint" ? " faint" : line.trend && !isSmoothed ? " thin" : "";
    add(group, "path", { class: `line${weight}`, d: pathThrough(main, line.style) });
    const hasDots = line.style === "dotted" && points.filter((point) => isWithin(point.x)).length < (box.right - box.left) / 14;
    points.forEach((point, place) => {
      if (point.y === null) add(group, "path", { class: "gap", d: `M${near(x(point.x))} ${box.top + 4}${SHAPES.gap}` });
      if (!raw[place]) return;
      if (line.step[point.place] === line.bestStep) {
        coloured(add(onTop, "path", { class: "mark best", d: `M${raw[place]}${SHAPES.best}` }), line.colour);
      } else if (hasDots || !(raw[place - 1] || raw[place + 1])) {
        add(group, "circle", { class: "dot", cx: near(x(point.x)), cy: near(y(point.y)), r: line.style === "points" ? 5 : 2.8 });
      }
    });
  }
}

function pointsOf(line, axis) {
  return line[axis].map((x, place) => ({ x, y: line.values[place], place })).filter(({ x }) => x !== null);
}

// The pen is lifted at each null.
function pathThrough(places, style) {
  const join = (place) => (style === "stairs" ? `H${place.replace(" ", "V")}` : `L${place}`);
  return places.map((place, number) => (!place ? "" : places[number - 1] ? join(place) : `M${place}`)).join("");
}

function ownRange(chart, points) {
  if (chart.categories.length) return [-0.5, chart.categories.length - 0.5];
  return padded(extent(points.map(({ x }) => x).filter((x) => !chart.isLogX || x > 0)), chart.isLogX, 0.04);
}

// The value at which a line is drawn between two of its points, as at the edge of a zoom. Null where it has a gap.
function valueAt({ points, style }, place, x, fits, isLog) {
  const next = points.findIndex((point) => point.x > place);
  const [before, after] = [points[next - 1], points[next]];
  if (!before || !fits(before.y) || !fits(after.y)) return null;
  if (style === "stairs" || before.y === after.y) return before.y;
  const fraction = (x(place) - x(before.x)) / (x(after.x) - x(before.x));
  return isLog ? before.y ** (1 - fraction) * after.y ** fraction : before.y * (1 - fraction) + after.y * fraction;
}

function limited({ limits }, value) {
  return limits ? Math.max(limits[0], Math.min(value, limits[1])) : value;
}

function valueRange(chart, values) {
  const [low, high] = extent(values);
  if (chart.fromZero && !chart.isLog && low >= 0) return [0, padded([0, high], false, 0.1)[1]];
  const range = padded([low, high], chart.isLog, 0.06);
  return [low >= 0 && high > 0 ? Math.max(range[0], 0) : range[0], range[1]];
}

function drawAxis(chart, axis, range, x, box) {
  const { svg, categories, ownAxis } = chart;
  const width = box.right - box.left;
  const letters = Math.max(2, Math.floor(width / categories.length / LETTER) - 1);
  const labels = categories.length
    ? categories.map((name, place) => [place, name.length > letters ? `…${name.slice(1 - letters)}` : name])
    : ticks(range, Math.max(width / 60, 2), chart.isLogX, ownAxis ?? axis).map((tick) => [
        tick,
        axis === "seconds" ? timeText(tick) : tickText(tick),
      ]);
  add(svg, "path", { class: "base", d: `M${box.left} ${box.bottom}H${box.right}` });
  let taken = -Infinity;
  for (const [tick, text] of labels) {
    const half = (text.length * LETTER) / 2;
    add(svg, "path", { class: "base", d: `M${x(tick)} ${box.bottom}v4` });
    if (x(tick) - half < taken || x(tick) + half > box.right + 16) continue;
    add(svg, "text", { class: "tick", x: x(tick), y: box.bottom + 17, "text-anchor": "middle" }, text);
    taken = x(tick) + half;
  }
  add(svg, "text", { class: "axis", x: box.right, y: box.bottom + 31, "text-anchor": "end" }, ownAxis ?? AXIS_NAMES[axis]);
}

// A lone run's marks get a line each, and a name where there is room for it.
function drawRules(svg, marks, placeOf, box) {
  const taken = [];
  for (const mark of [...marks].sort((one, other) => one.kind.length - other.kind.length)) {
    const [place, text] = [placeOf(mark), mark.kind === "stop" ? mark.label : mark.kind];
    const half = (text.length * LETTER) / 2;
    const middle = Math.min(place, box.right + 14 - half);
    add(svg, "path", { class: "rule", d: `M${place} ${box.top - 2}V${box.bottom}` });
    if (taken.some(([from, to]) => middle + half > from && middle - half < to)) continue;
    add(svg, "text", { class: "label", x: middle, y: box.top - 6, "text-anchor": "middle" }, text);
    taken.push([middle - half, middle + half]);
  }
}
