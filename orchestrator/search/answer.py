"""From a sweep's trials to the figures of the answer."""

from dataclasses import dataclass

from orchestrator.maths.batching import ceil_divide
from orchestrator.maths.critical import CriticalFit, exponent, fit_critical, useful_workers
from orchestrator.search.sweep import Sweep
from orchestrator.store.trials import BatchSizeRow

NEARLY_AS_CHEAP = 1.2


@dataclass(frozen=True)
class Timing:
    seconds: float
    load: int
    """The examples of the busiest worker."""


@dataclass(frozen=True)
class Answer:
    rows: list[BatchSizeRow]
    fit: CriticalFit
    exponent: float | None
    cheapest: BatchSizeRow | None = None
    fastest: BatchSizeRow | None = None
    recommended: BatchSizeRow | None = None
    useful_workers: int | None = None

    @property
    def reached(self) -> list[BatchSizeRow]:
        return [row for row in self.rows if row.steps_to_target]


def answer_of(sweep: Sweep, timings: dict[int, Timing], micro_batch_size: int | None) -> Answer:
    """A size that missed the target is no point of the curve. `micro_batch_size` is the config's, if it is set."""
    rows, won = [_row(sweep, size, timings.get(size)) for size in sweep.sizes], sweep.winners()
    # An epoch's last batch is short, so the mean batch is a little smaller than the size.
    batchings = [sweep.design.batching(one.size) for one, _ in won]
    fit = fit_critical([b.train_examples / b.steps_per_epoch for b in batchings], [steps for _, steps in won])
    power = exponent([one.size for one, _ in won], [one.lr for one, _ in won])
    if not (reached := [row for row in rows if row.steps_to_target]):
        return Answer(rows, fit, power)

    cheapest = min(reached, key=cost)
    recommended = [row for row in reached if cost(row) <= NEARLY_AS_CHEAP * cost(cheapest)][-1]
    fastest = min((row for row in reached if row.seconds_per_step), key=seconds, default=None)
    size = recommended.global_batch_size
    workers = useful_workers(size, [t.load for t in timings.values()], [t.seconds for t in timings.values()])
    if micro_batch_size:
        workers = min(workers or size, ceil_divide(size, micro_batch_size))
    return Answer(rows, fit, power, cheapest, fastest, recommended, workers)


def cost(row: BatchSizeRow) -> int:
    return row.examples_to_target or 0


def seconds(row: BatchSizeRow) -> float:
    return (row.steps_to_target or 0) * (row.seconds_per_step or 0)


def _row(sweep: Sweep, size: int, timing: Timing | None) -> BatchSizeRow:
    tried, best = sweep.at(size), sweep.best(size)
    rates = [one.lr for one in tried if one.ending.status not in ("failed", "stopped")]
    steps = round(taken) if (taken := sweep.steps(best)) else None
    return BatchSizeRow(
        global_batch_size=size,
        lr=best.lr if best else None,
        steps_to_target=steps,
        examples_to_target=sweep.design.batching(size).examples_after(steps) if steps else None,
        seconds_per_step=timing.seconds if timing else None,
        trials=len(tried),
        is_rate_bracketed=best is not None and bool(rates) and rates[0] < best.lr < rates[-1],
    )
