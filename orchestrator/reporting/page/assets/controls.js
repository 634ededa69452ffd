// What the reader has chosen, and the controls that change it.

const data = JSON.parse(document.getElementById("data").textContent);
const view = { axis: "step", range: [0, 1], zoom: null, isSmoothed: true, hidden: new Set(), marks: data.marks, runs: data.runs };
const every = (selector) => [...document.querySelectorAll(selector)];
const charts = every(".chart").map((figure, place) => ({ ...data.charts[place], svg: figure.querySelector(".plot"), figure }));
const ofRuns = charts.filter((chart) => !chart.ownAxis);
const WIDE_RANGE = 200; // past this ratio of highest to lowest, a loss starts out on a log scale
const STICKY_FRACTION = 1 / 6; // of the window's height, which the bar of controls may cover

function update(changes = {}) {
  Object.assign(view, changes);
  const isShown = ({ run }) => !view.hidden.has(run);
  const logged = ofRuns.flatMap((chart) => chart.lines.filter(isShown).flatMap((line) => line[view.axis]));
  view.range = [0, extent([0, ...logged, ...view.marks.filter(isShown).map((mark) => mark[view.axis])])[1] || 1];
  for (const button of every("[data-axis]")) button.setAttribute("aria-pressed", button.dataset.axis === view.axis);
  for (const part of every("[data-of]")) part.hidden = view.hidden.has(Number(part.dataset.of));
  for (const note of every("#untimed")) note.hidden = !logged.includes(null);
  document.getElementById("unzoom").hidden = ![view, ...charts].some(({ zoom }) => zoom);
  tip.hidden = true;
  for (const chart of charts) draw(chart, view);
}

// The runs' charts share one zoom, and each of a search's has its own. A zoom of null shows all.
function zoomTo(chart, zoom) {
  (chart.ownAxis ? chart : view).zoom = zoom;
  update();
}

function offerLogScale(chart) {
  const button = chart.figure.querySelector(".log");
  const values = chart.lines.flatMap((line) => line.values).filter((value) => value !== null && value !== 0);
  const [low, high] = extent(values.map((value) => limited(chart, value)));
  const choose = (isLog) => button.setAttribute("aria-pressed", (chart.isLog = isLog));
  choose(chart.figure.matches(".wide") && low > 0 && high / low > WIDE_RANGE);
  button.disabled = !(high > 0);
  button.onclick = () => {
    choose(!chart.isLog);
    draw(chart, view);
  };
}

function hideUncheckedRuns() {
  update({ hidden: new Set(every("[data-run]:not(:checked)").map((box) => Number(box.dataset.run))) });
}

// A table that is wider than its card says on which side there is more.
function showOverflow(scroller) {
  const look = () => {
    const beyond = scroller.scrollWidth - scroller.clientWidth;
    scroller.parentElement.classList.toggle("overflows", beyond > 1);
    scroller.parentElement.classList.toggle("more-left", scroller.scrollLeft > 1);
    scroller.parentElement.classList.toggle("more-right", beyond - scroller.scrollLeft > 1);
  };
  const observer = new ResizeObserver(() => requestAnimationFrame(look));
  for (const part of [scroller, scroller.firstElementChild]) observer.observe(part);
  scroller.onscroll = look;
}

function stick(bar) {
  const look = () => bar.classList.toggle("sticky", bar.offsetHeight <= innerHeight * STICKY_FRACTION);
  addEventListener("resize", look);
  look();
  // A browser does not scroll to a focused control that is within the window, though the bar covers it.
  bar.parentElement.addEventListener("focusin", ({ target }) => {
    const covered = bar.getBoundingClientRect().bottom + 8 - target.getBoundingClientRect().top;
    if (covered > 0 && target.matches(".chart :focus-visible")) scrollBy(0, -covered);
  });
}

for (const swatch of every(".swatch")) coloured(swatch, Number(swatch.dataset.colour));
for (const button of every("[data-axis]")) {
  const { axis } = button.dataset;
  button.disabled = !ofRuns.some((chart) => chart.lines.some((line) => line[axis].some((place) => place !== null)));
  button.onclick = () => update({ axis, zoom: null });
}
for (const box of every("[data-run]")) box.onchange = hideUncheckedRuns;
for (const button of every("[data-check]")) {
  button.onclick = () => {
    for (const box of every("[data-run]")) box.checked = button.dataset.check === "all";
    hideUncheckedRuns();
  };
}
for (const box of every("#smooth")) box.onchange = () => update({ isSmoothed: box.checked });
document.getElementById("unzoom").onclick = () => {
  for (const chart of charts) chart.zoom = null;
  update({ zoom: null });
};
for (const slider of every(".media input")) {
  const card = slider.closest(".media");
  slider.oninput = () => {
    const frames = [...card.querySelectorAll(".frame")];
    frames.forEach((frame, place) => frame.classList.toggle("current", place === slider.valueAsNumber));
    slider.ariaValueText = card.querySelector("output").textContent = `step ${frames[slider.valueAsNumber].dataset.step}`;
  };
}
addEventListener("scroll", () => charts.filter(({ svg }) => !svg.matches(":focus-visible")).forEach(unhover));
addEventListener("pointerdown", () => charts.forEach(unhover), { capture: true });
every(".scrolls").forEach(showOverflow);
every("nav").forEach(stick);
for (const chart of charts) {
  offerLogScale(chart);
  followPointer(chart, view, (zoom) => zoomTo(chart, zoom));
  followKeys(chart, view, (zoom) => zoomTo(chart, zoom));
}
update();
for (const chart of charts) new ResizeObserver(() => draw(chart, view)).observe(chart.svg);
