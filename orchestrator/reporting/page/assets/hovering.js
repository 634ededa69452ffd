// The values under the pointer.

const tip = document.getElementById("tip");
const REACH = 8; // pixels

function unhover(chart) {
  chart.drawn?.overlay.replaceChildren();
  tip.hidden = true;
}

// `across` and `down` are pixels within the chart.
function hover(chart, view, across, down) {
  unhover(chart);
  if (!chart.drawn) return;
  const { box, x, y, fits, isWithin, overlay, marks, axis } = chart.drawn;
  const lead = nearest(chart, across, down);
  if (!lead) return;
  const found = chart.ownAxis ? [lead] : alongside(lead, chart.drawn);
  add(overlay, "path", { class: "cursor", d: `M${x(lead.point.x)} ${box.top}V${box.bottom}` });
  tip.replaceChildren();
  add(tip, "div", { class: "note" }, heading(chart, lead, view.runs.length === 1));
  for (const { line, point } of found) {
    if (fits(point.y) && isWithin(point.x)) coloured(add(overlay, "circle", { class: "dot", cx: x(point.x), cy: y(point.y), r: 4.5 }), line.colour);
    const row = add(tip, "div");
    add(coloured(add(row, "svg", { class: "swatch", viewBox: "0 0 20 10" }), line.colour), "path", { d: "M1 5h18" });
    add(row, "span", {}, line.name);
    add(row, "b", {}, numberText(point.y));
    if (view.isSmoothed && line.trend && point.y !== null) add(row, "small", {}, `smoothed ${numberText(line.trend[point.place], 4)}`);
    if (line.step[point.place] !== lead.line.step[lead.point.place]) add(row, "small", {}, `at step ${numberText(line.step[point.place])}`);
  }
  for (const mark of marks.filter((one) => Math.abs(x(one[axis]) - across) <= REACH)) {
    const whose = view.runs.length > 1 ? `${view.runs[mark.run]}: ` : "";
    add(tip, "div", { class: "note" }, `${whose}${mark.label} at step ${numberText(mark.step)}`);
  }
  showTip(chart.svg.getBoundingClientRect(), across, down);
}

function least(items, cost) {
  return items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
}

// The point to tell of. Of a run's points that share a pixel it is the one nearest the pointer's height, so that a
// spike or a gap can be picked out.
function nearest(chart, across, down) {
  const { lines, box, x, y, fits, isWithin } = chart.drawn;
  const all = lines.flatMap(({ line, points }) => points.filter((point) => isWithin(point.x)).map((point) => ({ line, point })));
  const heightOf = (value) => (fits(value) ? y(value) : value === null ? box.top : box.bottom);
  const weight = chart.ownAxis || lines.some(({ line }) => line.style === "faint") ? 1 : 1 / 20;
  return all.length ? least(all, ({ point }) => Math.hypot(x(point.x) - across, (heightOf(point.y) - down) * weight)) : null;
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
  tip.style.left = `${Math.max(left, 8)}px`;
  tip.style.top = `${Math.max(Math.min(y + 16, clientHeight - tip.offsetHeight - 8), 8)}px`;
}
