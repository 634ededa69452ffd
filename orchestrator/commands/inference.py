"""Using a trained model from its run's folder: `load_model`, `evaluate`, `predict` and `generate`."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from glob import glob
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from orchestrator.config.differences import original_path
from orchestrator.config.loading import (
    DATA_PATH_KEYS,
    Overrides,
    flatten,
    load_config,
    parse_overrides,
    replace_settings,
    source_folders,
)
from orchestrator.config.relocation import is_present
from orchestrator.config.resources import ResourcesConfig
from orchestrator.config.schema import Config
from orchestrator.config.sources import map_locations
from orchestrator.data.examples import GIVEN, Examples, NamedExamples
from orchestrator.data.loader import BatchLoader
from orchestrator.data.progress import Progress, log
from orchestrator.data.seeding import preserve_rng_state, seed_from, seed_generators
from orchestrator.data.splits import locations_of
from orchestrator.engine.distributed import World
from orchestrator.engine.evaluation import Evaluator
from orchestrator.engine.micro_batches import loader_for
from orchestrator.engine.precision import Precision
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.launch.in_process import torch_device, world_of_one
from orchestrator.launch.sites import local_devices
from orchestrator.launch.stalls import current_monitor
from orchestrator.maths.batching import ceil_divide
from orchestrator.planning.devices import Devices, choose_local
from orchestrator.planning.schedule import context_at
from orchestrator.reporting.console import Console
from orchestrator.reporting.reporter import describe_metrics
from orchestrator.run_context import Context, Scope
from orchestrator.storage.paths import StoragePath
from orchestrator.store.checkpoints import MANIFEST, Checkpoint, newest_first, open_checkpoint, step_of
from orchestrator.store.predictions import check_destination, write_rows
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.weights import load_weights, open_weights
from orchestrator.task import defines
from orchestrator.tasks.builtin import BuiltInTask, Sampling
from orchestrator.tasks.loading import SPLITS, LoadedTask
from orchestrator.tasks.user_code import unpack_code, user_code_errors

_ROWS_AT_ONCE = 8192
_OVERRIDABLE = (
    *(f"data.{name}" for name in ("encoding", "delimiter", "decimal", "header_line", "missing", "cache")),
    *(f"data.{name}" for name in ("columns", "sheet", "unlabelled")),
    "task.options.max_new_tokens",
    "evaluation.batch_size",
    "training.precision",
    "training.loader_processes",
    "resources.gpus",
)


@dataclass(frozen=True)
class SavedRun:
    """A run's task and trained model, loaded from its folder alone."""

    config: Config
    loaded: LoadedTask
    model: torch.nn.Module
    batch_size: int
    devices: Devices
    joint_batch_size: int | None
    context: Context
    """The context of the step that the model is from."""

    @contextmanager
    def on_device(self, doing: str) -> Iterator[tuple[World, Precision]]:
        """The context in which to use the model, on the device that it was opened for."""
        world = world_of_one(self.devices)
        with user_code_errors(doing), torch.no_grad(), Scope(self.context):
            yield world, Precision.of(self.config.training, world.device)


def load_model(path: str | os.PathLike[str]) -> torch.nn.Module:
    with preserve_rng_state():
        return open_run(path).model


def open_run(
    run: str | os.PathLike[str], overrides: Overrides = (), for_a_device: bool = False, step: int | None = None
) -> SavedRun:
    """Load a run's task and its model, or its checkpoint at `step`.

    `for_a_device` puts the model on the first GPU that may be used, if there is one.
    The others are hidden from this process before the task is imported, as that may start CUDA.
    """
    path = StoragePath.from_user(run, "RUN").absolute()
    folder = RunFolder(path.parent if path == RunFolder(path.parent).model else path)
    if not folder.is_run:
        raise InputError(f"{path} is not a run's folder: it has no plan.json.")
    if not folder.model.exists():
        raise InputError(f"{path} has no model yet: the run has not reached an evaluation or a checkpoint.")
    plan = folder.read_plan()  # refuses a newer format by name
    config, checkpoint = _local_config(folder, overrides), _checkpoint_at(folder, step)
    devices = local_devices(_on_one_worker(config), owns_process=True) if for_a_device else Devices(1, "cpu")
    # The originals are used while they equal the run's copy, as files that they read may lie beside them.
    originals = [] if folder.changed_code(config) else source_folders(config)
    copy = folder.code.local or unpack_code(folder.read_code())
    try:
        loaded = LoadedTask(config, [*originals, copy], folder.read_data_state())
        with Scope(context_at(0, config, plan)):
            model = _build_model(loaded)
    except InputError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise InputError(f"{error}. A run keeps only Python files; copy that one there.") from None
    if for_a_device:
        with user_code_errors("Moving the model to its device"):
            model.to(torch_device(devices))  # first, so that its extra state is loaded there too
            loaded.move_companions(torch_device(devices))
    if checkpoint:
        checkpoint.load_weights(model)
    now = context_at(
        checkpoint.state.step if checkpoint else load_weights(model, folder.model) or plan.total_steps, config, plan
    )
    size = plan.evaluation_batch_size if config.evaluation.batch_size == "auto" else config.evaluation.batch_size
    return SavedRun(config, loaded, model.eval(), size, devices, plan.joint_batch_size, now)


def _checkpoint_at(folder: RunFolder, step: int | None) -> Checkpoint | None:
    """The checkpoint of this step, or None if the run's own model is the one to use."""
    if step is None or step == (kept := open_weights(folder.model).step):
        return None
    whole = {step_of(path): path for path in reversed(newest_first(folder)) if (path / MANIFEST).is_file()}
    if step not in whole:
        raise InputError(
            f"--step: {folder.path} has the weights of step {', '.join(map(str, sorted({*whole, kept})))}, and not of "
            f"{step}. checkpoints.every and checkpoints.keep say which a run keeps."
        )
    return open_checkpoint(whole[step])


def _local_config(folder: RunFolder, overrides: Overrides) -> Config:
    """The run's config, less its ties to the machine and the place where it trained."""
    for key in parse_overrides(overrides):
        if key not in _OVERRIDABLE:
            raise InputError(f"{key} cannot be changed here. These can: {', '.join(_OVERRIDABLE)}.")
    config = folder.read_config(log=log)
    stored = flatten(config.model_dump())
    changes: dict[str, object] = {"resources.address": None}
    try:
        choose_local(_on_one_worker(config), torch.backends.cuda.is_built())
    except InputError:
        changes["resources.gpus"] = "auto"
    for key in (*DATA_PATH_KEYS, "task.name", "task.import_from"):
        changes[key] = map_locations(stored[key], _here)
    config = replace_settings(config, changes)
    return load_config(config.model_dump(), overrides)[0] if overrides else config


def _here(path: str) -> str:
    """The original of a job's copy, if only that is on this machine."""
    is_gone = path.startswith("/") and not is_present(path)
    return original if is_gone and is_present(original := original_path(path)) else path


def _on_one_worker(config: Config) -> ResourcesConfig:
    gpus = config.resources.gpus
    return config.resources.model_copy(update={"workers": 1, "gpus": gpus[:1] if isinstance(gpus, list) else gpus})


def _build_model(task: LoadedTask) -> torch.nn.Module:
    with user_code_errors("Building the run's model"):
        try:
            return task.model(blank=True)
        except (AttributeError, TypeError):  # it may need a size that dataset() sets, which training calls first
            task.examples("train")
            return task.model(blank=True)


def evaluate(run: SavedRun, location: str | None, split: str | None, console: Console) -> dict[str, float]:
    """The model's metrics, on the data at `location` or else on one of the run's own splits."""
    task, training = run.loaded.task, run.config.training
    with run.on_device("Evaluating") as (world, precision):
        name, examples = (location, run.loaded.examples_at(location)) if location else _own_split(run, split)
        if not examples:
            raise InputError(f"{name} has no examples.")
        loader = loader_for(task, training, world)
        evaluator = Evaluator(task, run.model, run.batch_size, training.seed, precision, loader, world)
        costly_sets = tuple(run.config.evaluation.intervals)
        metrics = replace(evaluator, joint_batch_size=run.joint_batch_size, costly_sets=costly_sets).evaluate(examples)
    console.log(f"On {name}, {counted(len(examples), 'example')}: {describe_metrics(metrics)}")
    return {"examples": len(examples)} | metrics


def _own_split(run: SavedRun, split: str | None) -> tuple[str, Examples]:
    wanted = [split] if split else ["validation", "test"]
    for name in wanted:
        try:
            examples = run.loaded.examples(name)
        except InputError as error:
            raise InputError(f"{error}\nThat is the run's own data. To evaluate on other data, give --data.") from None
        if examples and examples.is_endless:
            raise InputError(f"The {name} split is a stream with no end. Choose another, or give --data.")
        if examples:
            return f"the {name} split", examples
    raise InputError(f"This run has no {' or '.join(wanted)} data. Give --data PATH, or another --split.")


def predict(run: SavedRun, location: str, out: Path, console: Console) -> None:
    """Write a row of results for each row of input, in order, with only a part of them in memory."""
    check_destination(out)
    if any(_is_among(out, place) for place in (location, *locations_of(run.config.data).values())):
        raise InputError(f"--out: {out} is the data itself, or a part of it. Choose another file.")
    with run.on_device("Predicting") as (world, precision):
        loader = loader_for(run.loaded.task, run.config.training, world)
        rows, notes = write_rows(out, _tables(run, location, loader, precision))
    console.log("\n".join([*notes, f"Wrote {counted(rows, 'prediction')} to {out}"]))


def _is_among(file: Path, location: str) -> bool:
    places = [Path(place).resolve() for place in (location, *glob(location, recursive=True))]  # noqa: PTH207
    return file.resolve() in places or (file.exists() and any(map(file.resolve().is_relative_to, places)))


def _tables(run: SavedRun, location: str, loader: BatchLoader, precision: Precision) -> Iterator[pa.Table]:
    progress = Progress("Predicting", "rows")
    for examples, rows in _inputs(run, location):
        batches, start = _predictions(run, examples, loader, precision), 0
        while tables := list(islice(batches, ceil_divide(_ROWS_AT_ONCE, run.batch_size))):
            predicted = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
            yield predicted if rows is None else _side_by_side(rows.slice(start, len(predicted)), predicted)
            start += len(predicted)
            progress.advance(len(predicted))


def _inputs(run: SavedRun, location: str) -> Iterator[tuple[Examples, pa.Table | None]]:
    task = run.loaded.task
    if isinstance(task, BuiltInTask):
        for inputs in task.inputs_at(location):
            yield Examples(task, inputs.dataset, GIVEN, run.config.training.seed), inputs.rows
        return
    if not defines(task, "predict"):
        raise InputError(f"{type(task).__name__} has no predict(model, batch) to say what is written. Add one.")
    is_split = location in SPLITS and not (defines(task, "dataset_at") and Path(location).exists())
    examples = run.loaded.examples(location) if is_split else run.loaded.examples_at(location)
    if examples and examples.is_endless:
        raise InputError(f"The {location} split is a stream with no end. Choose another.")
    if isinstance(examples, NamedExamples):
        for name, one in examples.sets.items():
            yield one, pa.table({"dataset": pa.repeat(name, len(one))})
    elif examples:
        yield examples, None


def _predictions(run: SavedRun, examples: Examples, loader: BatchLoader, precision: Precision) -> Iterator[pa.Table]:
    task, starts = run.loaded.task, range(0, len(examples), run.batch_size)
    requests = ((np.arange(start, min(start + run.batch_size, len(examples))), 0) for start in starts)
    heartbeat = current_monitor().heartbeat
    for start, batch in zip(starts, loader.batches(examples, requests), strict=True):
        heartbeat.beat()
        seed_from(run.config.training.seed, "prediction", start, device=precision.device)
        with precision.autocast(), Scope(examples.context()):
            returned = task.predict(run.model, precision.place(batch))
        named = returned if isinstance(returned, Mapping) else {"prediction": returned}
        columns = {name: _column(rows) for name, rows in named.items()}
        size = min(run.batch_size, len(examples) - start)
        for name, column in columns.items():
            if len(column) != size:
                raise InputError(
                    f"{type(task).__name__}.predict gave {counted(len(column), 'row')} of {name!r} for a batch of "
                    f"{size:,}. Give one for each example; a list may hold tensors of any size."
                )
        yield pa.table(columns)


def _column(rows: Any) -> pa.Array:
    if torch.is_tensor(rows):
        rows = torch.atleast_1d(rows.detach().cpu())
        rows = (rows.float() if rows.dtype in (torch.bfloat16, torch.float16) else rows).numpy()
    if isinstance(rows, np.ndarray):
        return pa.array(rows.reshape(-1) if rows.size == len(rows) else rows.tolist())
    return rows if isinstance(rows, pa.Array) else pa.array([r.tolist() if hasattr(r, "tolist") else r for r in rows])


def _side_by_side(rows: pa.Table, predicted: pa.Table) -> pa.Table:
    names, taken = rows.column_names, set(predicted.column_names)
    for place, name in enumerate(names):
        while names[place] in taken or (names[place] != name and names[place] in rows.column_names):
            names[place] = f"input_{names[place]}"
    return pa.table([*rows.columns, *predicted.columns], [*names, *predicted.column_names])


def generate(run: SavedRun, prompt: str, sampling: Sampling, seed: int, system: str | None = None) -> str:
    """Print the prompt and the text that follows it as it comes, and return that text."""
    task = run.loaded.task
    if not isinstance(task, BuiltInTask):
        raise InputError("Only built-in tasks generate text. For your own, use orchestrator.load_model(run).")
    pieces: list[str] = []
    with run.on_device("Generating") as (world, precision), precision.autocast():
        seed_generators(seed, world.device)
        write = task.generate if system is None else partial(task.reply, system=system)
        for piece in write(run.model, prompt, sampling):
            sys.stdout.write(piece if pieces else prompt + task.after_prompt() + piece)
            sys.stdout.flush()
            pieces.append(piece)
    print("" if pieces else prompt)
    return "".join(pieces)
