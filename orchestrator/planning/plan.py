"""The numbers of a plan, resolved from a config, a task and devices."""

import math
from dataclasses import replace
from fractions import Fraction

from orchestrator.config.durations import PERCENT, Duration
from orchestrator.config.schema import Config, Sharding, TrainingConfig
from orchestrator.data.examples import ENDLESS
from orchestrator.data.sampler import typical_micro_batch_size
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.maths.batching import (
    REPRODUCIBLE_WORKERS,
    Batching,
    Stage,
    accumulation_steps,
    auto_micro_batch_size,
    idle_workers,
)
from orchestrator.maths.schedules import ScalingRule, scaled_lr, stage_factor
from orchestrator.planning.devices import Devices
from orchestrator.planning.schedule import NoiseSteps, Schedule, Units, unfreezing_steps
from orchestrator.planning.task_info import TaskInfo
from orchestrator.store.records import Plan, PlannedStage

_KEY = "training.global_batch_size"
_WSD_DECAY = Duration(Fraction(20), PERCENT)


def resolve(config: Config, info: TaskInfo, devices: Devices, earlier: Plan | None = None) -> Plan:
    """Decide each `auto` and turn each duration into steps. A resume keeps the global batch of its `earlier` plan."""
    training, optimizer, workers = config.training, config.optimizer, devices.workers
    batching = _batching(config, info, workers, earlier)
    dropped = _dropped_examples(config, info, batching)
    batching = replace(batching, train_examples=batching.train_examples - dropped)
    if earlier is not None:
        is_endless = info.sizes["train"] == ENDLESS  # its one epoch is as long as the run, which may be extended
        _check_same_data(earlier, info.sizes | ({"train": earlier.train_examples} if is_endless else {}))
    last_batch = min(batching.global_batch_size, batching.train_examples)
    smallest_batch = min([last_batch, *(stage.size for stage in batching.ramp)])
    micro_batch_size = evaluation_limit = _micro_batch_size(config, smallest_batch, workers, earlier)
    if tokens := training.micro_batch_tokens:
        assert info.some_lengths is not None
        micro_batch_size = typical_micro_batch_size(info.some_lengths, smallest_batch, tokens, info.packs)
        evaluation_limit = max(tokens // max(info.longest, 1), 1)

    total_steps = Units(batching, info.tokens_for_durations).steps(training.duration, "training.duration")
    units = Units(batching, info.tokens_for_durations, total_steps)
    warmup_steps = units.steps(optimizer.warmup, "optimizer.warmup") if optimizer.warmup else 0
    lr, rule = optimizer.lr, _scaling_rule(config, info)
    if optimizer.scale_lr and rule:
        lr = scaled_lr(lr, rule, last_batch, tuned_batch_size(config, info))

    evaluation_size = config.evaluation.batch_size
    if evaluation_size == "auto":  # an earlier one may have shrunk for want of memory
        evaluation_size = min(evaluation_limit, earlier.evaluation_batch_size) if earlier else evaluation_limit
    finds_unused = training.find_unused_parameters or info.has_joint_loss  # one rank has a temperature's gradient
    plan = Plan(
        workers=workers,
        device=devices.kind,
        gpus=[gpu.number for gpu in devices.gpus],
        precision=training.precision,
        global_batch_size=batching.global_batch_size,
        micro_batch_size=micro_batch_size,
        accumulation=accumulation_steps(last_batch, micro_batch_size, workers),
        evaluation_batch_size=evaluation_size,
        lr=lr,
        scaling_rule=rule,
        warmup_steps=warmup_steps,
        decay_steps=_decay_steps(optimizer.schedule, optimizer.decay, units, warmup_steps),
        total_steps=total_steps,
        total_examples=batching.examples_after(total_steps),
        steps_per_epoch=batching.steps_per_epoch,
        train_examples=batching.train_examples + dropped,
        validation_examples=info.sizes["validation"],
        test_examples=info.sizes["test"],
        tokens_per_example=info.tokens_per_example,
        mean_tokens=info.mean_tokens,
        packs=info.packs,
        find_unused_parameters=finds_unused and not info.uses_all_parameters,
        stages=_stages(batching, total_steps, lr, rule) if batching.ramp else [],
        groups_by_length=info.groups_by_length,
        dropped_examples=dropped,
        micro_batch_tokens=tokens,
        joint_batch_size=(config.evaluation.global_batch_size or last_batch) if info.has_joint_loss else None,
        sharding=least_sharding(config, workers),
    )
    # These refuse an interval in a unit that the task lacks.
    Schedule(config, plan)
    NoiseSteps(config, plan)
    unfreezing_steps(config, plan)
    return plan


def resize_plan(config: Config, plan: Plan, workers: int | None = None, micro_batch_size: int | None = None) -> Plan:
    """The plan for other workers or another micro-batch. The global batch, learning rate and steps stay."""
    workers, size = workers or plan.workers, micro_batch_size or plan.micro_batch_size
    follows = config.evaluation.batch_size == "auto"
    return replace(
        plan,
        workers=workers,
        sharding=plan.sharding if workers == plan.workers else least_sharding(config, workers),
        micro_batch_size=size,
        accumulation=accumulation_steps(plan.full_batch_size, size, workers),
        evaluation_batch_size=min(plan.evaluation_batch_size, size) if follows else plan.evaluation_batch_size,
    )


def least_sharding(config: Config, workers: int) -> Sharding:
    """What the config asks for. `auto` starts from none, and one worker has no one to share with."""
    return "none" if workers == 1 or config.training.sharding == "auto" else config.training.sharding


def in_examples(size: int | Duration, info: TaskInfo, key: str) -> int:
    """A batch size in examples. One in tokens becomes the nearest whole number of them."""
    if isinstance(size, int):
        return size
    if not info.tokens_for_durations:
        raise InputError(f"{key}: tokens need a task with a fixed tokens_per_example. Give examples.", key=key)
    if size.amount < info.tokens_for_durations:
        raise InputError(f"{key}: {size} is less than one example of {info.tokens_for_durations:,.0f}.", key=key)
    return round(size.amount / info.tokens_for_durations)


def tuned_batch_size(config: Config, info: TaskInfo) -> int:
    """The batch size at which the learning rate was tuned. The config's `scale_lr` must have a rule."""
    scale_lr = config.optimizer.scale_lr
    assert scale_lr is not None and scale_lr.from_batch_size is not None
    return in_examples(scale_lr.from_batch_size, info, "optimizer.scale_lr.from_batch_size")


def _batching(config: Config, info: TaskInfo, workers: int, earlier: Plan | None) -> Batching:
    training, given = config.training, config.training.global_batch_size
    if earlier is not None:
        size = earlier.global_batch_size
    elif training.per_worker_batch_size:
        size = workers * in_examples(training.per_worker_batch_size, info, "training.per_worker_batch_size")
    else:
        last = given[-1].size if isinstance(given, list) else given
        size = in_examples(last or 0, info, _KEY)
    batching = Batching(info.sizes["train"], size, earlier.batching.ramp if earlier else _ramp(training, info))
    return replace(batching, train_examples=_epoch_size(config, info, batching))


def _ramp(training: TrainingConfig, info: TaskInfo) -> tuple[Stage, ...]:
    """The stages before the last."""
    ramp: list[Stage] = []
    before = Fraction(0)
    for number, stage in enumerate(training.stages[:-1], 1):
        assert stage.until is not None
        until = _stage_end(stage.until, training.duration, info)
        if until <= before:
            raise InputError(
                f"{_KEY}: stage {number} ends at {stage.until} ({counted(float(until), 'example')}), which is not "
                f"after stage {number - 1} ({counted(float(before), 'example')}). "
                "Each until counts from the run's start.",
                key=_KEY,
            )
        ramp.append(Stage(in_examples(stage.size, info, _KEY), math.ceil(until)))
        before = until
    return tuple(ramp)


def _stage_end(until: Duration, duration: Duration, info: TaskInfo) -> Fraction:
    units = Units(Batching(info.sizes["train"], 1), info.tokens_for_durations)
    if until.unit == "epochs" and info.sizes["train"] == ENDLESS:
        message = f"{_KEY}: the training stream has no __len__, so it has no epochs. Use examples or %."
        raise InputError(message, key=_KEY)
    if until.unit != PERCENT:
        return units.examples(until, _KEY)
    if duration.unit == "steps":
        raise InputError(
            f"{_KEY}: {until} is a fraction of the run's examples, and how many {duration} hold depends on the stages. "
            "Give training.duration in examples, tokens or epochs.",
            key=_KEY,
        )
    return units.examples(duration, "training.duration") * until.amount / 100


def _epoch_size(config: Config, info: TaskInfo, batching: Batching) -> int:
    """The examples in an epoch. For a stream with no length, the whole run counts as one."""
    if batching.train_examples != ENDLESS:
        return batching.train_examples
    duration, optimizer = config.training.duration, config.optimizer
    lengths = {"training.duration": duration, "optimizer.warmup": optimizer.warmup, "optimizer.decay": optimizer.decay}
    for key, length in lengths.items():
        if length is not None and length.unit == "epochs":
            message = f"{key}: the training stream has no __len__, so it has no epochs. Use steps or examples."
            raise InputError(message, key=key)
    return batching.examples_after(Units(batching, info.tokens_for_durations).steps(duration, "training.duration"))


def _dropped_examples(config: Config, info: TaskInfo, batching: Batching) -> int:
    if not config.training.drop_last or info.sizes["train"] == ENDLESS:
        return 0
    if batching.global_batch_size > batching.train_examples:
        raise InputError(
            f"training.drop_last would leave out all {batching.train_examples:,} training examples, since the global "
            f"batch is {batching.global_batch_size:,}. Make that smaller, or set this to false.",
            key="training.drop_last",
        )
    return batching.train_examples % batching.global_batch_size


def _stages(batching: Batching, total_steps: int, lr: float, rule: ScalingRule | None) -> list[PlannedStage]:
    bounds = [*(min(span.steps_before, total_steps) for span in batching.spans), total_steps]
    untils = [*(stage.until for stage in batching.ramp), None]
    return [
        PlannedStage(span.size, until, end - start, lr * stage_factor(span.size, batching, rule))
        for span, until, start, end in zip(batching.spans, untils, bounds, bounds[1:], strict=False)
    ]


def _micro_batch_size(config: Config, batch_size: int, workers: int, earlier: Plan | None) -> int:
    if config.training.micro_batch_size != "auto":
        return config.training.micro_batch_size
    if config.training.reproducible:
        return earlier.micro_batch_size if earlier else auto_micro_batch_size(batch_size, REPRODUCIBLE_WORKERS)
    parts = max(workers, 2) if config.training.noise_scale else workers
    if earlier is not None and not idle_workers(batch_size, earlier.micro_batch_size, parts):
        return earlier.micro_batch_size
    return auto_micro_batch_size(batch_size, parts)


def _scaling_rule(config: Config, info: TaskInfo) -> ScalingRule | None:
    if config.lr_scaling_rule == "auto":
        return info.usual_scaling_rule
    return None if config.lr_scaling_rule == "none" else config.lr_scaling_rule


def _decay_steps(schedule: str, decay: Duration | None, units: Units, warmup_steps: int) -> int:
    after_warmup = max(units.total_steps - warmup_steps, 0)
    if schedule != "wsd":
        return after_warmup if schedule in ("linear", "cosine") else 0
    return min(units.last_steps(decay or _WSD_DECAY, "optimizer.decay"), after_warmup)


def _check_same_data(earlier: Plan, sizes: dict[str, int]) -> None:
    for split, size in (("train", earlier.train_examples), ("validation", earlier.validation_examples)):
        if sizes[split] != size:
            raise InputError(
                f"The {split} split had {size:,} examples when this run began and has {sizes[split]:,} now, "
                "so the run cannot resume exactly. Put the data back, or start again with --restart."
            )
