// The tooltip, with the values at a point.

const tip = document.getElementById("tip");
const REACH = 8; // pixels
const MAX_ROWS = 8;
const MAX_LETTERS = 17; // of the names beside the one that is pointed at
let described = null; // the chart that the tooltip belongs to

function unhover(chart) {
  chart.drawn?.overlay.replaceChildren();
  if (described === chart) tip.hidden = true;
}

// `across` and `down` are pixels within the chart.
function hover(chart, view, across, down) {
  unhover(chart);
  const lead = nearest(chart, across, down);
  if (lead) describe(chart, view, lead, across, down);
}

// Shows the tooltip of `lead`, which is a line and one of its points, beside that pixel.
function describe(chart, view, lead, across, down) {
  unhover(chart);
  described = chart;
  const { box, x, y, fits, isWithin, overlay, marks, axis } = chart.drawn;
  const all = chart.ownAxis ? [lead] : alongside(lead, chart.drawn);
  const distance = (one) => (one === lead ? -1 : Math.abs(heightOf(chart, one.point.y) - down));
  const closest = [...all].sort((one, other) => distance(one) - distance(other)).slice(0, MAX_ROWS);
  const found = all.filter((one) => closest.includes(one));
  add(overlay, "path", { class: "cursor", d: `M${x(lead.point.x)} ${box.top}V${box.bottom}` });
  tip.replaceChildren();
  add(tip, "div", { class: "note" }, heading(chart, lead, view.runs.length === 1));
  for (const { line, point } of found) {
    if (fits(point.y) && isWithin(point.x)) coloured(add(overlay, "circle", { class: "dot", cx: x(point.x), cy: heightOf(chart, point.y), r: 4.5 }), line.colour);
    const row = add(tip, "div");
    add(coloured(add(row, "svg", { class: "swatch", viewBox: "0 0 20 10" }), line.colour), "path", { d: "M1 5h18" });
    add(row, "span", {}, line === lead.line || view.runs.length === 1 ? line.name : shortened(line.name));
    add(row, "b", {}, numberText(point.y));
    if (view.isSmoothed && line.trend && point.y !== null) add(row, "small", {}, `smoothed ${numberText(line.trend[point.place], 4)}`);
    if (line.step[point.place] !== lead.line.step[lead.point.place]) add(row, "small", {}, `at step ${numberText(line.step[point.place])}`);
  }
  if (found.length < all.length) add(tip, "div", { class: "note" }, `and ${all.length - found.length} more`);
  const near = marks.filter((one) => Math.abs(x(one[axis]) - across) <= REACH);
  for (const mark of near.filter(({ run }) => near.length <= MAX_ROWS / 2 || run === lead.line.run)) {
    const whose = view.runs.length > 1 ? `${view.runs[mark.run]}: ` : "";
    add(tip, "div", { class: "note" }, `${whose}${mark.label} ${mark.kind === "best" ? "at" : "after"} step ${numberText(mark.step)}`);
  }
  showTip(chart.svg.getBoundingClientRect(), across, down);
}

function shortened(name) {
  const letters = [...name];
  return letters.length > MAX_LETTERS ? `${letters.slice(0, 4).join("")}…${letters.slice(5 - MAX_LETTERS).join("")}` : name;
}

function least(items, cost) {
  return items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
}

// The point to tell of. Of a run's points that share a pixel it is the one nearest the pointer's height, so that a
// spike or a gap can be picked out.
function nearest(chart, across, down) {
  const { lines, x, isWithin } = chart.drawn;
  const all = lines.flatMap(({ line, points }) => points.filter((point) => isWithin(point.x)).map((point) => ({ line, point })));
  const weight = picksOneLine(chart) ? 1 : 1 / 20;
  return all.length ? least(all, ({ point }) => Math.hypot(x(point.x) - across, (heightOf(chart, point.y) - down) * weight)) : null;
}

function picksOneLine(chart) {
  return chart.ownAxis || chart.lines.length > MAX_ROWS || chart.lines.some((line) => line.style === "faint");
}

function heightOf({ drawn: { box, y, fits } }, value) {
  return fits(value) ? Math.max(box.top, Math.min(y(value), box.bottom)) : value === null ? box.top : box.bottom;
}

// With it, the nearest point of each other line that has not ended by then. Faint ones are too many to list.
function alongside(lead, { lines, x }) {
  return lines.flatMap(({ line, points }) => {
    if (line === lead.line) return [lead];
    if (line.style === "faint" || !points.length || x(points.at(-1).x) + REACH < x(lead.point.x)) return [];
    return [{ line, point: least(points, (point) => Math.abs(point.x - lead.point.x)) }];
  });
}

function heading(chart, { line, point }, isAlone) {
  if (chart.ownAxis) return `${chart.ownAxis} ${chart.categories[point.x] ?? numberText(point.x)}`;
  const [step, examples, seconds] = [line.step, line.examples, line.seconds].map((values) => values[point.place]);
  const parts = { step: `step ${numberText(step)}` };
  if (examples !== null) parts.examples = `${numberText(examples)} examples`;
  if (seconds !== null) parts.seconds = timeText(seconds);
  return [...new Set(isAlone ? Object.values(parts) : [parts[chart.drawn.axis], parts.step])].join(" · ");
}

function showTip(chartBox, across, down) {
  tip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const [x, y] = [chartBox.left + across, chartBox.top + down];
  const left = x + 16 + tip.offsetWidth < clientWidth ? x + 16 : x - 16 - tip.offsetWidth;
  tip.style.left = `${scrollX + Math.max(left, 8)}px`;
  const top = matchMedia("(hover: none)").matches ? chartBox.top - tip.offsetHeight : y + 16; // a hand hides what is below
  tip.style.top = `${scrollY + Math.max(Math.min(top, clientHeight - tip.offsetHeight - 8), 8)}px`;
}
