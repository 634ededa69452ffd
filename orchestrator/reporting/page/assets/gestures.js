// Reading and zooming a chart with a mouse, a finger or the keyboard.

const NARROWEST = 1e-7; // the fraction of the whole axis at which a zoom stops

function canZoom(chart, [from, to]) {
  const { whole } = chart.drawn;
  return !chart.categories.length && whole(to) - whole(from) > NARROWEST;
}

// A drag zooms. A mouse shows values wherever it is, and a finger where it taps.
function followPointer(chart, view, zoomTo) {
  const { svg } = chart;
  let start = null;
  const placeOf = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    return [Math.max(chart.drawn.box.left, Math.min(chart.drawn.box.right, event.clientX - left)), event.clientY - top];
  };
  svg.onpointerdown = (event) => {
    if (!chart.drawn || event.button || !event.isPrimary) return;
    hover(chart, view, ...placeOf(event));
    [start] = placeOf(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    if (!chart.drawn || !event.isPrimary) return;
    const [across, down] = placeOf(event);
    const { overlay, box } = chart.drawn;
    hover(chart, view, across, down);
    if (start === null || chart.categories.length) return;
    const [x, width] = [Math.min(start, across), Math.abs(across - start)];
    add(overlay, "rect", { class: "selection", x, width, y: box.top, height: box.bottom - box.top });
  };
  svg.onpointerup = (event) => {
    if (start === null || !event.isPrimary) return;
    const ends = extent([start, placeOf(event)[0]]);
    const zoom = ends.map(chart.drawn.x.invert);
    start = null;
    if (ends[1] - ends[0] <= REACH) return;
    unhover(chart);
    if (canZoom(chart, zoom)) zoomTo(zoom);
  };
  // The browser has taken the finger over, to scroll the page.
  svg.onpointercancel = () => {
    start = null;
    unhover(chart);
  };
  svg.ondblclick = () => zoomTo(null);
  svg.onpointerleave = (event) => event.pointerType === "mouse" && unhover(chart);
}

function followKeys(chart, view, zoomTo) {
  let current = null; // a line and one of its points
  const isCurrent = ({ line, point }) => line === current?.line && point.place === current.point.place;

  // Moves the zoom's window, by fractions of the whole axis.
  const frame = (middle, width) => {
    const from = Math.max(0, Math.min(middle - width / 2, 1 - width));
    const zoom = [from, from + width].map(chart.drawn.whole.invert);
    if (width >= 1 - NARROWEST) zoomTo(null);
    else if (canZoom(chart, zoom)) zoomTo(zoom);
  };

  chart.svg.onkeydown = (event) => {
    if (!chart.drawn || event.ctrlKey || event.metaKey || event.altKey) return;
    const { lines, whole, across, axis, isWithin } = chart.drawn;
    const [from, to] = across.map(whole);
    const stops = stopsOf(chart);
    const x = current && lines.some(({ line }) => line === current.line) ? current.line[axis][current.point.place] : null;
    const isShown = x !== null && isWithin(x);
    const at = !isShown ? -1 : stops.findIndex((stop) => (chart.ownAxis ? isCurrent(stop) : stop.point.x >= x));
    const first = stops.find(({ point }) => point.x >= across[0]) ?? stops.at(-1);
    const moved = (count) => (at < 0 ? first : stops[Math.max(0, Math.min(at + count, stops.length - 1))]);
    const page = Math.ceil(stops.filter(({ point }) => isWithin(point.x)).length / 10) || 1;
    const zoomed = (factor) => {
      frame(isShown ? whole(x) : (from + to) / 2, (to - from) * factor);
      return isShown ? { line: current.line, point: { ...current.point, x } } : null;
    };
    const otherLine = (count) => {
      if (!isShown) return first;
      const drawn = lines.filter(({ points }) => points.length);
      const { line, points } = drawn.at((drawn.findIndex((one) => one.line === current.line) + count) % drawn.length);
      return { line, point: least(points, (point) => Math.abs(point.x - x)) };
    };
    const action = {
      ArrowLeft: () => moved(-1),
      ArrowRight: () => moved(1),
      PageUp: () => moved(-page),
      PageDown: () => moved(page),
      Home: () => stops[0],
      End: () => stops.at(-1),
      "+": () => zoomed(1 / 2),
      "=": () => zoomed(1 / 2),
      "-": () => zoomed(2),
      Escape: () => void zoomTo(null),
      // Elsewhere the tooltip has every line, and these keys scroll the page.
      ...(picksOneLine(chart) && { ArrowUp: () => otherLine(-1), ArrowDown: () => otherLine(1) }),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    if (!(current = action())) return;
    if (!chart.drawn.isWithin(current.point.x)) frame(whole(current.point.x), to - from);
    describe(chart, view, current, chart.drawn.x(current.point.x), heightOf(chart, current.point.y));
  };
  chart.svg.onblur = () => unhover(chart);
}

// The points that the arrow keys go through. One tooltip has all the runs' values at a step, so that is one stop.
function stopsOf(chart) {
  const all = chart.drawn.lines.flatMap(({ line, points }) => points.map((point) => ({ line, point })));
  const isFaint = ({ line }) => line.style === "faint";
  all.sort((one, other) => one.point.x - other.point.x || isFaint(one) - isFaint(other));
  return chart.ownAxis ? all : all.filter((one, place) => one.point.x !== all[place - 1]?.point.x);
}
