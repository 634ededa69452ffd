"""Tune's ASHA, asked for its opinion rather than left to stop trials.

A trial that Tune stops is killed, and Ray Train then frees its workers' resources only where a dashboard
runs. One that stops itself, at an evaluation on all ranks, always frees them.
"""

import math
from types import SimpleNamespace

_FULL, _REDUCTION = 90, 3  # so trials are compared at a ninth and at a third of their length


class Asha:
    def __init__(self, maximises: bool) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self._seen: set[int] = set()
        self._scheduler = ASHAScheduler(
            time_attr="progress",
            metric="value",
            mode="max" if maximises else "min",
            max_t=_FULL,
            grace_period=_FULL // _REDUCTION**2,
            reduction_factor=_REDUCTION,
            stop_last_trials=False,
        )

    def prunes(self, number: int, share_done: float, value: float | None) -> bool:
        if value is None or not math.isfinite(value):  # ASHA itself never stops a NaN
            return share_done < 1
        trial = SimpleNamespace(trial_id=str(number))
        if number not in self._seen:
            self._seen.add(number)
            self._scheduler.on_trial_add(None, trial)
        figures = {"progress": share_done * _FULL, "value": value}
        return share_done < 1 and bool(self._scheduler.on_trial_result(None, trial, figures) == self._scheduler.STOP)
