"""Whether a run ended while it was still improving, and how to train it for longer."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.config.schema import Config
from orchestrator.store.records import Result, State, TrainLonger
from orchestrator.store.run_folder import RunFolder, read_metrics

_LAST_PART, _VERY_END = 0.25, 0.1  # of the steps
_MIN_GAIN = 0.005  # of the monitored value


def with_train_longer(result: Result, config: Config, state: State, folder: RunFolder, has_scheduler: bool) -> Result:
    """Add `train_longer`, where that would help."""
    if result.status != "completed" or state.stopped_because:
        return result
    monitor, sign = config.evaluation.monitor, config.evaluation.sign
    try:
        curve = {
            row["step"]: sign * row[monitor] for row in read_metrics(folder.metrics) if row.get(monitor) is not None
        }
    except OSError:  # advice is not worth the run's result
        return result
    if not is_still_improving(curve, result.steps):
        return result
    # Any other schedule has decayed for this length, and would jump back up in the first extended step.
    can_extend = config.optimizer.schedule in ("constant", "plateau") and not has_scheduler
    doubled = replace(config.training.duration, amount=2 * config.training.duration.amount)
    return replace(result, train_longer=TrainLonger(monitor, str(doubled), "--extend" if can_extend else "--restart"))


def is_still_improving(curve: Mapping[int, float], steps: int) -> bool:
    """Whether the lowest value is at the very end, and clearly below all those before the last part.

    The last two values alone would not do: a learning rate that decays to 0 makes every curve end flat.
    """
    before = [value for step, value in curve.items() if step <= (1 - _LAST_PART) * steps]
    if not before:
        return False
    best_step = min(curve, key=curve.__getitem__)
    return best_step > (1 - _VERY_END) * steps and min(before) - curve[best_step] > _MIN_GAIN * abs(min(before))
