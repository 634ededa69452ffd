"""`verify`: a few steps on several worker counts, to check that they give the same weights, or to say why not."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.compat import tensors_in
from orchestrator.config.loading import replace_settings, source_folders
from orchestrator.config.schema import Config
from orchestrator.data.sampler import make_sampler
from orchestrator.data.seeding import seed_from
from orchestrator.engine.losses import MEAN_FOR_A_SUM, loss_terms
from orchestrator.engine.precision import Precision
from orchestrator.errors import InputError, Interrupted, TrainingError
from orchestrator.events import Event, Started
from orchestrator.formatting import counted
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.maths.batching import Batching, Stage, auto_micro_batch_size
from orchestrator.planning.devices import Devices, check_memory, choose_local
from orchestrator.planning.plan import resolve
from orchestrator.planning.task_info import TaskInfo, inspect_task, load_new_task
from orchestrator.reporting.console import Console, suppress_stdout
from orchestrator.signals import StopSignals
from orchestrator.store.checkpoints import read_weights
from orchestrator.store.records import Plan
from orchestrator.store.run_folder import RunFolder, read_metrics
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.user_code import user_code_errors

# Adam turns the rounding in a gradient that should be 0 into a step of lr × rounding / eps.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "bfloat16": 1e-2, "float16": 1e-2}
_FIRST_LOSS_TOLERANCE = 1e-5
_UNSEEDED = (
    "an unseeded source, such as numpy.random.default_rng(), random.Random(), os.urandom or the clock. Draw from "
    "torch's, NumPy's or Python's global generator, which are seeded for you"
)


@dataclass(frozen=True)
class Verdict:
    passed: bool
    workers: list[int]
    steps: int
    largest_difference: float
    tolerance: float
    cause: str | None


@dataclass(frozen=True)
class _TrainedModel:
    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    first_loss: float


def verify(config: Config, workers: Sequence[int], steps: int, as_configured: bool, console: Console) -> Verdict:
    with RayProcess(is_private=True) as ray, tempfile.TemporaryDirectory(prefix="orchestrator-verify-") as scratch:
        short = _short_config(config, max(workers), steps, as_configured)
        devices = choose_local(short.resources, torch.backends.cuda.is_built())
        check_memory(devices)
        with suppress_stdout():
            info = inspect_task(load_new_task(short), short)
        info = replace(info, sizes=info.sizes | {"validation": 0, "test": 0})
        short = _with_fixed_batches(short, info, config, max(workers))
        plan = resolve(short, info, devices)
        console.log(_introduction(config, plan, workers))

        ray.start_private(devices)
        trained, largest = [], 0.0
        for number, count in enumerate(workers):
            job_config = replace_settings(short, {"output": str(Path(scratch, str(number)))})
            job_plan = resolve(job_config, info, replace(devices, workers=count))
            # Forks share one hash seed, so a task that depends on the order of a set shows against the reference.
            job = Job(job_config, job_plan, info.folders, info.data_state, Path.cwd(), may_fork=number > 0)
            trained.append(_train(ray, job))
            difference = _largest_difference(trained[0].parameters, trained[-1].parameters)
            largest = max(largest, difference)
            outcome = f"differs by {difference:.1e}" if number else "the reference"
            console.log(f"  {counted(count, 'worker')}: {outcome}")

    tolerance = _TOLERANCES[plan.precision]
    if any(_largest_difference(trained[0].buffers, other.buffers) > tolerance for other in trained):
        console.log(
            "The model's buffers differ and were not compared. BatchNorm's running statistics, and so its "
            "validation figures, depend on which worker saw what."
        )
    cause, is_same = None, largest <= tolerance
    # In 16 bits a fault can hide within the weights' tolerance, but not in the loss before any update.
    losses = [one.first_loss for one in trained]
    if not all(math.isclose(loss, losses[0], rel_tol=_FIRST_LOSS_TOLERANCE, abs_tol=1e-7) for loss in losses):
        console.log(f"The first step's loss already differs: {', '.join(f'{loss:.6g}' for loss in losses)}.")
        is_same = False
    with suppress_stdout(), user_code_errors("Examining the task"):
        if not is_same:
            cause = likely_cause(short, plan, info.data_state)
        elif returns_a_mean(replace_settings(short, {"training.precision": "float64"}), info.data_state):
            cause = MEAN_FOR_A_SUM
    console.log(
        f"{'Failed' if cause else 'Passed'}: the largest difference in a parameter is {largest:.1e}, and "
        f"{tolerance:.0e} is allowed." + (f"\nLikely cause: {cause}" if cause else "")
    )
    return Verdict(cause is None, list(workers), steps, largest, tolerance, cause)


def _introduction(config: Config, plan: Plan, workers: Sequence[int]) -> str:
    sizes = _batch_sizes(plan)
    text = (
        f"Training {counted(plan.total_steps, 'step')} on each of {', '.join(map(str, workers))} workers, in "
        f"{plan.precision} on {'GPUs' if plan.gpus else 'CPUs'}, at the peak rate, with global batch "
        f"{' then '.join(f'{size:,}' for size in sizes)} and one micro-batch size, {plan.micro_batch_size:,}."
    )
    if plan.stages:
        text += "\nThe stages are shortened to share these steps."
    if config.training.micro_batch_size == "auto":
        text += "\nWith dropout or BatchNorm, real runs agree only if you set training.micro_batch_size too."
    if config.training.per_worker_batch_size:
        text += "\nThe global batch is held fixed here. In real runs per_worker_batch_size makes it follow the workers."
    return text


def _train(ray: RayProcess, job: Job) -> _TrainedModel:
    folder = RunFolder(job.config.output)
    folder.path.mkdir()
    buffer_names: list[str] = []

    def note_buffers(event: Event) -> None:
        if isinstance(event, Started):
            buffer_names.extend(event.buffers)

    with StopSignals() as signals:
        result = ray.train(job, note_buffers, signals)
    if signals.received:
        raise Interrupted(signals.received)
    if result.status == "failed":
        raise TrainingError(f"Training failed: {result.reason}.")
    parameters = read_weights(folder.model)
    buffers = {name: parameters.pop(name) for name in buffer_names if name in parameters}
    return _TrainedModel(parameters, buffers, read_metrics(folder.metrics)[0]["train_loss"] or 0.0)


def _largest_difference(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> float:
    if first.keys() != second.keys() or any(first[name].shape != second[name].shape for name in first):
        return math.inf
    gaps = [(first[name] * 1.0 - second[name] * 1.0)[first[name] != second[name]].abs() for name in first]
    return max((gap.nan_to_num(math.inf).max().item() for gap in gaps if gap.numel()), default=0.0)


def _short_config(config: Config, max_workers: int, steps: int, as_configured: bool) -> Config:
    if config.optimizer.lr == 0:
        raise InputError("optimizer.lr is 0, so no weight would move and nothing would be checked.", key="optimizer.lr")
    changes: dict[str, object] = {
        "training.duration": f"{steps} steps",
        "training.log_every": "1 step",
        "training.noise_scale": None,
        # At the peak rate from the first step, since a warm-up would shrink a fault below the tolerance.
        "optimizer.warmup": None,
        "optimizer.decay": None,
        "optimizer.schedule": "constant",
        "evaluation": {},
        "checkpoints": {},
        "resources.workers": max_workers,
        "resources.address": None,
        "resources.max_failures": 0,
    }
    if not as_configured:
        changes |= {"training.precision": "float64", "training.compile": False, "resources.gpus": "none"}
    return replace_settings(config, changes)


def _with_fixed_batches(short: Config, info: TaskInfo, config: Config, max_workers: int) -> Config:
    """The short config, with batch sizes that are the same on every worker count."""
    own_workers = config.resources.max_workers or 1
    # A stage may end at a percentage of the real run's length, which the short run does not have.
    own = resolve(config if config.training.stages else short, info, Devices(own_workers, "cpu"))
    sizes = _batch_sizes(own)
    micro_size = short.training.micro_batch_size
    if micro_size == "auto":
        micro_size = auto_micro_batch_size(min(*sizes, info.sizes["train"]), max_workers)
    stages = _squeezed_stages(sizes, int(short.training.duration.amount), info.sizes["train"])
    batches = {"global_batch_size": stages, "per_worker_batch_size": None, "micro_batch_size": micro_size}
    return replace_settings(short, {f"training.{name}": value for name, value in batches.items()})


def _batch_sizes(plan: Plan) -> list[int]:
    """The global batch sizes of the stages that are reached."""
    return [stage.global_batch_size for stage in plan.stages if stage.steps] or [plan.global_batch_size]


def _squeezed_stages(sizes: list[int], steps: int, train_examples: int) -> list[dict[str, object]]:
    """Stages of these sizes that share the steps between them, so that the short run crosses their boundaries."""
    ramp: list[Stage] = []
    for number, size in enumerate(sizes[:-1], 1):
        last_step = max(number * steps // len(sizes), number)
        ramp.append(Stage(size, Batching(train_examples, size, tuple(ramp)).examples_after(last_step)))
    return [*({"size": stage.size, "until": f"{stage.until} examples"} for stage in ramp), {"size": sizes[-1]}]


def likely_cause(config: Config, plan: Plan, data_state: dict[str, Any] | None) -> str:
    """Why the result depends on the worker count, found by doing each thing twice."""
    first, second = _Replay(config, plan, data_state), _Replay(config, plan, data_state)
    if not _same(first.weights, second.weights):
        return f"model() gives other initial weights each time, so it draws from {_UNSEEDED}."
    if not _same(first.batches[0], second.batches[0]):
        return f"dataset() or collate() gives other examples each time, so it draws from {_UNSEEDED}."
    if not _same(first.losses[0], second.losses[0]):
        return f"the loss of one batch differs each time, so loss() or the model draws from {_UNSEEDED}."
    if not _same(*first.batches):
        return (
            "an example changes with what was fetched before it, so the dataset keeps state, such as a random "
            "generator of its own. Draw from the global generators, which are seeded for each example."
        )
    if not _same(*first.losses):
        return (
            "the loss of one batch changes with the batches before it, so the task or model keeps state between "
            "micro-batches: a random generator of its own, a counter, or a buffer that the loss reads."
        )
    return (
        "the task repeats itself within one process, so look for what differs between processes: code that reads "
        "the rank or world size, or an order that comes from hash(), a set of strings or a directory listing."
    )


def returns_a_mean(config: Config, data_state: dict[str, Any] | None) -> bool:
    """Whether the loss is a mean, which equal micro-batches would hide. A sum doubles with each example twice."""
    loaded = LoadedTask(config, source_folders(config), data_state)
    examples, model = loaded.examples("train"), loaded.model().eval()
    assert examples is not None
    precision, indices = Precision(config.training.precision, torch.device("cpu")), np.arange(min(len(examples), 2))
    with torch.no_grad():
        once, twice = (
            loss_terms(loaded.task, model, precision.place(examples.batch(np.tile(indices, times), epoch=0)))
            for times in (1, 2)
        )
    return any(term.total != 0 and math.isclose(term.total, twice[name].total) for name, term in once.items())


class _Replay:
    """Imports the task afresh, and takes the first micro-batch and its loss twice under one seed."""

    def __init__(self, config: Config, plan: Plan, data_state: dict[str, Any] | None) -> None:
        loaded, training = LoadedTask(config, source_folders(config), data_state), config.training
        examples, model = loaded.examples("train"), loaded.model().train()
        assert examples is not None
        precision = Precision(training.precision, torch.device("cpu"))
        size = min(plan.micro_batch_size, len(examples))
        indices = make_sampler(len(examples), training.seed, training.shuffle).indices(0, 0, size)
        self.weights = [parameter.detach() for parameter in model.parameters()]
        self.batches = [examples.batch(indices, epoch=0) for _ in range(2)]
        self.losses = []
        for _ in range(2):
            batch = precision.place(examples.batch(indices, epoch=0))
            seed_from(training.seed, "probe")
            self.losses.append([term.total.detach() for term in loss_terms(loaded.task, model, batch).values()])


def _same(first: Any, second: Any) -> bool:
    ours, theirs = (tensors_in(tree) for tree in (first, second))
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(ours, theirs, strict=True)
    )
