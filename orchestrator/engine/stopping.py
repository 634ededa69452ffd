"""The best model and early stopping, as a pure function of figures that every rank has."""

import math
from dataclasses import replace

from orchestrator.config.schema import EvaluationConfig
from orchestrator.store.records import Metrics, State


def as_figures(step: int, measured: dict[str, float]) -> Metrics:
    return {"step": step} | {name: value if math.isfinite(value) else None for name, value in measured.items()}


def scored(state: State, measured: dict[str, float], config: EvaluationConfig) -> State:
    """The state after an evaluation. A value that is not finite only counts as no better."""
    value, sign = measured[config.monitor], 1 if config.maximises else -1

    def beats(other: float | None, margin: float = 0.0) -> bool:
        return math.isfinite(value) and (other is None or sign * (value - other) > margin)

    figures, stopping = as_figures(state.step, measured), config.early_stopping
    state = replace(state, latest=figures)
    # The best model is the best seen, also where its lead is too small to renew the patience.
    if beats(state.best[config.monitor] if state.best else None):
        state = replace(state, best=figures)
    if beats(state.value_to_beat, stopping.min_delta if stopping else 0.0):
        state = replace(state, value_to_beat=value, bad_evaluations=0)
    else:
        state = replace(state, bad_evaluations=state.bad_evaluations + 1)

    if stopping is None:
        return state
    if stopping.target is not None and (value == stopping.target or beats(stopping.target)):
        return replace(state, stopped_because=f"{config.monitor} reached the target of {stopping.target:g}")
    if stopping.patience is not None and state.bad_evaluations >= stopping.patience:
        times = "an evaluation" if stopping.patience == 1 else f"{stopping.patience} evaluations in a row"
        return replace(state, stopped_because=f"{config.monitor} was no better in {times}")
    return state
