"""From a config, a surveyed task and devices to the numbers of a plan."""

import math

from orchestrator.config.durations import Duration
from orchestrator.config.schema import Config
from orchestrator.data.streams import ENDLESS
from orchestrator.errors import InputError
from orchestrator.maths.batching import Batching, auto_micro_batch_size, ceil_divide, idle_workers
from orchestrator.maths.scaling import ScalingRule, scaled_lr
from orchestrator.planning.devices import Devices
from orchestrator.planning.survey import Survey
from orchestrator.planning.timetable import Timetable, Units
from orchestrator.store.records import Plan

_WSD_DECAY_SHARE = 5  # a fifth of the run


def resolve(config: Config, survey: Survey, devices: Devices, earlier: Plan | None = None) -> Plan:
    """`earlier` is the plan of the run being resumed, whose global batch stays."""
    training, optimizer, workers = config.training, config.optimizer, devices.workers
    if earlier is not None:
        global_batch_size = earlier.global_batch_size
    elif training.per_worker_batch_size:
        global_batch_size = workers * in_examples(
            training.per_worker_batch_size, survey, "training.per_worker_batch_size"
        )
    else:
        global_batch_size = in_examples(training.global_batch_size or 0, survey, "training.global_batch_size")
    batching = Batching(_epoch_size(config, survey, global_batch_size), global_batch_size)
    if earlier is not None:
        _check_same_data(earlier, survey.sizes | {"train": batching.train_examples})
    largest_batch = min(global_batch_size, batching.train_examples)
    micro_batch_size = _micro_batch_size(config, largest_batch, workers, earlier)

    total_steps = Units(batching, survey.tokens_per_example).steps(training.duration, "training.duration")
    units = Units(batching, survey.tokens_per_example, total_steps)
    warmup_steps = units.steps(optimizer.warmup, "optimizer.warmup") if optimizer.warmup else 0
    lr, rule = optimizer.lr, _scaling_rule(config, survey)
    if optimizer.scale_lr and rule:
        lr = scaled_lr(lr, rule, largest_batch, tuned_batch_size(config, survey))

    evaluation_size = config.evaluation.batch_size
    plan = Plan(
        workers=workers,
        device=devices.kind,
        gpus=[gpu.number for gpu in devices.gpus],
        precision=training.precision,
        global_batch_size=global_batch_size,
        micro_batch_size=micro_batch_size,
        accumulation=ceil_divide(ceil_divide(largest_batch, micro_batch_size), workers),
        evaluation_batch_size=micro_batch_size if evaluation_size == "auto" else evaluation_size,
        lr=lr,
        scaling_rule=rule,
        warmup_steps=warmup_steps,
        decay_steps=_decay_steps(optimizer.schedule, optimizer.decay, units, warmup_steps),
        total_steps=total_steps,
        total_examples=batching.examples_after(total_steps),
        steps_per_epoch=batching.steps_per_epoch,
        train_examples=batching.train_examples,
        validation_examples=survey.sizes["validation"],
        test_examples=survey.sizes["test"],
        tokens_per_example=survey.tokens_per_example,
        find_unused_parameters=training.find_unused_parameters and not survey.uses_all_parameters,
    )
    Timetable(config, plan)  # refuses an interval in a unit that the task lacks
    return plan


def in_examples(size: int | Duration, survey: Survey, key: str) -> int:
    """A batch size in tokens becomes the nearest whole number of examples."""
    if isinstance(size, int):
        return size
    if not survey.tokens_per_example:
        raise InputError(f"{key}: tokens need a task with a fixed tokens_per_example. Give examples.", key=key)
    if size.amount < survey.tokens_per_example:
        raise InputError(f"{key}: {size} is less than one example of {survey.tokens_per_example:,}.", key=key)
    return round(size.amount / survey.tokens_per_example)


def tuned_batch_size(config: Config, survey: Survey) -> int:
    assert config.optimizer.scale_lr is not None
    return in_examples(config.optimizer.scale_lr.from_batch_size, survey, "optimizer.scale_lr.from_batch_size")


def _epoch_size(config: Config, survey: Survey, global_batch_size: int) -> int:
    """For a stream with no length, the whole run counts as one epoch."""
    if survey.sizes["train"] != ENDLESS:
        return survey.sizes["train"]
    duration, optimizer = config.training.duration, config.optimizer
    lengths = {"training.duration": duration, "optimizer.warmup": optimizer.warmup, "optimizer.decay": optimizer.decay}
    for key, length in lengths.items():
        if length is not None and length.unit == "epochs":
            message = f"{key}: the training stream has no __len__, so it has no epochs. Use steps or examples."
            raise InputError(message, key=key)
    units = Units(Batching(ENDLESS, global_batch_size), survey.tokens_per_example)
    return units.steps(duration, "training.duration") * global_batch_size


def _micro_batch_size(config: Config, batch_size: int, workers: int, earlier: Plan | None) -> int:
    if config.training.micro_batch_size != "auto":
        return config.training.micro_batch_size
    if earlier is not None and not idle_workers(batch_size, earlier.micro_batch_size, workers):
        return earlier.micro_batch_size
    return auto_micro_batch_size(batch_size, workers)


def _scaling_rule(config: Config, survey: Survey) -> ScalingRule | None:
    scale_lr = config.optimizer.scale_lr
    if scale_lr is None:
        return None
    if scale_lr.rule == "auto":
        return "linear" if survey.is_sgd else "sqrt"
    return scale_lr.rule


def _decay_steps(schedule: str, decay: Duration | None, units: Units, warmup_steps: int) -> int:
    after_warmup = max(units.total_steps - warmup_steps, 0)
    if schedule != "wsd":
        return 0 if schedule == "constant" else after_warmup
    wanted = units.steps(decay, "optimizer.decay") if decay else math.ceil(units.total_steps / _WSD_DECAY_SHARE)
    return min(wanted, after_warmup)


def _check_same_data(earlier: Plan, sizes: dict[str, int]) -> None:
    for split, size in (("train", earlier.train_examples), ("validation", earlier.validation_examples)):
        if sizes[split] != size:
            raise InputError(
                f"The {split} split had {size:,} examples when this run began and has {sizes[split]:,} now, "
                "so the run cannot go on exactly. Put the data back, or start afresh with --restart."
            )
