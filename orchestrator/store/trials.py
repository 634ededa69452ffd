"""The records that a search stores, and that `tune` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.errors import InputError
from orchestrator.store.display import search_html

TrialStatus = Literal["reached", "completed", "pruned", "diverged", "stopped", "failed"]
"""`completed` is at its full length, `stopped` is by the time budget, and `failed` is by an error."""

TRIAL_STATUS_OF_RUN: dict[str, TrialStatus] = {"failed": "diverged", "interrupted": "stopped"}
"""Any other run counts as completed."""


@dataclass(frozen=True)
class TrialOutcome:
    """How a trial went."""

    status: TrialStatus
    steps: int = 0
    examples: int = 0
    training_seconds: float = 0.0
    curve: list[tuple[int, float | None]] = field(default_factory=list)
    """The monitored value at each evaluation, or None where it was not finite."""
    step_seconds: float | None = None
    error: str | None = None
    is_bad_input: bool = False
    seconds: float = 0.0
    """The wall-clock time from the trial's submission to its result."""
    warnings: list[str] = field(default_factory=list)
    parts: list[float | None] = field(default_factory=list)
    """The monitored value of the model that the run kept, on each of a few parts of the validation split."""
    keeps_last: bool = False
    """Whether that is the last model, and not the best."""

    @classmethod
    def of_failure(cls, failure: BaseException) -> "TrialOutcome":
        return cls("failed", error=str(failure), is_bad_input=isinstance(failure, InputError))


@dataclass(frozen=True)
class TrialRecord:
    number: int
    settings: dict[str, Any]
    """The settings that the trial changes, by dotted key."""
    total_steps: int
    ending: TrialOutcome | None = None

    def best_value(self, maximises: bool) -> float | None:
        """The monitored value of the model that the trial's run keeps."""
        if self.ending and self.ending.keeps_last and self.ending.curve:
            return self.ending.curve[-1][1]
        values = [value for _, value in (self.ending.curve if self.ending else ()) if value is not None]
        return (max if maximises else min)(values, default=None)


@dataclass(frozen=True)
class BatchSizeRow:
    global_batch_size: int
    lr: float | None
    steps_to_target: int | None
    examples_to_target: int | None
    seconds_per_step: float | None
    trials: int
    is_rate_bracketed: bool
    """Whether a higher and a lower rate were both tried, and were worse."""


@dataclass(frozen=True)
class Best:
    trial: int
    settings: dict[str, Any]
    value: float
    run: str


@dataclass(frozen=True)
class Candidate:
    """Settings that were run to the end of the schedule, once for each seed or fold."""

    settings: dict[str, Any]
    trials: list[int]
    values: list[float | None]
    mean: float | None
    """None if a run gave no value."""
    spread: float | None
    """The standard deviation of the values, where there are several."""
    status: str
    """`completed`, or that of its first run which did not complete."""


@dataclass(frozen=True)
class Comparison:
    """The config's own settings beside the best of the others, on the same seeds or folds."""

    config_value: float | None
    """None if its run gave no value."""
    other_value: float
    noise: float
    """The standard error of their difference. 0 where it could not be measured."""
    runs: int


@dataclass(frozen=True)
class Estimate:
    """A value with its 90% interval."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(factor * self.value, *sorted((factor * self.low, factor * self.high)))


@dataclass(frozen=True)
class HorizonRow:
    """The best learning rate for a shortened run at one batch size, and the monitored value that it gives."""

    examples: int
    global_batch_size: int
    lr: float
    value: float
    is_rate_bracketed: bool
    critical_batch_size: float | None = None
    """That of all the sizes at this length."""


@dataclass(frozen=True)
class Prediction:
    """What shortened runs say of the whole one. An estimate that they do not support is None."""

    horizons: list[HorizonRow]
    lr: Estimate | None
    value: Estimate | None
    critical_batch_size: Estimate | None


@dataclass(frozen=True)
class TuneResult:
    """What a search found. Print it for the answer in words."""

    trials: int
    examples_spent: int
    seconds: float
    monitor: str
    recommended: dict[str, Any] | None
    """`global_batch_size` and `lr`."""
    best_config: str | None
    target: float | None = None
    critical_batch_size: float | None = None
    critical_batch_size_interval: tuple[float | None, float | None] = (None, None)
    rate_exponent: float | None = None
    cheapest: int | None = None
    fastest: int | None = None
    useful_workers: int | None = None
    batch_sizes: list[BatchSizeRow] = field(default_factory=list)
    best: Best | None = None
    summary: list[str] = field(default_factory=list, repr=False)
    """The lines that the console shows."""
    conclusions: list[str] | None = field(default=None, repr=False)
    """The summary's advice and caveats, without its table and paths. A search from the first release has None."""
    goal: Literal["model", "speed"] | None = None
    """None in a result that was stored before there were goals."""
    is_config_kept: bool | None = None
    """Whether the recommendation is the config's own batch size and learning rate."""
    candidates: Sequence[Candidate] = ()  # not a factory, whose field an earlier release's pickle would lack
    """Best first."""
    comparison: Comparison | None = None
    prediction: Prediction | None = None

    def __str__(self) -> str:
        return "\n".join(self.summary)

    def _repr_html_(self) -> str:
        return search_html(self)
