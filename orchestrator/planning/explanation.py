"""A plan in words: the explanation that `plan` prints, the overview that `run` prints, and the warnings."""

from dataclasses import replace

from orchestrator.config.schema import DEFAULT_FACTOR, DEFAULT_PATIENCE, Config
from orchestrator.data.examples import ENDLESS
from orchestrator.data.sampler import fraction_saved
from orchestrator.formatting import counted, labelled, short_paths
from orchestrator.maths.batching import REPRODUCIBLE_WORKERS, accumulation_steps, ceil_divide, idle_workers
from orchestrator.maths.schedules import LARGEST_TESTED_BATCH, LARGEST_TESTED_RATIO, ONE_CYCLE_RISE, is_beyond_evidence
from orchestrator.planning.devices import Devices
from orchestrator.planning.plan import resolve, tuned_batch_size
from orchestrator.planning.schedule import Schedule, Units, milestones_of, unfreezing_steps
from orchestrator.planning.task_info import Shards, TaskInfo
from orchestrator.store.records import Plan


def explain_plan(config: Config, info: TaskInfo, devices: Devices, earlier: Plan | None) -> Plan:
    """Resolve the plan, and add its explanation and warnings."""
    plan = resolve(config, info, devices, earlier)
    other_workers = 8 if plan.workers < 8 else 2 * plan.workers
    other = resolve(config, info, Devices(other_workers, devices.kind), earlier)
    topics = {
        "Data": _data(config, plan, info),
        "Start": _start(config, plan),
        "Workers": [_workers(config, plan)],
        "Batch": _batch(config, plan, earlier),
        **_stages(plan),
        "Reproducible": _reproducible(config, plan),
        "Padding": _padding(config, plan, info),
        "Learning rate": _learning_rate(config, plan, info),
        "Warm-up": [_warmup(config, plan, info)],
        "Total": [_length(plan, plan.total_steps)],
        "Evaluation": _evaluation(config, plan),
        "Noise scale": _noise_scale(config, plan),
        f"On {other_workers} workers": _on_other_workers(config, plan, other),
    }
    warnings = [*devices.warnings, *info.warnings, *_warnings(config, plan, info, earlier)]
    return replace(plan, explanation=labelled(topics), warnings=warnings)


def overview(config: Config, plan: Plan, about_the_data: list[str]) -> list[str]:
    """The few lines with which a run starts."""
    sizes = {"training": plan.train_examples, "validation": plan.validation_examples, "test": plan.test_examples}
    examples = f"Examples: {', '.join(f'{size:,} {split}' for split, size in sizes.items() if size)}."
    epochs = counted(plan.total_examples / plan.batching.train_examples, "epoch")
    batches = " to ".join(f"{size:,}" for size in sorted({min(plan.full_batch_sizes), max(plan.full_batch_sizes)}))
    workers = counted(plan.workers, "GPU" if plan.device == "cuda" else "CPU worker")
    parts = [
        f"{'Up to ' if config.evaluation.early_stopping else ''}{counted(plan.total_steps, 'step')} ({epochs})",
        f"batch size {batches}",
        f"learning rate {plan.lr:.3g}",
        f"on {workers} ({', '.join(plan.gpus)})" if plan.gpus else f"on {workers}",
        *([f"in {plan.precision}"] if plan.precision != "float32" else []),
        *([f"with {plan.sharding} sharding"] if plan.sharding != "none" else []),
    ]
    topics = {"Data": [examples, *map(short_paths, about_the_data)], "Run": [f"{', '.join(parts)}."]}
    return labelled(topics, label_width=6)


def _data(config: Config, plan: Plan, info: TaskInfo) -> list[str]:
    sizes = {"training": plan.train_examples, "validation": plan.validation_examples, "test": plan.test_examples}
    sentences = [f"Examples: {', '.join(f'{size:,} {split}' for split, size in sizes.items() if size)}."]
    if sets := info.validation_sets:
        sentences.append(f"Validation sets: {', '.join(f'{name} ({size:,})' for name, size in sets.items())}.")
    if info.is_weighted:
        sentences.append("An epoch draws as many as there are by the task's weights, with replacement.")
    if info.shards:
        sentences += _shards(config, plan, info.shards)
    elif info.is_stream:
        sentences.append(
            "Training reads a stream in its own order. Every worker reads all of it, and a resume reads it again; "
            "orchestrator.ShardedStream divides the reading."
        )
    if info.sizes["train"] == ENDLESS:
        sentences.append("It has no length, so the whole run counts as one epoch.")
    return sentences + info.description


def _shards(config: Config, plan: Plan, shards: Shards) -> list[str]:
    order = "in a new order in each pass" if config.training.shuffle else "as they are listed"
    sentences = [
        f"Training reads a stream of {counted(shards.number, 'shard')}, {shards.lanes:,} at a time, {order}. "
        "Each is read by one worker, from its first example to its last."
    ]
    if shards.lanes < min(max(plan.workers, 2), shards.number):
        sentences.append("More lanes in ShardedStream would mix more shards in a batch, and read more at once.")
    if shards.are_counted:
        sentences.append("A new run first reads all of it to count an epoch, unless ShardedStream is given lengths.")
    return sentences


def _start(config: Config, plan: Plan) -> list[str]:
    sentences = [f"From the weights of {config.task.init_from}."] if config.task.init_from else []
    sentences += [f"Frozen: {', '.join(config.task.freeze)}."] if config.task.freeze else []
    for entry, step in zip(config.task.unfreeze, unfreezing_steps(config, plan), strict=True):
        sentences.append(f"Unfrozen after step {step:,}: {', '.join(entry.parts)}.")
    return sentences


def _workers(config: Config, plan: Plan) -> str:
    if plan.gpus:
        where = f"{'GPUs' if len(plan.gpus) > 1 else 'GPU'} {', '.join(plan.gpus)}"
    else:
        where = "GPUs" if plan.device == "cuda" else "CPUs"
    cluster = f" of the cluster at {config.resources.address}" if config.resources.address else ""
    return f"{plan.workers} on {where}{cluster}, in {plan.precision}."


def _batch(config: Config, plan: Plan, earlier: Plan | None) -> list[str]:
    if plan.stages:
        return [f"The global batch changes in {len(plan.stages)} stages. Every epoch still uses each example once."]
    sentences = [f"Global batch {_split(plan, plan.full_batch_size)}."]
    if plan.micro_batch_tokens:
        tokens = f"{plan.micro_batch_tokens:,} {'packed' if plan.packs else 'padded'} tokens"
        sentences.append(f"That is a typical step: a micro-batch has up to {tokens}.")
    if plan.joint_batch_size:
        sentences.append("The loss sees the whole global batch at once.")
    if plan.tokens_per_example:
        sentences.append(f"That is {counted(plan.full_batch_size * plan.tokens_per_example, 'token')}.")
    elif plan.mean_tokens:
        sentences.append(f"That is about {counted(round(plan.full_batch_size * plan.mean_tokens), 'token')}.")
    if size := config.training.per_worker_batch_size:
        when = "when the run first started" if earlier else "and is fixed once the run starts"
        sentences.append(f"It follows from per_worker_batch_size {size} {when}.")
    last = plan.train_examples % plan.global_batch_size
    short = f", the last with {counted(last, 'example')}" if last and plan.steps_per_epoch > 1 else ""
    short = f", and leaves out {counted(last, 'example')}" if plan.dropped_examples else short
    return [*sentences, f"An epoch is {counted(plan.steps_per_epoch, 'step')}{short}."]


def _split(plan: Plan, size: int) -> str:
    """How a step of `size` examples divides into workers and micro-batches, as an equation."""
    accumulation = accumulation_steps(size, plan.micro_batch_size, plan.workers)
    factors = f"{counted(plan.workers, 'worker')} × accumulation {accumulation} × micro-batch {plan.micro_batch_size:,}"
    if size == plan.workers * accumulation * plan.micro_batch_size:
        return f"{size:,} = {factors}"
    whole, rest = divmod(size, plan.micro_batch_size)
    groups = ((whole, plan.micro_batch_size), (1, rest))
    parts = [f"{counted(count, 'micro-batch')} of {each:,}" for count, each in groups if count and each]
    dealt = f"spread over {counted(plan.workers, 'worker')} with accumulation {accumulation}"
    return f"{size:,} = {' + '.join(parts)}, {dealt}"


def _stages(plan: Plan) -> dict[str, list[str]]:
    topics, done = {}, 0
    for number, stage in enumerate(plan.stages, 1):
        size, first, done = min(stage.global_batch_size, plan.train_examples), done + 1, done + stage.steps
        span = f"Steps {first:,} to {done:,}" if stage.steps > 1 else f"Step {done:,}"
        examples, tokens = plan.batching.examples_after(done), plan.tokens_per_example
        reach = counted(examples * tokens, "token") if tokens else counted(examples, "example")
        sentences = [
            f"{span}, up to {reach}, at peak learning rate {stage.lr:.4g}.",
            f"Global batch {_split(plan, size)}.",
        ]
        if tokens:
            sentences.append(f"That is {counted(size * tokens, 'token')}.")
        topics[f"Stage {number}"] = sentences if stage.steps else ["Never reached."]
    return topics


def _reproducible(config: Config, plan: Plan) -> list[str]:
    """What the setting gives, how many workers it can keep busy, and what it costs."""
    if not config.training.reproducible:
        return []
    size, where = plan.full_batch_size, " of the last stage" if plan.stages else ""
    count = ceil_divide(size, plan.micro_batch_size)
    sentences = [
        "The same bits on any number of workers, with the same torch and kind of device.",
        f"A step{where} has {counted(count, 'micro-batch')}, which can keep up to {counted(count, 'worker')} busy.",
    ]
    if config.training.micro_batch_size == "auto" and not plan.micro_batch_tokens and count > plan.workers:
        sentences.append(
            f"That size is chosen for {REPRODUCIBLE_WORKERS} workers. If you will use fewer, a larger "
            "training.micro_batch_size is faster."
        )
    costs = ["deterministic kernels, some of which are slower" if plan.device == "cuda" else "one thread a worker"]
    if plan.workers > 1 and plan.accumulation > 1:
        costs.append(f"{(plan.accumulation + 1) / 2:g} times the traffic, since every micro-batch's gradient is sent")
    return [*sentences, f"It costs {', and '.join(costs)}."]


def _padding(config: Config, plan: Plan, info: TaskInfo) -> list[str]:
    if plan.packs:
        return ["The examples of a micro-batch are packed, so there is no padding."]
    lengths = info.some_lengths
    saved = 0 if lengths is None else fraction_saved(lengths, plan.full_batch_size, plan.micro_batch_size)
    if saved < 0.05:
        return []
    if plan.groups_by_length:
        return [f"Examples of like length share a micro-batch, which saves about {saved:.0%} of the padded tokens."]
    why = "It is off since the model has dropout, whose masks it changes as another seed would."
    return [
        f"training.group_by_length: true would save about {saved:.0%} of the padded tokens, for the same loss.",
        *([why] if config.training.group_by_length == "auto" else []),
    ]


def _learning_rate(config: Config, plan: Plan, info: TaskInfo) -> list[str]:
    optimizer = config.optimizer
    if optimizer.scale_lr is None or plan.scaling_rule is None:
        why = f"{plan.lr:.4g}, as given: it depends on the global batch, not on the number of workers."
    else:
        root = "√" if plan.scaling_rule == "sqrt" else ""
        ratio = f"{root}({plan.full_batch_size:,} / {tuned_batch_size(config, info):,})"
        usual = f", the usual one for {optimizer.name}" if optimizer.scale_lr.rule == "auto" else ""
        why = f"{plan.lr:.4g} = {optimizer.lr:.4g} × {ratio}, by the {plan.scaling_rule} rule{usual}."
    if plan.decay_steps:
        shape = "cosine" if optimizer.schedule == "cosine" else "linear"
        final = next((one.lr for one in reversed(plan.stages) if one.steps), plan.lr) * optimizer.final_lr_ratio
        then = f"A {shape} decay takes it to {final:.4g} over the last {counted(plan.decay_steps, 'step')}."
    else:
        then = "The task's scheduler() changes it from there." if info.has_scheduler else _other_schedule(config, plan)
    own = ["The task's optimizer() is given this learning rate."] if info.has_own_optimizer else []
    return [why, *_lr_through_stages(config, plan), then, *own]


def _other_schedule(config: Config, plan: Plan) -> str:
    optimizer, lr = config.optimizer, Schedule(config, plan).lr
    multiplied = f"It is multiplied by {optimizer.factor or DEFAULT_FACTOR:g} after"
    if milestones := milestones_of(config, plan):
        return f"{multiplied} step {' and '.join(f'{step:,}' for step in milestones)}."
    if optimizer.schedule == "plateau":
        count = 1 + (DEFAULT_PATIENCE if optimizer.patience is None else optimizer.patience)
        return f"{multiplied} {counted(count, 'evaluation')} in a row that do not improve {config.evaluation.monitor}."
    if optimizer.schedule == "onecycle":
        first, last = (plan.lr * lr.factor(step) for step in (1, plan.total_steps))
        return f"One cycle takes it from {first:.4g} to that peak, and down to {last:.4g}."
    return "It does not decay."


def _warmup(config: Config, plan: Plan, info: TaskInfo) -> str:
    if plan.warmup_steps:
        return _length(plan, plan.warmup_steps)
    if config.optimizer.schedule == "onecycle":
        return f"The first {ONE_CYCLE_RISE:.0%} of the run."
    return "None, but for any in the task's scheduler()." if info.has_scheduler else "None."


def _lr_through_stages(config: Config, plan: Plan) -> list[str]:
    if not plan.stages:
        return []
    if plan.scaling_rule is None:
        sentences = ["All stages have this learning rate."]
    elif config.optimizer.scale_lr:
        sentences = ["That is for the last stage, and the others follow by the same rule."]
    else:
        sentences = [
            f"That is for the last stage, and the others follow by the {plan.scaling_rule} rule, the usual one for "
            f"{config.optimizer.name}. For one learning rate in all stages, set optimizer.scale_lr.rule to none."
        ]
    if plan.warmup_steps or plan.decay_steps:
        sentences.append("The schedule moves on with the examples, not the steps.")
    return sentences


def _length(plan: Plan, steps: int) -> str:
    examples = plan.batching.examples_after(steps)
    epochs = examples / plan.batching.train_examples
    amounts = [counted(steps, "step"), counted(examples, "example"), counted(epochs, "epoch")]
    if plan.tokens_per_example:
        amounts.append(counted(examples * plan.tokens_per_example, "token"))
    elif plan.mean_tokens:
        amounts.append(f"about {counted(round(examples * plan.mean_tokens), 'token')}")
    return " = ".join(amounts) + "."


def _evaluation(config: Config, plan: Plan) -> list[str]:
    evaluation, stopping = config.evaluation, config.evaluation.early_stopping
    if plan.validation_examples:
        best = "highest" if evaluation.maximises else "lowest"
        kept = "the last model" if evaluation.keep == "last" else f"the model with the {best} {evaluation.monitor}"
        sentences = [f"Every {evaluation.every:,}; {kept} is kept."]
        sentences += [f"The set {name} is evaluated every {every:,}." for name, every in evaluation.intervals.items()]
        if plan.joint_batch_size:
            sentences.append(f"The loss takes {counted(plan.joint_batch_size, 'example')} at once.")
    else:
        sentences = ["None, as there is no validation data; the last model is kept."]
    if stopping and stopping.patience:
        margin = f" by more than {stopping.min_delta:g}" if stopping.min_delta else ""
        sentences.append(f"Stops after {counted(stopping.patience, 'evaluation')} in a row without improving{margin}.")
    if stopping and stopping.target is not None:
        sentences.append(f"Stops on reaching {stopping.target:g}.")
    if stopping and stopping.time_limit:
        sentences.append(f"Stops after {stopping.time_limit} of training.")
    return sentences


def _noise_scale(config: Config, plan: Plan) -> list[str]:
    training = config.training
    if training.noise_scale is None:
        return []
    sentences = [f"Measured every {training.noise_scale}, as a hint at the largest global batch worth using."]
    if training.fits_micro_batch and plan.workers == 1:
        sentences.append("It compares micro-batches, so the automatic size splits each step even on one worker.")
    return sentences


def _on_other_workers(config: Config, plan: Plan, other: Plan) -> list[str]:
    if other.global_batch_size != plan.global_batch_size:
        return [
            f"A new run would have global batch {other.global_batch_size:,}, learning rate {other.lr:.4g}, "
            f"{counted(other.warmup_steps, 'step')} of warm-up and {other.total_steps:,} in all, so its result would "
            "differ. Set training.global_batch_size for the same result on any number of workers."
        ]
    smallest, where = min(plan.full_batch_sizes), " in the smallest stage" if plan.stages else ""
    sentences = [
        f"The same steps, learning rate and warm-up. Only the split changes, to {_split(other, smallest)}{where}."
    ]
    if idle := idle_workers(smallest, other.micro_batch_size, other.workers):
        sentences.append(f"{idle} of them would be idle.")
    if config.training.reproducible:
        return [*sentences, "The weights are the same to the last bit."]
    return [*sentences, "The weights are the same up to rounding, unless the run says otherwise as it starts."]


def _warnings(config: Config, plan: Plan, info: TaskInfo, earlier: Plan | None) -> list[str]:
    training, optimizer, warnings = config.training, config.optimizer, []
    if plan.workers > 1 or earlier:
        warnings += info.state_warnings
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
            f"A step{' of the smallest stage' if plan.stages else ''} has {micro_batches}, so {idle} of {plan.workers} "
            "workers stay idle. Use fewer workers, a smaller micro-batch or a larger global batch."
        )
    if earlier and earlier.micro_batch_size != plan.micro_batch_size:
        why = "keep all workers busy" if plan.workers > 1 else "give the noise scale two to compare"
        warnings.append(
            f"The micro-batch changes from {earlier.micro_batch_size:,} to {plan.micro_batch_size:,}, to {why}."
        )
    tuned = tuned_batch_size(config, info) if optimizer.scale_lr and plan.scaling_rule else size
    if plan.scaling_rule and (far := [one for one in plan.full_batch_sizes if is_beyond_evidence(one, tuned)]):
        warnings.append(
            f"Scaling the learning rate from a batch of {tuned:,} to {' and '.join(f'{one:,}' for one in far)} "
            f"is far beyond the evidence for the {plan.scaling_rule} rule, which ends near {LARGEST_TESTED_RATIO} "
            f"times the tuned batch, and near {LARGEST_TESTED_BATCH:,} examples. Tune it at this batch size."
        )
    if optimizer.decay:
        wanted = Units.of(plan).last_steps(optimizer.decay, "optimizer.decay")
        if wanted > plan.decay_steps:
            warnings.append(f"Only {plan.decay_steps:,} of the decay's {wanted:,} steps fit after the warm-up.")
    if info.sizes["train"] == ENDLESS and plan.validation_examples and config.evaluation.every.unit == "epochs":
        warnings.append("The whole run is one epoch of the stream. To evaluate sooner, give evaluation.every in steps.")
    if plan.micro_batch_tokens and info.longest > plan.micro_batch_tokens:
        warnings.append(
            f"The longest example has {info.longest:,} tokens, more than training.micro_batch_tokens. Each such "
            "example is a micro-batch by itself."
        )
    timed = {"optimizer.milestones": milestones_of(config, plan), "task.unfreeze": unfreezing_steps(config, plan)}
    for key, steps in timed.items():
        if (step := max(steps, default=0)) >= plan.total_steps:
            warnings.append(f"{key} has no effect after step {step:,}, since the run ends at {plan.total_steps:,}.")
    if plan.warmup_steps > plan.total_steps:
        warnings.append("The warm-up is longer than the run, so the learning rate never reaches its peak.")
    warnings += _unreached_stages(plan) + _unmeasured_noise(config, plan)
    return warnings + (_per_worker_warnings(config, plan) if training.per_worker_batch_size else [])


def _unreached_stages(plan: Plan) -> list[str]:
    warnings = []
    for number, (stage, span) in enumerate(zip(plan.stages, plan.batching.spans, strict=False), 1):
        if stage.steps:
            continue
        if span.steps_before >= plan.total_steps:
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
            "The global batch grows with the workers but the learning rate does not. Add optimizer.scale_lr with the "
            "from_batch_size at which it was tuned."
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
