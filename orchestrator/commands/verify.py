"""`verify`: a few steps on several worker counts, with evaluations and a resume, which should give the same weights."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from orchestrator.commands.diagnosis import likely_cause, returns_a_mean
from orchestrator.config.loading import replace_settings, source_folders
from orchestrator.config.schema import CONSTANT_SCHEDULE, Config
from orchestrator.engine.losses import MEAN_FOR_A_SUM
from orchestrator.engine.notices import SET_THE_MICRO_BATCH, micro_batch_causes, random_numbers
from orchestrator.engine.probe import probe_task
from orchestrator.errors import InputError, Interrupted, TrainingError
from orchestrator.events import Event, Started, Warned
from orchestrator.formatting import abbreviated_list, counted
from orchestrator.launch.job import Job
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.launch.sites import local_devices
from orchestrator.maths.batching import Batching, Stage, auto_micro_batch_size
from orchestrator.planning.devices import Devices
from orchestrator.planning.plan import resolve
from orchestrator.planning.preflight import check_can_compile
from orchestrator.planning.task_info import TaskInfo, inspect_task, load_new_task
from orchestrator.reporting.console import Console, suppress_stdout
from orchestrator.signals import StopSignals
from orchestrator.store.records import Metrics, Plan
from orchestrator.store.run_folder import RunFolder, read_metrics
from orchestrator.store.weights import read_weights
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.user_code import user_code_errors

# Adam turns the rounding in a gradient that should be 0 into a step of lr × rounding / eps.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "bfloat16": 1e-2, "float16": 1e-2}
_FIRST_LOSS_TOLERANCE = 1e-5
_METRIC_TOLERANCE = 1e-6
_SHOWN_DIGITS = 16
_MIN_EVALUATED = 64  # examples; otherwise as many as a step has


@dataclass(frozen=True)
class Verdict:
    passed: bool
    workers: list[int]
    steps: int
    largest_difference: float
    tolerance: float
    cause: str | None
    checksum: str | None = None
    """The reference run's checksum, for a reproducible config. If the check passed, every run has it."""


@dataclass(frozen=True)
class _Trained:
    parameters: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    checksum: str
    losses: list[float]
    metrics: Metrics
    warnings: list[str]


def verify(config: Config, workers: Sequence[int], steps: int, as_configured: bool, console: Console) -> Verdict:
    with RayProcess(is_private=True) as ray, tempfile.TemporaryDirectory(prefix="orchestrator-verify-") as scratch:
        short = _short_config(config, max(workers), steps, as_configured)
        devices = local_devices(short.resources, owns_process=True)
        check_can_compile(short, devices.kind)
        with suppress_stdout():
            info = inspect_task(load_new_task(short), short)
        info = replace(info, sizes=info.sizes | {"test": 0})
        short = _with_fixed_batches(short, info, config, max(workers))
        runs = _Runs(ray, short, info, devices, Path(scratch))
        console.log(_introduction(config, runs.plan, workers))

        ray.start_private(devices)
        try:
            checks = _Checks(runs, workers, console)
            own_sizes = _own_micro_batch_sizes(config, runs.plan, workers)
            cause = checks.other_workers() or checks.resume() or checks.micro_batches(own_sizes)
        except TrainingError as error:
            if (
                as_configured
                or config.training.reproducible
                or not any(word in str(error) for word in ("Double", "double", "float64"))
            ):
                raise
            raise TrainingError(f"{error}\nverify trains in float64. Give --as-configured to keep yours.") from None

    if not cause:
        with suppress_stdout(), user_code_errors("Examining the task"):
            cause = MEAN_FOR_A_SUM if returns_a_mean(short, runs.plan, info.data_state) else None
    for warning in runs.warnings:
        console.log(warning)
    found = f"the largest difference in a parameter is {checks.largest:.1e}, and {checks.tolerance:.0e} is allowed"
    if checks.checksum:
        found = "every run has the same checksum, losses and metrics" if checks.all_agree else "the runs differ"
    console.log(f"Failed: {found}.\nLikely cause: {cause}" if cause else f"Passed: {found}.")
    return Verdict(cause is None, list(workers), steps, checks.largest, checks.tolerance, cause, checks.checksum)


def _introduction(config: Config, plan: Plan, workers: Sequence[int]) -> str:
    sizes = _batch_sizes(plan)
    text = (
        f"Training {counted(plan.total_steps, 'step')} on each of {', '.join(map(str, workers))} workers, in "
        f"{plan.precision} on {'GPUs' if plan.gpus else 'CPUs'}, at the peak learning rate, with global batch "
        f"{' then '.join(f'{size:,}' for size in sizes)} and one micro-batch size, {plan.micro_batch_size:,}."
    )
    if plan.stages:
        text += "\nThe stages are shortened to share these steps."
    if config.training.per_worker_batch_size:
        text += "\nThe global batch is held fixed here. In real runs per_worker_batch_size makes it follow the workers."
    return text


def _own_micro_batch_sizes(config: Config, plan: Plan, workers: Sequence[int]) -> list[int]:
    """The other sizes that `auto` takes, on the fewest of these workers and on those of the config."""
    if not config.training.fits_micro_batch or config.training.per_worker_batch_size:
        return []
    counts = (min(workers), config.resources.max_workers or 1)
    sizes = {auto_micro_batch_size(min(plan.full_batch_sizes), count) for count in counts}
    return sorted(sizes - {plan.micro_batch_size})


class _Runs:
    """Trains the short config, each time in a folder of its own."""

    def __init__(self, ray: RayProcess, config: Config, info: TaskInfo, devices: Devices, scratch: Path) -> None:
        self._ray, self._devices, self._scratch = ray, devices, scratch
        self.config, self.info, self.plan = config, info, resolve(config, info, devices)
        self.evaluated = min(self.plan.validation_examples, max(self.plan.full_batch_size, _MIN_EVALUATED))
        """How many examples of the validation split are used."""
        self.warnings: list[str] = []
        self._count = 0

    def train(
        self, workers: int, evaluates_midway: bool = False, resumes: bool = False, micro_batch_size: int | None = None
    ) -> _Trained:
        steps, folder = self.plan.total_steps, RunFolder(str(self._scratch / str(self._count)))
        # A scheduler or a callback may go by the evaluations, so then every run has the same.
        evaluates_midway |= self.info.has_scheduler or self.info.has_callbacks
        size = "auto" if self.plan.micro_batch_tokens else micro_batch_size or self.plan.micro_batch_size
        changes = {
            "output": str(folder.path),
            "evaluation.every": f"{max(steps // 2, 1) if evaluates_midway else steps} steps",
            "training.micro_batch_size": size,
        }
        config, info = replace_settings(self.config, changes), self.info
        plan = replace(
            resolve(config, info, replace(self._devices, workers=workers)), validation_examples=self.evaluated
        )
        # Forks share one hash seed, so a task that depends on the order of a set shows against the reference.
        job = Job(config, plan, info.folders, info.data_state, Path.cwd(), may_fork=self._count > 0, is_sample=True)
        self._count += 1
        folder.path.mkdir()
        events: list[Event] = []
        for total_steps in [steps // 2] * resumes + [steps]:
            with StopSignals() as signals:
                result = self._ray.train(
                    replace(job, plan=replace(plan, total_steps=total_steps)), events.append, signals
                )
            if signals.received:
                raise Interrupted(signals.received)
            if result.status == "failed":
                raise TrainingError(f"Training failed: {result.reason}.")

        weights = read_weights(file := folder.model)
        parameters = {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}
        names = [name for event in events if isinstance(event, Started) for name in event.buffers]
        buffers = {name: parameters.pop(name) for name in names if name in parameters}
        warnings = list(dict.fromkeys(event.text for event in events if isinstance(event, Warned)))
        self.warnings += [warning for warning in warnings if warning not in self.warnings and not micro_batch_size]
        losses = [row["train_loss"] or 0.0 for row in read_metrics(folder.metrics) if "train_loss" in row]
        return _Trained(parameters, buffers, file.sha256(), losses, result.final or {}, warnings)


class _Checks:
    """Each check compares more runs with the reference, and returns the likely cause if one differs."""

    def __init__(self, runs: _Runs, workers: Sequence[int], console: Console) -> None:
        self._runs, self._workers, self._log = runs, workers, console.log
        is_exact = runs.config.training.reproducible
        self.largest, self.tolerance, self.all_agree = 0.0, 0.0 if is_exact else _TOLERANCES[runs.plan.precision], True
        try:
            self._reference = runs.train(workers[0])
        except (InputError, TrainingError):
            if runs.evaluated == runs.plan.validation_examples:
                raise
            runs.evaluated = runs.plan.validation_examples  # the task's metrics may need the whole split
            self._reference = runs.train(workers[0])
        self.checksum = self._reference.checksum if is_exact else None
        shown = f", checksum {self.checksum[:_SHOWN_DIGITS]}" if self.checksum else ""
        self._log(f"  {counted(workers[0], 'worker')}: the reference{shown}")

    def other_workers(self) -> str | None:
        runs, reference = self._runs, self._reference
        evaluating = (
            f", with evaluations of {counted(runs.evaluated, 'example')} between steps" if runs.evaluated else ""
        )
        for count in self._workers[1:]:
            trained = runs.train(count, evaluates_midway=True)
            is_same = self._is_same(counted(count, "worker") + evaluating, trained)
            # In 16 bits a fault can hide within the weights' tolerance, but not in the loss before any update.
            first, expected = trained.losses[0], reference.losses[0]
            if not math.isclose(first, expected, rel_tol=_FIRST_LOSS_TOLERANCE, abs_tol=1e-7):
                self._log(f"The first step's loss already differs: {expected:.6g}, {first:.6g}.")
            elif is_same:
                if cause := self._other_results(trained):
                    return cause
                continue
            elif runs.evaluated and self._agrees(runs.train(count)):
                return (
                    "evaluating changes what training does next, so loss() or metrics() changes the task or the "
                    "model where model.training is false."
                )
            with suppress_stdout(), user_code_errors("Examining the task"):
                return likely_cause(runs.config, runs.plan, runs.info.data_state)
        return None

    def resume(self) -> str | None:
        runs, count = self._runs, max(self._workers)
        if runs.plan.total_steps < 2:
            return None
        known = set(runs.warnings)
        trained = runs.train(count, resumes=True)
        if self._is_same(f"{counted(count, 'worker')}, resumed after step {runs.plan.total_steps // 2:,}", trained):
            return None
        lost = [warning.removeprefix("Warning: ") for warning in trained.warnings if warning not in known]
        runs.warnings = [warning for warning in runs.warnings if warning in known]
        return "a resume loses state. " + " ".join(
            lost or ["Keep what training changes in a buffer of the model, and not in a global or in the dataset."]
        )

    def micro_batches(self, sizes: list[int]) -> str | None:
        runs, count = self._runs, min(self._workers)
        for size in sizes:
            largest, trained = self.largest, runs.train(count, micro_batch_size=size)
            if self._is_same(f"{counted(count, 'worker')}, with the automatic micro-batch of {size:,}", trained):
                continue
            loaded = LoadedTask(runs.config, source_folders(runs.config), runs.info.data_state)
            behaviour = probe_task(loaded, runs.config, runs.plan, torch.device("cpu"))
            if (causes := micro_batch_causes(behaviour)) or not behaviour.random_parts:
                causes = ["the result depends on the micro-batch size, and auto follows the workers.", *causes]
                return " ".join([*causes, SET_THE_MICRO_BATCH])
            self.largest = largest
            self._log(f"That is expected. {random_numbers(behaviour)} {SET_THE_MICRO_BATCH}")
            break
        return None

    def _other_results(self, trained: _Trained) -> str | None:
        """Compare the buffers and metrics of a run whose parameters agree. Return the cause if a metric differs."""
        ours, theirs = self._reference.buffers, trained.buffers
        gaps = {name: _largest_difference({name: ours[name]}, {name: theirs[name]}) for name in ours.keys() & theirs}
        if buffers := sorted(name for name, gap in gaps.items() if gap > self.tolerance):
            self._log(
                f"The parameters agree, but the buffer {abbreviated_list(buffers)} does not, nor may the metrics."
            )
        elif self.checksum or self._runs.plan.precision == "float64":  # otherwise rounding may turn a prediction
            tolerance = 0 if self.checksum else _METRIC_TOLERANCE
            for name, value in self._reference.metrics.items():
                other = trained.metrics.get(name)
                if not math.isclose(value or 0, other or 0, rel_tol=tolerance, abs_tol=tolerance):
                    self.all_agree = False
                    return (
                        f"the weights agree, but {name} is {value} and then {other}. Have metrics() use only its "
                        "outputs, and draw from the global generators."
                    )
        return None

    def _is_same(self, run: str, trained: _Trained) -> bool:
        self.largest = max(self.largest, difference := self._difference(trained))
        shown = f"checksum {trained.checksum[:_SHOWN_DIGITS]}" if self.checksum else f"differs by {difference:.1e}"
        self._log(f"  {run}: {shown}")
        self.all_agree &= (agrees := self._agrees(trained))
        return agrees

    def _agrees(self, trained: _Trained) -> bool:
        if self.checksum:
            return trained.checksum == self.checksum and trained.losses == self._reference.losses
        return self._difference(trained) <= self.tolerance

    def _difference(self, trained: _Trained) -> float:
        return _largest_difference(self._reference.parameters, trained.parameters)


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
        # At the peak learning rate from the first step, since a warm-up would shrink a fault below the tolerance.
        "optimizer.warmup": None,
        **CONSTANT_SCHEDULE,
        "task.unfreeze": [{"after": f"{max(steps // 3, 1)} steps", "parts": one.parts} for one in config.task.unfreeze],
        "evaluation": config.evaluation.model_dump(include={"batch_size", "global_batch_size", "monitor", "mode"}),
        "evaluation.keep": "last",
        "checkpoints": {},
        "resources.workers": max_workers,
        "resources.address": None,
        "resources.max_failures": 0,
    }
    if not as_configured:
        precision = config.training.precision if config.training.reproducible else "float64"
        changes |= {"training.precision": precision, "training.compile": False, "resources.gpus": "none"}
    return replace_settings(config, changes)


def _with_fixed_batches(short: Config, info: TaskInfo, config: Config, max_workers: int) -> Config:
    """The short config, with batch sizes that are the same on every worker count."""
    own_workers = config.resources.max_workers or 1
    # A stage may end at a percentage of the real run's length, which the short run does not have.
    own = resolve(config if config.training.stages else short, info, Devices(own_workers, "cpu"))
    sizes = _batch_sizes(own)
    micro_size: int | str = "auto" if own.micro_batch_tokens else own.micro_batch_size
    if short.training.fits_micro_batch:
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
