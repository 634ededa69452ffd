// What the reader has chosen, and the events that change it.

const data = JSON.parse(document.getElementById("data").textContent);
const view = { axis: "step", range: [0, 1], zoom: null, isSmoothed: true, hidden: new Set(), marks: data.marks, runs: data.runs };
const every = (selector) => [...document.querySelectorAll(selector)];
const charts = every(".chart").map((figure, place) => ({ ...data.charts[place], svg: figure.querySelector(".plot"), figure }));
const ofRuns = charts.filter((chart) => !chart.ownAxis);
const WIDE_RANGE = 200; // past this ratio of highest to lowest, a loss starts out on a log scale

function update(changes = {}) {
  Object.assign(view, changes);
  if (!ofRuns.length) return;
  const isShown = ({ run }) => !view.hidden.has(run);
  const logged = ofRuns.flatMap((chart) => chart.lines.filter(isShown).flatMap((line) => line[view.axis]));
  view.range = [0, extent([0, ...logged, ...view.marks.filter(isShown).map((mark) => mark[view.axis])])[1] || 1];
  for (const button of every("[data-axis]")) button.setAttribute("aria-pressed", button.dataset.axis === view.axis);
  document.getElementById("unzoom").hidden = !view.zoom;
  document.getElementById("untimed").hidden = !logged.includes(null);
  for (const chart of ofRuns) draw(chart, view);
}

function offerLogScale(chart) {
  const button = chart.figure.querySelector(".log");
  const [low, high] = extent(chart.lines.flatMap((line) => line.values).filter((value) => value !== null));
  const choose = (isLog) => button.setAttribute("aria-pressed", (chart.isLog = isLog));
  choose(chart.figure.matches(".wide") && low > 0 && high / low > WIDE_RANGE);
  button.disabled = !(high > 0);
  button.onclick = () => {
    choose(!chart.isLog);
    draw(chart, view);
  };
}

function followPointer(chart) {
  const { svg } = chart;
  let [start, keyed] = [null, null];
  const placeOf = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    return [Math.max(chart.drawn.box.left, Math.min(chart.drawn.box.right, event.clientX - left)), event.clientY - top];
  };
  svg.onpointerdown = (event) => {
    if (!chart.drawn) return;
    hover(chart, view, ...placeOf(event));
    if (chart.ownAxis || event.pointerType !== "mouse" || event.button) return;
    [start] = placeOf(event);
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    if (!chart.drawn) return;
    const [across, down] = placeOf(event);
    const { overlay, box } = chart.drawn;
    hover(chart, view, across, down);
    if (start === null) return;
    const [x, width] = [Math.min(start, across), Math.abs(across - start)];
    add(overlay, "rect", { class: "selection", x, width, y: box.top, height: box.bottom - box.top });
  };
  svg.onpointerup = (event) => {
    if (start === null) return;
    const ends = extent([start, placeOf(event)[0]]);
    const zoom = ends.map(chart.drawn.x.invert);
    start = null;
    if (ends[1] - ends[0] > REACH && zoom[1] - zoom[0] > view.range[1] * 1e-7) update({ zoom });
  };
  svg.onkeydown = (event) => {
    const move = { ArrowLeft: -REACH, ArrowRight: REACH }[event.key];
    if (!move || !chart.drawn) return;
    const { left, right, bottom } = chart.drawn.box;
    keyed = Math.max(left, Math.min(right, (keyed ?? left) + move));
    hover(chart, view, keyed, bottom);
    event.preventDefault();
  };
  svg.ondblclick = () => update({ zoom: null });
  svg.onpointerleave = (event) => event.pointerType === "mouse" && unhover(chart);
  svg.onblur = () => unhover(chart);
}

for (const swatch of every(".swatch")) coloured(swatch, Number(swatch.dataset.colour));
for (const button of every("[data-axis]")) {
  const { axis } = button.dataset;
  button.disabled = !ofRuns.some((chart) => chart.lines.some((line) => line[axis].some((place) => place !== null)));
  button.onclick = () => update({ axis, zoom: null });
}
for (const box of every("[data-run]")) {
  box.onchange = () => update({ hidden: new Set(every("[data-run]:not(:checked)").map((one) => Number(one.dataset.run))) });
}
for (const box of every("#smooth")) box.onchange = () => update({ isSmoothed: box.checked });
for (const button of every("#unzoom")) button.onclick = () => update({ zoom: null });
for (const slider of every(".media input")) {
  const card = slider.closest(".media");
  slider.oninput = () => {
    const frames = [...card.querySelectorAll(".frame")];
    frames.forEach((frame, place) => frame.classList.toggle("current", place === slider.valueAsNumber));
    slider.ariaValueText = card.querySelector("output").textContent = `step ${frames[slider.valueAsNumber].dataset.step}`;
  };
}
addEventListener("scroll", () => (tip.hidden = true));
charts.forEach(offerLogScale);
charts.forEach(followPointer);
update();
// An observer is also called once at the start, which draws a search's charts.
for (const chart of charts) new ResizeObserver(() => draw(chart, view)).observe(chart.svg);
