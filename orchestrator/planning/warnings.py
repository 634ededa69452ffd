"""What a plan warns of."""

from orchestrator.config.schema import Config
from orchestrator.data.streams import ENDLESS
from orchestrator.maths.batching import ceil_divide, idle_workers
from orchestrator.maths.scaling import LARGEST_TESTED_BATCH, LARGEST_TESTED_RATIO, is_beyond_evidence
from orchestrator.planning.resolving import tuned_batch_size
from orchestrator.planning.survey import Survey
from orchestrator.planning.timetable import Units
from orchestrator.store.records import Plan
from orchestrator.words import counted


def plan_warnings(config: Config, plan: Plan, survey: Survey, earlier: Plan | None) -> list[str]:
    training, optimizer, warnings = config.training, config.optimizer, []
    size, smallest = plan.full_batch_size, min(plan.full_batch_sizes)
    largest = max((stage.global_batch_size for stage in plan.stages if stage.steps), default=plan.global_batch_size)
    if largest > plan.train_examples:
        warnings.append(
            f"The global batch of {largest:,} is larger than the training set, so each step takes "
            f"its {counted(plan.train_examples, 'example')}."
        )
    if idle := idle_workers(smallest, plan.micro_batch_size, plan.workers):
        micro_batches = counted(ceil_divide(smallest, plan.micro_batch_size), "micro-batch")
        warnings.append(
            f"A step{' of the smallest stage' * bool(plan.stages)} has {micro_batches}, so {idle} of {plan.workers} "
            "workers stay idle. Use fewer workers, a smaller micro-batch or a larger global batch."
        )
    if earlier and earlier.micro_batch_size != plan.micro_batch_size:
        why = "keep all workers busy" if plan.workers > 1 else "give the noise scale two to compare"
        warnings.append(
            f"The micro-batch changes from {earlier.micro_batch_size:,} to {plan.micro_batch_size:,}, to {why}. "
            "Dropout masks and BatchNorm's statistics change with it."
        )
    tuned = tuned_batch_size(config, survey) if optimizer.scale_lr and plan.scaling_rule else size
    if plan.scaling_rule and (far := [one for one in plan.full_batch_sizes if is_beyond_evidence(one, tuned)]):
        warnings.append(
            f"Scaling the rate from a batch of {tuned:,} to {' and '.join(f'{one:,}' for one in far)} "
            f"is far beyond the evidence for the {plan.scaling_rule} rule, which ends near {LARGEST_TESTED_RATIO} "
            f"times the tuned batch, and near {LARGEST_TESTED_BATCH:,} examples. Tune the rate at this batch size."
        )
    if optimizer.decay:
        wanted = Units.of(plan).last_steps(optimizer.decay, "optimizer.decay")
        if wanted > plan.decay_steps:
            warnings.append(f"Only {plan.decay_steps:,} of the decay's {wanted:,} steps fit after the warm-up.")
    if survey.sizes["train"] == ENDLESS and plan.validation_examples and config.evaluation.every.unit == "epochs":
        warnings.append("The whole run is one epoch of the stream. To evaluate sooner, give evaluation.every in steps.")
    if plan.warmup_steps > plan.total_steps:
        warnings.append("The warm-up is longer than the run, so the rate never reaches its peak.")
    warnings += _unreached_stages(plan) + _unmeasured_noise(config, plan)
    return warnings + (_per_worker_warnings(config, plan) if training.per_worker_batch_size else [])


def _unreached_stages(plan: Plan) -> list[str]:
    warnings = []
    for number, (stage, stretch) in enumerate(zip(plan.stages, plan.batching.stretches, strict=False), 1):
        if stage.steps:
            continue
        if stretch.steps_before >= plan.total_steps:
            why = f"the run ends after {counted(plan.total_examples, 'example')}. End the stages before it sooner"
        else:
            why = "the last step of an earlier stage already passes its end. Give it a later until"
        warnings.append(f"Stage {number} of training.global_batch_size is never reached: {why}, or remove it.")
    return warnings


def _unmeasured_noise(config: Config, plan: Plan) -> list[str]:
    every, smallest = config.training.noise_scale, min(plan.full_batch_sizes)
    if every is None:
        return []
    if Units.of(plan).steps(every, "training.noise_scale") > plan.total_steps:
        return [f"training.noise_scale is never measured, as the run is shorter than {every}."]
    if smallest > plan.micro_batch_size:
        return []
    fix = f"Set training.micro_batch_size to {smallest // 2:,} or less" if smallest > 1 else "Use a larger global batch"
    return [
        f"training.noise_scale compares micro-batches, and a step of {counted(smallest, 'example')} has only one, so "
        f"it is not measured there. {fix}."
    ]


def _per_worker_warnings(config: Config, plan: Plan) -> list[str]:
    warnings = []
    if config.optimizer.scale_lr is None and plan.workers > 1:
        warnings.append(
            "The global batch grows with the workers but the rate does not. Add optimizer.scale_lr with the "
            "from_batch_size at which the rate was tuned."
        )
    durations = {
        "training.duration": config.training.duration,
        "optimizer.warmup": config.optimizer.warmup,
        "optimizer.decay": config.optimizer.decay,
        "evaluation.every": config.evaluation.every,
    }
    for key, duration in durations.items():
        if duration is not None and duration.unit == "steps" and duration.amount:
            examples = plan.batching.examples_after(int(duration.amount))
            warnings.append(
                f"{key} is in steps, whose size follows the workers: {duration} is {counted(examples, 'example')} "
                f'here. Write "{examples} examples" to keep it on any number of workers.'
            )
    return warnings
