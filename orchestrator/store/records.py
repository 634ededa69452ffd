"""The records that a run stores, and that the Python API returns."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from orchestrator.config.schema import Sharding
from orchestrator.maths.batching import Batching, Stage
from orchestrator.maths.schedules import ScalingRule
from orchestrator.store.display import plan_html, result_html

Metrics = dict[str, float | int | None]
"""`step`, and what an evaluation at that step measured. A value that was not finite is None."""

Status = Literal["completed", "early_stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class PlannedStage:
    global_batch_size: int
    until_examples: int | None
    """None for the last stage."""
    steps: int
    lr: float


@dataclass(frozen=True)
class Activations:
    """The peak bytes of a forward and backward pass, without the weights."""

    micro_batch_size: int
    with_gradients: int
    """Where the pass makes the gradients, which grow as the activations shrink."""
    beside_gradients: int
    within_blocks: int
    outside_blocks: int
    """These two are for FSDP. They have the gradients of the weights outside the blocks, and no cache of autocast's."""


@dataclass(frozen=True)
class Footprint:
    """The bytes of a model and of its training, from shapes alone."""

    trained: int
    frozen: int
    replicated: int
    """Buffers and companions, which are never sharded."""
    optimizer: int
    largest_trained: int
    root: tuple[int, int]
    """All weights outside the blocks, and those of them that train. FSDP keeps these gathered during a pass."""
    block: tuple[int, int]
    """The same for the largest block."""
    optimizer_step: int = 0
    """What the optimizer holds only while it steps."""
    steps_whole_tensors: bool = False
    activations: list[Activations] = field(default_factory=list)
    """For some micro-batch sizes, in ascending order. Empty where they are not known."""


@dataclass(frozen=True)
class Plan:
    """What a config means on these devices: each `auto` decided, each duration in steps.

    With stages, `global_batch_size`, `accumulation`, `lr` and `steps_per_epoch` are the last one's.
    """

    workers: int
    device: Literal["cpu", "cuda"]
    gpus: list[str]
    precision: str
    global_batch_size: int
    micro_batch_size: int
    accumulation: int
    evaluation_batch_size: int
    lr: float
    scaling_rule: ScalingRule | None
    warmup_steps: int
    decay_steps: int
    total_steps: int
    total_examples: int
    steps_per_epoch: int
    train_examples: int
    validation_examples: int
    test_examples: int
    tokens_per_example: int | None
    find_unused_parameters: bool
    explanation: list[str] = field(default_factory=list, repr=False)
    warnings: list[str] = field(default_factory=list)
    stages: list[PlannedStage] = field(default_factory=list)
    """Empty where the global batch has one size."""
    groups_by_length: bool = False
    dropped_examples: int = 0
    """Those that each epoch leaves out, with `drop_last`."""
    micro_batch_tokens: int | None = None
    """Where this is set, `micro_batch_size` and `accumulation` are those of a typical step."""
    joint_batch_size: int | None = None
    """For a `GlobalBatchTask`, the examples that its loss takes at once in an evaluation."""
    sharding: Sharding = "none"
    shards_within_nodes: bool = True
    """Whether `full` may keep all shards on each node. False once that has run out of memory."""
    memory_bytes: int | None = None
    """A worker's estimated peak, where the model has been measured."""
    footprint: Footprint | None = field(default=None, repr=False)
    mean_tokens: float | None = None
    """Those of the average training example, where `tokens_per_example` is None because examples differ."""
    packs: bool = False
    """Whether a micro-batch's examples are joined, so that `micro_batch_tokens` has no padding."""

    @property
    def batching(self) -> Batching:
        ramp = tuple(Stage(one.global_batch_size, one.until_examples) for one in self.stages if one.until_examples)
        return Batching(self.train_examples - self.dropped_examples, self.global_batch_size, ramp)

    @property
    def full_batch_size(self) -> int:
        """The examples in a full step: the global batch, or the whole training set if that is smaller."""
        return min(self.global_batch_size, self.train_examples)

    @property
    def full_batch_sizes(self) -> list[int]:
        """The size of a full step in each stage that the run reaches."""
        sizes = [min(stage.global_batch_size, self.train_examples) for stage in self.stages if stage.steps]
        return sizes or [self.full_batch_size]

    def __str__(self) -> str:
        return "\n".join([*self.explanation, *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        return plan_html(self)


@dataclass(frozen=True)
class Restart:
    """One time that the workers were started again within a run."""

    step: int
    cause: str
    detail: str
    workers: int
    micro_batch_size: int


@dataclass(frozen=True)
class Usage:
    """What a run has made of its hardware so far, earlier starts included."""

    seconds: dict[str, float]
    """The seconds of an average worker, by what it did: starting, data, compute, waiting, evaluation and saving."""
    examples_per_second: float
    """The speed without the first step, evaluating and saving."""
    peak_memory_bytes: int
    """The main memory of the largest worker."""
    peak_gpu_memory_bytes: int | None = None
    flops_utilization: float | None = None
    """The fraction of the GPUs' peak FLOPs, where the task and the GPU's model tell."""
    bottleneck: str | None = None
    """A sentence, where loading or one slow rank holds the run up."""


@dataclass(frozen=True)
class Baseline:
    """A model that ignores its inputs, to compare the run's with."""

    predicts: Literal["commonest class", "training mean"]
    metrics: dict[str, float | None]
    """On the validation rows, under the names that `Result.best` has."""


@dataclass(frozen=True)
class TrainLonger:
    """The way to go on with a run whose `metric` was still improving when it ended."""

    metric: str
    duration: str
    """A longer `training.duration`."""
    flag: Literal["--extend", "--restart"]
    """`--extend` only where the learning rate has not decayed towards the end."""

    def __str__(self) -> str:
        addition = f'"training.duration={self.duration}" {self.flag}'
        return f"{self.metric} was still improving. To train longer, run again with {addition}"


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    status: Status
    reason: str
    steps: int
    examples: int
    workers: int
    seconds: float
    best: Metrics | None
    final: Metrics | None
    test: Metrics | None
    output: str
    restarts: list[Restart] = field(default_factory=list)
    skipped_steps: int = 0
    usage: Usage | None = None
    checksum: str | None = None
    """The SHA-256 of `model.safetensors`, once a reproducible run has finished."""
    platform: str | None = None
    """The torch and the kind of device for which that holds."""
    caveat: str | None = None
    """A sentence, where a resume may have changed the checksum."""
    kept: Literal["best", "last"] = "best"
    """Whether `model.safetensors` is the model of `best`, or that of the last step."""
    baseline: Baseline | None = None
    """For a finished run of a built-in task that predicts classes or amounts."""
    train_longer: TrainLonger | None = None
    """None unless the run was still improving."""

    @property
    def is_finished(self) -> bool:
        return self.status in ("completed", "early_stopped")

    def _repr_html_(self) -> str:
        return result_html(self)


@dataclass(frozen=True)
class State:
    """Where a run stands. It is the same on every rank, and is all that a checkpoint needs beside tensors."""

    step: int = 0
    seconds: float = 0.0
    best: Metrics | None = None
    latest: Metrics | None = None
    value_to_beat: float | None = None
    """The monitored value when it last improved by more than `min_delta`."""
    bad_evaluations: int = 0
    stopped_because: str | None = None
    noise_variance: float = 0.0
    noise_signal: float = 0.0
    """The noise scale's moving averages."""
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    usage: dict[str, Any] | None = None
    """The fields of `Usage`, as of the last checkpoint."""
    platform: str | None = None
    caveat: str | None = None

    @property
    def is_best(self) -> bool:
        return self.best is not None and self.best["step"] == self.step


def result_of(status: Status, reason: str, state: State, plan: Plan, output: str) -> Result:
    examples = plan.batching.examples_after(state.step)
    seconds = round(state.seconds, 3)
    result = Result(status, reason, state.step, examples, plan.workers, seconds, state.best, state.latest, None, output)
    usage = Usage(**state.usage) if state.usage else None
    return replace(result, skipped_steps=state.skipped_steps, usage=usage, platform=state.platform, caveat=state.caveat)


def evaluation_step(metrics: Metrics) -> int:
    """The step at which these metrics were measured."""
    return int(metrics["step"] or 0)
