"""From the horizons' results to the settings of the whole run, and to the reasons for doubting them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.search.model.extrapolation import LossLaw, RateLaw
from orchestrator.search.model.horizons import Horizons
from orchestrator.search.model.results import distance, rounded
from orchestrator.store.trials import Estimate, HorizonRow

NEARLY_FREE = 0.2
"""A batch of this fraction of the critical size needs as much more data than a very small one."""

_MIN_ROWS_FOR_THE_LOSS = 6
_WIDEST_INTERVAL, _STEEPEST_RATE, _STEEPEST_LOSS = 25, 0.6, 0.6
_FURTHEST_SIZE = 8  # times the largest that was tried
_MAX_EPOCHS = 4  # beyond which repeated data stops counting like new
_MIN_STEPS_FOR_THE_LOSS = 1000  # before which a model is still finding its first features, by fits and starts
_HALF_OF_90 = 0.41  # the 50% interval's width, as a fraction of the 90% one's
_FEW_SIZES = "too few batch sizes were tried"
_NO_CRITICAL_SIZE = {
    "above": "the sizes tried do about equally well, so it is well above them",
    "below": "the trials are so short that only their steps count, whatever the batch",
}


@dataclass(frozen=True)
class Forecast:
    """What shortened runs predict for the whole run.

    Values are lower where better. An estimate is None where the trials do not support it, and a doubt says why.
    """

    size: int
    lr: float
    rows: list[HorizonRow]
    rate_law: RateLaw | None = None
    loss_law: LossLaw | None = None
    best_lr: Estimate | None = None
    value: Estimate | None = None
    critical_size: Estimate | None = None
    untried_sizes: Sequence[int] = ()
    """Those that were listed, and that no trial has steps enough for."""
    doubt_of_lr: str | None = None
    doubt_of_value: str | None = None
    doubt_of_critical_size: str | None = None

    @property
    def noise(self) -> float:
        """The standard deviation of one trial's value."""
        return self.loss_law.scatter if self.loss_law else 0.0


def forecast(planner: Horizons, epochs: float, listed: list[int] | None) -> Forecast:
    """Predict the whole run's best batch size, learning rate and value from the shortened runs.

    `epochs` is the whole run's, and `listed` the only batch sizes that may replace the config's.
    """
    own, found = planner.own, Forecast(planner.own.size, planner.own.lr, planner.rows())
    sound = [row for row in found.rows if row.is_rate_bracketed]
    if len({row.examples for row in sound}) < len(planner.horizons):
        cause = (
            "the budget ran out first" if planner.is_cut_short else "not every length has a clear best learning rate"
        )
        return replace(found, doubt_of_lr=cause)

    found = _with_loss_law(found, sound, own.examples)
    untried = [size for size in listed or () if size not in planner.horizons[-1].sizes]
    usual = own.size if listed is None else min(planner.horizons[-1].sizes, key=lambda size: distance(size, own.size))
    found, listed = replace(found, untried_sizes=untried), listed and planner.horizons[-1].sizes
    size = _batch_size(usual, sound, found.loss_law, found.critical_size, listed)
    rate_law = replace(RateLaw.fit(sound, size, planner.exponent), is_capped=planner.is_at_a_cliff(size))
    best_lr = rate_law.at(own.examples, size)
    if doubt := _doubt_of_the_rate(rate_law, best_lr, own.lr, size):
        return replace(found, rate_law=rate_law, doubt_of_lr=doubt)
    margin = max(_HALF_OF_90 * distance(best_lr.high, best_lr.value), math.log(1.5))
    lr = own.lr if size == own.size and distance(own.lr, best_lr.value) <= margin else rounded(best_lr.value)

    doubt = _doubt_of_the_law(found.loss_law, sound)
    if repeats_its_data(epochs):
        doubt = f"the run repeats its data {epochs:,.0f} times, and may overfit where no trial does"
    value = found.loss_law.value(own.examples, size) if found.loss_law and not doubt else None
    return replace(found, size=size, lr=lr, rate_law=rate_law, best_lr=best_lr, value=value, doubt_of_value=doubt)


def _with_loss_law(found: Forecast, sound: list[HorizonRow], examples: int) -> Forecast:
    if len(sound) < _MIN_ROWS_FOR_THE_LOSS:
        return replace(found, doubt_of_critical_size=_FEW_SIZES)
    if (law := LossLaw(sound)).critical_size_lies != "near":
        return replace(found, loss_law=law, doubt_of_critical_size=_NO_CRITICAL_SIZE[law.critical_size_lies])
    rows = [replace(row, critical_batch_size=law.measured_critical_size(row.examples)) for row in found.rows]
    doubt = _doubt_of_the_law(law, sound)
    critical = None if doubt else law.critical_size(examples)
    return replace(found, rows=rows, loss_law=law, critical_size=critical, doubt_of_critical_size=doubt)


def repeats_its_data(epochs: float) -> bool:
    return epochs > _MAX_EPOCHS


def _batch_size(
    own: int, rows: list[HorizonRow], law: LossLaw | None, critical: Estimate | None, listed: list[int] | None
) -> int:
    """The config's, unless it wastes data even at the top of the interval, or a larger one did clearly better."""
    last = [row for row in rows if row.examples == rows[-1].examples]
    best, as_own = min(last, key=lambda row: row.value), [row for row in last if row.global_batch_size == own]
    if critical and own > max(NEARLY_FREE * critical.high, best.global_batch_size):
        # A longer run never does best with a smaller batch than a shorter one.
        sizes = listed or [own >> power for power in range(own.bit_length())]
        limit = max(NEARLY_FREE * critical.value, best.global_batch_size)
        return max((size for size in sizes if size <= limit), default=best.global_batch_size)
    is_clear = law is not None and any(row.value - best.value > 3 * law.scatter for row in as_own)
    return best.global_batch_size if is_clear and best.global_batch_size > own else own


def _doubt_of_the_rate(law: RateLaw, lr: Estimate, own: float, size: int) -> str | None:
    if size > _FURTHEST_SIZE * (largest := max(row.global_batch_size for row in law.rows)):
        return f"they have batches of up to {largest:,}, which say too little of {size:,}"
    if abs(law.by_length) > _STEEPEST_RATE:
        return f"it scales with the length to the power {law.by_length:.1f}, which is too steep to last"
    if lr.high / lr.low > _WIDEST_INTERVAL and lr.low <= own <= lr.high:
        return f"the fit allows anything from {rounded(lr.low):g} to {rounded(lr.high):g}"
    return None


def _doubt_of_the_law(law: LossLaw | None, rows: list[HorizonRow]) -> str | None:
    if law is None:
        return _FEW_SIZES
    if (steps := max(row.examples // row.global_batch_size for row in rows)) < _MIN_STEPS_FOR_THE_LOSS:
        return f"the longest trial has {steps:,} steps, and it takes {_MIN_STEPS_FOR_THE_LOSS:,} to see a trend"
    if law.exponent.value > _STEEPEST_LOSS:
        return "the model levels off within the trials, at its limit or on a plateau that the run may leave"
    return None
