"""Timing a step at several batch sizes, to tell how many workers are worth using."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.config.schema import Config
from orchestrator.formatting import counted
from orchestrator.launch.job import Job
from orchestrator.maths.batching import REPRODUCIBLE_WORKERS, assign_micro_batches, auto_micro_batch_size, ceil_divide
from orchestrator.search.configs import SIZE
from orchestrator.search.curves import useful_workers
from orchestrator.search.driver import SearchDriver
from orchestrator.search.trial_spec import Probe, Trial
from orchestrator.store.records import Plan
from orchestrator.store.trials import TrialRecord

FRACTION_FOR_TIMING = 0.06
"""Of a search's budget."""

_WORKERS = "resources.workers"
_MIN_STEPS, _MAX_STEPS = 8, 30


@dataclass(frozen=True)
class Timing:
    seconds: float
    load: int
    """The examples of the busiest worker."""


def time_steps(
    driver: SearchDriver, workers: int, sizes: Sequence[int], work_of: Callable[[int, int], tuple[Job, Probe]]
) -> dict[int, Timing]:
    """Time a step of each size, on the run's own workers and with no trial beside it. No trial may follow.

    `work_of` is given a size and a number of steps.
    """

    def known() -> dict[int, float]:
        return {
            timing.settings[SIZE]: timing.ending.step_seconds
            for timing in driver.state.timings
            if timing.settings[_WORKERS] == workers and timing.ending and timing.ending.step_seconds
        }

    affordable = driver.budget.examples * FRACTION_FOR_TIMING / max(sum(sizes), 1)
    steps = int(min(max(affordable, _MIN_STEPS), _MAX_STEPS))
    work = {size: work_of(size, steps) for size in sizes}
    missing = [size for size in work if size not in known()]
    is_affordable = driver.examples_spent + steps * sum(missing) <= driver.budget.examples + driver.examples_ahead
    if missing and is_affordable and driver.seconds_left > 0:
        driver.log(f"Timing a step of each size on {counted(workers, 'worker')}.")
        endings = driver.pool.time_steps([Trial(0, *work[size]) for size in missing])
        for size, ending in zip(missing, endings, strict=True):
            driver.state.timings.append(TrialRecord(0, {SIZE: size, _WORKERS: workers}, steps, ending))
        if error := next((ending.error for ending in endings if ending.error), None):
            driver.log(f"Warning: a step could not be timed. {error}")
        driver.save()
    seconds = known()
    return {size: Timing(seconds[size], _load(job.plan)) for size, (job, _) in work.items() if size in seconds}


def _load(plan: Plan) -> int:
    parts = assign_micro_batches(plan.full_batch_size, plan.micro_batch_size, 0, plan.workers).values()
    return sum(part.stop - part.start for part in parts)


def workers_worth_using(config: Config, size: int, timings: Mapping[int, Timing]) -> int | None:
    """The most workers that are worth using at this batch size. A micro-batch size in the config limits them too."""
    workers = useful_workers(size, [one.load for one in timings.values()], [one.seconds for one in timings.values()])
    if config.training.fits_micro_batch or config.training.micro_batch_tokens:
        return workers
    if (micro_batch_size := config.training.micro_batch_size) == "auto":
        micro_batch_size = auto_micro_batch_size(size, REPRODUCIBLE_WORKERS)
    return min(workers or size, ceil_divide(size, micro_batch_size))


def workers_advice(plan: Plan, workers: int | None) -> list[str]:
    kind, why = "GPU" if plan.device == "cuda" else "worker", "be idle, or spend over half of a step on overhead"
    if workers == 1:
        return [f"At that batch, a second {kind} is not worth using: it would {why}."]
    return [f"At that batch, up to {workers:,} {kind}s are worth using: more would {why}."] if workers else []
