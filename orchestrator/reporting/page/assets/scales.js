// From values to pixels, and from numbers to text.

const TIME_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return [low, high];
}

// Some room around the values, also where they are all the same.
function padded([low, high], isLog, fraction) {
  const raised = (power) => 10 ** Math.max(-307, Math.min(power, 308));
  if (isLog) return padded([low, high].map(Math.log10), false, fraction).map(raised);
  const room = high * fraction - low * fraction || Math.abs(high) * 0.1 || 1;
  return [Math.max(low - room, -Number.MAX_VALUE), Math.min(high + room, Number.MAX_VALUE)];
}

function makeScale([low, high], [from, to], isLog) {
  const warp = isLog ? Math.log10 : (value) => value / 4; // or the widest range would overflow
  const scale = (value) => from + (to - from) * ((warp(value) - warp(low)) / (warp(high) - warp(low)));
  scale.invert = (pixel) => {
    const fraction = (pixel - from) / (to - from);
    if (fraction <= 0 || fraction >= 1) return fraction <= 0 ? low : high; // exactly, or a point there would be outside
    return isLog ? low * (high / low) ** fraction : low + fraction * (high - low);
  };
  return scale;
}

function roundStep(least) {
  const unit = 10 ** Math.floor(Math.log10(least));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor >= least * 0.999);
}

function multiples(step, [low, high]) {
  const first = Math.ceil(low / step);
  const length = Math.min(Math.floor(high / step) - first + 1, 50);
  return Array.from({ length }, (_, place) => Number(((first + place) * step).toPrecision(12)));
}

// About `most` round values within the range. `unit` is "seconds", "step", "examples" or nothing.
function ticks([low, high], most, isLog, unit) {
  if (isLog && high / low > 8) {
    const powers = [Math.log10(low), Math.log10(high)];
    const span = powers[1] - powers[0];
    const factors = span * 3 <= most ? [1, 2, 5] : span * 2 <= most ? [1, 3] : [1];
    return multiples(Math.ceil(span / most), [Math.floor(powers[0]), powers[1]])
      .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
      .filter((value) => low <= value && value <= high);
  }
  const least = high / most - low / most;
  if (unit === "seconds" && least > 1) {
    return multiples(TIME_STEPS.find((step) => step >= least) ?? 86400 * roundStep(least / 86400), [low, high]);
  }
  return multiples(Math.max(roundStep(least), unit === "step" || unit === "examples" ? 1 : 0), [low, high]);
}

function numberText(value, digits = 5) {
  if (value === null) return "not finite";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential().replace("e+", "e");
  return value.toLocaleString("en-US", size >= 10 ** digits ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

function tickText(value) {
  if (Math.abs(value) < 1e3 || Math.abs(value) >= 1e15) return numberText(value, 10);
  return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 10 }).replace("K", "k");
}

function timeText(seconds) {
  if (seconds < 60) return `${numberText(seconds)} s`;
  const whole = Math.round(seconds);
  const parts = { d: whole / 86400, h: (whole / 3600) % 24, min: (whole / 60) % 60, s: whole % 60 };
  const shown = Object.entries(parts).filter(([, count]) => count >= 1);
  return shown.map(([unit, count]) => `${Math.floor(count)} ${unit}`).join(" ");
}
