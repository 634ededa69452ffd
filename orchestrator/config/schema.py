"""Every setting and its default. A default that decides the weights can never change."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from orchestrator.config.data import DataConfig, Texts
from orchestrator.config.durations import (
    AnyDuration,
    BatchSize,
    SizeOrStages,
    StageConfig,
    Time,
    Work,
    WorkOrPercent,
    WorkOrZero,
    parse_duration,
)
from orchestrator.config.fields import Auto, Count, Real, Section, Text, Whole, auto_or_count, one_of, word, written_as
from orchestrator.config.resources import ResourcesConfig
from orchestrator.config.tracking import TrackingConfig
from orchestrator.config.tune import TuneConfig
from orchestrator.errors import did_you_mean
from orchestrator.maths.schedules import Shape
from orchestrator.registry import BUILT_IN_TASKS, task_spec
from orchestrator.storage.buckets import is_uri, parse_uri

OPTIMIZERS = {name.lower(): f"torch.optim:{name}" for name in ("SGD", "Adam", "AdamW", "Muon")}
DEFAULT_GLOBAL_BATCH_SIZE = 64
DEFAULT_FACTOR, DEFAULT_PATIENCE = 0.1, 10  # torch's
CONSTANT_SCHEDULE = {"optimizer.schedule": "constant"} | {
    f"optimizer.{name}": None for name in ("decay", "milestones", "factor", "patience")
}
"""The settings that take any schedule away."""

_MAX_LOADER_PROCESSES = 256
_CLASS_NAME = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
_MODES: dict[str, Literal["min", "max"]] = {
    "val_loss": "min",
    "val_perplexity": "min",
    "val_rmse": "min",
    "val_mae": "min",
    "val_accuracy": "max",
    "val_f1": "max",
    "val_auroc": "max",
}
_SCHEDULES_OF = {"milestones": ("step",), "factor": ("step", "plateau"), "patience": ("plateau",)}
_SHORT_PRECISIONS = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

Precision = Literal["float64", "float32", "bfloat16", "float16"]
Sharding = Literal["none", "optimizer", "full"]
LrScalingRule = Literal["linear", "sqrt", "auto", "none"]


def _built_in_or_class(built_in: list[str], forms: str) -> WrapValidator:
    def check(given: Any, as_text: Callable[[Any], str]) -> str:
        name = as_text(given)
        if name.lower() in built_in:
            return name.lower()
        if is_uri(name):
            raise ValueError("code cannot be imported from a URI. Give a file; it is sent to the workers for you.")
        if not _CLASS_NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not {', '.join(built_in)} or {forms}.{did_you_mean(name, built_in)}")
        return name

    return WrapValidator(check, written_as(word(*built_in), {"type": "string", "pattern": ".:."}))


def _check_uri(text: str) -> str:
    if is_uri(text):
        parse_uri(text)
    return text


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


class UnfreezeConfig(Section):
    after: WorkOrPercent = Field(description="how long they stay frozen")
    parts: Texts = Field(default=["*"], description="names or patterns, among what `task.freeze` has frozen")


class TaskConfig(Section):
    name: Annotated[Text, _built_in_or_class([*BUILT_IN_TASKS], "file.py:Class or package.module:Class")] = Field(
        description="[`tabular`](tabular.md), [`images`](images.md), [`language-model`](language-model.md), "
        "[`huggingface`](huggingface.md), or [your own](tasks.md) as `file.py:Class` or "
        "`package.module:Class`"
    )
    options: dict[str, Any] = Field(default_factory=dict, description="keyword arguments of the task's class")
    import_from: Text | None = Field(
        default=None,
        description="a folder to import from. `null` is the config's folder or the current one, if the named module "
        "is there",
    )
    init_from: Annotated[Text, AfterValidator(_check_uri)] | None = Field(
        default=None,
        description="a run's folder or a `.safetensors` file to take [the first "
        "weights](results.md#training-on-from-it) from",
    )
    freeze: Texts = Field(
        default=[], description="names or patterns of the parameters and modules that are not trained"
    )
    unfreeze: Annotated[list[UnfreezeConfig], BeforeValidator(_listed, list[UnfreezeConfig] | UnfreezeConfig)] = Field(
        default=[],
        description="when frozen parts [begin to train](recipes.md#unfreezing): `{after: 1 epoch}`, or a list of such",
    )

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN_TASKS

    @field_validator("unfreeze")
    @classmethod
    def _something_is_frozen(cls, unfreeze: list[UnfreezeConfig], info: ValidationInfo) -> list[UnfreezeConfig]:
        if unfreeze and info.data.get("freeze") == []:
            raise ValueError("this ends what task.freeze does, and that names nothing. Name the frozen parts there.")
        return unfreeze

    @field_validator("options")
    @classmethod
    def _check_built_in_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        spec = task_spec(info.data.get("name", ""))
        return spec.options.model_validate(options).model_dump(mode="json") if spec else options


def _loader_processes(value: Any) -> int | str:
    text = str(value).strip().lower()
    if text != "auto" and not (text.isdecimal() and int(text) <= _MAX_LOADER_PROCESSES):
        raise ValueError(f"expected auto or a whole number from 0 to {_MAX_LOADER_PROCESSES}, not {value!r}.")
    return text if text == "auto" else int(text)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class TrainingConfig(Section):
    duration: Work = Field(description="how long to train, in epochs, steps, examples or tokens")
    global_batch_size: SizeOrStages | None = Field(
        default=None,
        description="examples per optimizer step, over all workers. Also `524288 tokens`, rounded to whole examples, "
        "or a list of [stages](scaling.md#a-batch-that-grows)",
        json_schema_extra={"default": DEFAULT_GLOBAL_BATCH_SIZE},
    )
    per_worker_batch_size: BatchSize | None = Field(
        default=None,
        description="in place of `global_batch_size`, [a global batch that grows with the workers](scaling.md)",
    )
    micro_batch_size: Annotated[int | Literal["auto"], auto_or_count] = Field(
        default="auto",
        description="examples per forward pass. `auto` divides the global batch among the workers, and on GPUs "
        "[lowers it until it fits](faults.md#out-of-memory). With `reproducible`, `auto` is the size for "
        "8 workers",
    )
    micro_batch_tokens: Count | None = Field(
        default=None,
        description="[the tokens](recipes.md#micro-batches-by-tokens) per forward pass, in place of `micro_batch_size`",
    )
    shuffle: bool = Field(default=True, description="a new order in each epoch")
    drop_last: bool = Field(default=False, description="leaves out an epoch's last batch, if that is short")
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = Field(
        default=0, description="seeds the initial weights, the split, the order, dropout and augmentation"
    )
    precision: Annotated[Precision, one_of(*_SHORT_PRECISIONS.values(), aliases=_SHORT_PRECISIONS)] = Field(
        default="float32",
        description="`float64`, `float32`, `bfloat16` or `float16`. The last two mean autocast over float32 weights",
    )
    reproducible: bool = Field(
        default=False,
        description="gives [the same bits](reproducibility.md) on any number of workers, and after any resume",
    )
    sharding: Annotated[Literal["auto"] | Sharding, one_of("auto", *get_args(Sharding))] = Field(
        default="auto",
        description="what [the workers divide](large-models.md) among them: `none`, `optimizer` (ZeRO-1) or `full` "
        "(FSDP). `auto` is the first that fits",
    )
    frozen_dtype: (
        Annotated[Literal["bfloat16", "float16"], one_of("bfloat16", "float16", aliases=_SHORT_PRECISIONS)] | None
    ) = Field(
        default=None,
        description="`bfloat16` or `float16`: [the type of the parameters that do not "
        "train](large-models.md#lean-fine-tuning). `null` is that of the others",
    )
    clip_grad_norm: Annotated[Real, Field(gt=0)] | None = Field(
        default=None,
        description="the largest 2-norm of the global batch's mean gradient, as in torch's `clip_grad_norm_`",
    )
    on_non_finite: Annotated[Literal["stop", "skip"], one_of("stop", "skip")] = Field(
        default="stop",
        description="`stop` or `skip`: what follows [a loss or gradient that is not "
        "finite](faults.md#numbers-that-are-not-finite)",
    )
    log_every: WorkOrPercent = Field(
        default=parse_duration("10 steps", ("steps",)),
        description="how often the loss and the learning rate are logged. The last step always is",
    )
    noise_scale: WorkOrPercent | None = Field(
        default=None,
        description="how often to measure the [gradient noise scale](scaling.md#the-gradient-noise-scale), such as "
        "`100 steps`",
    )
    find_unused_parameters: bool = Field(
        default=True,
        description="with `false`, a parameter that a step does not use is an error. Built-in tasks ignore this",
    )
    compile: bool = Field(
        default=False,
        description="`torch.compile` for the training loss and the model. It changes dropout masks. A loss that takes "
        "gradients cannot be compiled",
    )
    tf32: bool | None = Field(
        default=None,
        description="allows TensorFloat-32 on GPUs, which is faster and less exact. `null` keeps torch's default",
    )
    gradient_compression: Annotated[Literal["bfloat16"], one_of("bfloat16", aliases=_SHORT_PRECISIONS)] | None = Field(
        default=None,
        description="`bfloat16` halves the traffic between workers. The weights then [depend on their "
        "number](speed.md#on-gpus)",
    )
    group_by_length: Annotated[bool | Literal["auto"], BeforeValidator(_lower, Auto | bool)] = Field(
        default="auto",
        description="put [examples of like length](speed.md#examples-of-unequal-length) in the same micro-batch, to "
        "save padding. `auto` does so for a task that defines `example_lengths`, and for `huggingface` "
        "models without dropout",
    )
    loader_processes: Annotated[int | Literal["auto"], BeforeValidator(_loader_processes, Auto | Whole)] = Field(
        default="auto",
        description="processes per worker that load batches ahead, through `/dev/shm`. `auto` is 0, except for "
        "`images`: 1 on CPUs, and up to 8 on GPUs",
    )

    @property
    def stages(self) -> list[StageConfig]:
        """The stages of the global batch. Empty where it has one size."""
        return self.global_batch_size if isinstance(self.global_batch_size, list) else []

    @property
    def fits_micro_batch(self) -> bool:
        """Whether the micro-batch size follows the workers and their memory."""
        return self.micro_batch_size == "auto" and not self.reproducible and not self.micro_batch_tokens

    @model_validator(mode="before")
    @classmethod
    def _default_batch_size(cls, given: Any) -> Any:
        sizes = ("global_batch_size", "per_worker_batch_size")
        if isinstance(given, dict) and all(given.get(size) is None for size in sizes):
            return {**given, "global_batch_size": DEFAULT_GLOBAL_BATCH_SIZE}
        return given

    @field_validator("noise_scale", mode="before")
    @classmethod
    def _is_an_interval(cls, interval: Any) -> Any:
        if isinstance(interval, bool):
            raise ValueError('say how often to measure it, as in "100 steps", or null for never.')
        return interval

    @field_validator("per_worker_batch_size", mode="before")
    @classmethod
    def _has_no_stages(cls, size: Any) -> Any:
        if isinstance(size, list):
            raise ValueError("this is one size. Stages belong in training.global_batch_size.")
        return size

    @field_validator("per_worker_batch_size")
    @classmethod
    def _one_batch_size(cls, size: Any, info: ValidationInfo) -> Any:
        if size is not None and info.data.get("global_batch_size") is not None:
            raise ValueError("give this or training.global_batch_size, not both. Set the other to null.")
        return size

    @field_validator("micro_batch_tokens")
    @classmethod
    def _one_micro_batch_size(cls, tokens: int | None, info: ValidationInfo) -> int | None:
        if tokens and info.data.get("micro_batch_size", "auto") != "auto":
            raise ValueError("give this or training.micro_batch_size, not both. Set that to auto.")
        return tokens

    @field_validator("drop_last")
    @classmethod
    def _batch_has_one_size(cls, drops: bool, info: ValidationInfo) -> bool:
        if drops and isinstance(stages := info.data.get("global_batch_size"), list) and len(stages) > 1:
            raise ValueError("this needs one global batch size, and that has stages. Leave one out.")
        return drops

    @field_validator("reproducible")
    @classmethod
    def _batch_is_fixed(cls, is_on: bool, info: ValidationInfo) -> bool:
        if is_on and info.data.get("per_worker_batch_size") is not None:
            raise ValueError("training.per_worker_batch_size follows the workers. Give training.global_batch_size.")
        return is_on

    @field_validator("sharding")
    @classmethod
    def _sum_is_ordered(cls, sharding: str, info: ValidationInfo) -> str:
        if sharding == "full" and info.data.get("reproducible"):
            raise ValueError(
                "full adds the gradients in an order that follows the workers, so training.reproducible cannot hold. "
                "Choose optimizer, which gives the same bits."
            )
        return sharding

    @field_validator("gradient_compression")
    @classmethod
    def _is_not_reproducible(cls, compression: str | None, info: ValidationInfo) -> str | None:
        if compression and info.data.get("reproducible"):
            raise ValueError("this rounds each worker's sum, so training.reproducible cannot hold. Leave one out.")
        return compression


class ScaleLrConfig(Section):
    rule: Annotated[LrScalingRule, one_of("linear", "sqrt", "auto", "none")] = Field(
        default="auto",
        description="`linear`, `sqrt` or `none`. `auto` is linear for SGD, and otherwise sqrt",
    )
    from_batch_size: BatchSize | None = Field(
        description="the global batch at which `lr` was tuned. The rule `none` does not need it"
    )

    @model_validator(mode="before")
    @classmethod
    def _no_rule_needs_no_size(cls, given: Any) -> Any:
        is_off = isinstance(given, dict) and str(given.get("rule", "auto")).strip().lower() == "none"
        return {"from_batch_size": None, **given} if is_off else given

    @field_validator("from_batch_size")
    @classmethod
    def _a_rule_needs_a_size(cls, size: Any, info: ValidationInfo) -> Any:
        if size is None and info.data.get("rule", "none") != "none":
            raise ValueError("give the global batch at which optimizer.lr was tuned.")
        return size


class OptimizerConfig(Section):
    name: Annotated[Text, _built_in_or_class([*OPTIMIZERS], "package.module:Class")] = Field(
        default="adamw",
        description="`sgd`, `adam`, `adamw`, [`muon` with AdamW](recipes.md#muon), or any optimizer as "
        "`package.module:Class` or `file.py:Class`",
    )
    lr: Annotated[Real, Field(ge=0)] = Field(default=1e-3, description="the peak learning rate")
    options: dict[str, Any] = Field(
        default_factory=dict,
        description="the class's own arguments, with its own defaults: `weight_decay`, `betas`, `momentum`, …",
    )
    scale_lr: ScaleLrConfig | None = Field(
        default=None, description="scales the learning rate to the global batch. Without it, `lr` is used as given"
    )
    warmup: WorkOrZero | None = Field(
        default=None, description="with W steps of warm-up, step k (from 1) has the learning rate lr × k / W"
    )
    schedule: Annotated[Shape, one_of(*get_args(Shape))] = Field(
        default="constant",
        description="`constant`; `linear` or `cosine` decay from the end of the warm-up; `wsd` holds the peak and "
        "then decays linearly; [`step`, `plateau` and `onecycle`](recipes.md#schedules) are torch's",
    )
    decay: WorkOrPercent | None = Field(
        default=None, description="how long the decay of `wsd` lasts", json_schema_extra={"default": "20%"}
    )
    final_lr_ratio: Annotated[Real, Field(ge=0, le=1)] = Field(
        default=0.0, description="where the decay ends, as a fraction of the peak"
    )
    milestones: Annotated[list[WorkOrPercent], BeforeValidator(_listed, list[WorkOrPercent] | WorkOrPercent)] | None = (
        Field(
            default=None,
            description="after how long `step` lowers the learning rate, each counted from the start",
            json_schema_extra={"default": ["50%", "75%"]},
        )
    )
    factor: Annotated[Real, Field(gt=0, lt=1)] | None = Field(
        default=None,
        description="what `step` and `plateau` multiply the learning rate by",
        json_schema_extra={"default": DEFAULT_FACTOR},
    )
    patience: Annotated[Whole, Field(ge=0)] | None = Field(
        default=None,
        description="for `plateau`, how many evaluations in a row may bring no improvement",
        json_schema_extra={"default": DEFAULT_PATIENCE},
    )

    @property
    def class_name(self) -> str:
        return OPTIMIZERS.get(self.name, self.name)

    @field_validator("options")
    @classmethod
    def _lr_has_its_own_key(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "lr" in options:
            raise ValueError("the learning rate belongs in optimizer.lr, where it is scaled and scheduled.")
        return options

    @field_validator("decay")
    @classmethod
    def _decay_needs_wsd(cls, decay: Any, info: ValidationInfo) -> Any:
        if decay is not None and info.data.get("schedule", "wsd") != "wsd":
            raise ValueError("this is the last phase of `schedule: wsd`. Choose that schedule, or remove this.")
        return decay

    @field_validator(*_SCHEDULES_OF)
    @classmethod
    def _schedule_reads_it(cls, value: Any, info: ValidationInfo) -> Any:
        schedules = _SCHEDULES_OF[str(info.field_name)]
        if value is not None and info.data.get("schedule", schedules[0]) not in schedules:
            raise ValueError(f"only the schedule {' or '.join(schedules)} reads this. Choose that, or remove this.")
        return value


class EarlyStoppingConfig(Section):
    patience: Count | None = Field(
        default=None, description="stop at this many evaluations in a row without improvement"
    )
    min_delta: Annotated[Real, Field(ge=0)] = Field(
        default=0.0,
        description="the smallest absolute change that counts as an improvement",
    )
    target: Real | None = Field(default=None, description="stop once the monitored value reaches this")
    time_limit: Time | None = Field(
        default=None, description="evaluate and stop after this much training time, added up over resumes"
    )

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.patience is None and self.target is None and self.time_limit is None:
            raise ValueError("give patience, target or time_limit, or set this to null.")
        return self


def _without_set(monitor: str) -> str:
    return f"val_{monitor.rpartition('_')[2]}"


class EvaluationConfig(Section):
    every: WorkOrPercent = Field(
        default=parse_duration("1 epoch", ("epochs",)),
        description="how often the validation data is evaluated. The last step always is",
    )
    intervals: dict[str, WorkOrPercent] = Field(
        default_factory=dict,
        description="for [costly validation sets](recipes.md#costly-evaluations), by name, an interval of their own",
    )
    batch_size: Annotated[int | Literal["auto"], auto_or_count] = Field(
        default="auto",
        description="examples per forward pass; `auto` is the micro-batch size",
    )
    global_batch_size: Count | None = Field(
        default=None,
        description="the examples that a [`GlobalBatchTask`](recipes.md#a-loss-over-the-global-batch)'s `joint_loss` "
        "takes at once. `null` is as many as in training",
    )
    keep: Annotated[Literal["best", "last"], one_of("best", "last")] = Field(
        default="best", description="`best` or `last`: which weights become `model.safetensors`, and are tested"
    )
    monitor: Text = Field(
        default="val_loss", description="picks the best model, the earliest among equals, and drives early stopping"
    )
    mode: Annotated[Literal["auto", "min", "max"], one_of("auto", "min", "max")] = Field(
        default="auto",
        description="`min` or `max`. `auto` knows `val_loss`, `val_perplexity`, `val_rmse`, `val_mae`, "
        "`val_accuracy`, `val_f1` and `val_auroc`, also of a named set, as in `val_clean_loss`",
    )
    early_stopping: EarlyStoppingConfig | None = Field(
        default=None, description="ends the run before its duration, by `patience`, `target` or `time_limit`"
    )

    @property
    def maximises(self) -> bool:
        return (_MODES[_without_set(self.monitor)] if self.mode == "auto" else self.mode) == "max"

    @property
    def assumed_set(self) -> str | None:
        """The validation set that `mode: auto` takes the middle of the monitor's name for."""
        return self.monitor.removeprefix("val_").rpartition("_")[0] or None if self.mode == "auto" else None

    @property
    def sign(self) -> int:
        """The factor that turns the monitored value into one for which lower is better, and back."""
        return -1 if self.maximises else 1

    @field_validator("monitor")
    @classmethod
    def _is_a_validation_metric(cls, monitor: str) -> str:
        if not monitor.startswith("val_"):
            name = monitor.removeprefix("train_")
            raise ValueError(f"this must be a validation metric, which starts with val_. Did you mean val_{name}?")
        return monitor

    @field_validator("mode")
    @classmethod
    def _direction_is_known(cls, mode: str, info: ValidationInfo) -> str:
        monitor = info.data.get("monitor", "val_loss")
        if mode == "auto" and _without_set(monitor) not in _MODES:
            raise ValueError(f"say whether {monitor} is better lower (min) or higher (max).")
        return mode


class CheckpointsConfig(Section):
    every: AnyDuration = Field(
        default=parse_duration("10 minutes", ("minutes",)),
        description="a time or any other duration. One is also saved at the end, and on a signal",
    )
    keep: Count = Field(default=2, description="how many are kept. With 1, a damaged checkpoint has no replacement")


class Config(Section):
    """A whole config, checked."""

    task: TaskConfig = Field(description="the model, its data and its loss")
    data: DataConfig = Field(default=DataConfig(), description="where a built-in task's data is, and how it is read")
    training: TrainingConfig = Field(description="how long to train, and in which batches")
    optimizer: OptimizerConfig = Field(
        default=OptimizerConfig(), description="the optimizer, its learning rate and the schedule"
    )
    evaluation: EvaluationConfig = Field(
        default=EvaluationConfig(), description="when to evaluate, which model is best, and when to stop early"
    )
    checkpoints: CheckpointsConfig = Field(default=CheckpointsConfig(), description="what is saved for a resume")
    resources: ResourcesConfig = Field(
        default=ResourcesConfig(), description="where the run trains, which leaves its weights alone"
    )
    output: Annotated[Text, AfterValidator(_check_uri)] = Field(
        description="the run's folder or URI. By default it is `runs/` and the config's name"
    )
    tune: TuneConfig = Field(default=TuneConfig(), description="what the `tune` command searches")
    tracking: TrackingConfig = Field(default=TrackingConfig(), description="TensorBoard, MLflow or Weights & Biases")

    @property
    def lr_scaling_rule(self) -> LrScalingRule:
        """The rule that scales the learning rate to the global batch. With stages it is on by default."""
        if self.optimizer.scale_lr:
            return self.optimizer.scale_lr.rule
        return "auto" if self.training.stages else "none"

    @field_validator("evaluation")
    @classmethod
    def _no_clock_stops_a_reproducible_run(cls, evaluation: EvaluationConfig, info: ValidationInfo) -> EvaluationConfig:
        training, stopping = info.data.get("training"), evaluation.early_stopping
        if training and training.reproducible and stopping and stopping.time_limit:
            raise ValueError(
                "early_stopping.time_limit ends a run at a step that depends on its speed, so training.reproducible "
                "cannot hold. Leave one out."
            )
        return evaluation

    @field_validator("data")
    @classmethod
    def _built_in_tasks_need_data(cls, data: DataConfig, info: ValidationInfo) -> DataConfig:
        task = info.data.get("task")
        if task is not None and (spec := task_spec(task.name)) and not spec.plans_without_data and data.train is None:
            raise ValueError(f"the {task.name} task needs data.train: a file, folder or glob.")
        if task is not None and spec and isinstance(data.train, list) and not spec.takes_mixtures:
            raise ValueError(
                f"the {task.name} task takes no mixture in data.train. For several files, give their folder or a glob."
            )
        return data
