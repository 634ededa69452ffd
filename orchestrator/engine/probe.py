"""Finding out how a task behaves, by running its loss a few times on a copy that is thrown away.

Whatever fails here is left unknown. A real fault is for training to report.
"""

import math
import re
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from orchestrator import compat
from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.data.sampler import Indices, make_sampler
from orchestrator.data.seeding import rng_positions, seed_from
from orchestrator.data.sharded_stream_reader import SAMPLE_SIZE
from orchestrator.data.sketches import exact_digest
from orchestrator.engine import task_state
from orchestrator.engine.buffers import BATCH_NORMS, Snapshot, other_buffers, stored_buffers
from orchestrator.engine.distributed import Alone, World, checksum
from orchestrator.engine.dry_run import discarding_appends, dry_run, set_up_for_dry_run
from orchestrator.engine.logged_values import LoggedValues
from orchestrator.engine.losses import ONLY_TERM, loss_terms, term_name
from orchestrator.engine.memory import release_memory
from orchestrator.engine.model_init import evaluating
from orchestrator.engine.precision import Precision, allowing_tf32
from orchestrator.engine.task_hooks import callbacks_of, names_a_callback
from orchestrator.errors import InputError
from orchestrator.run_context import Scope
from orchestrator.store.records import Plan
from orchestrator.task import GlobalBatchTask, Loss, defines, hook
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.user_code import UserCode

LONE_EXAMPLE = "Expected more than 1 value per channel"
"""How BatchNorm refuses a batch of one."""

_NOISE = re.compile("drop|jitter")  # in the name of a layer's setting
_MAX_EXAMPLES, _MANY_CALLS = 32, 10**7 + 1
_LARGE_SCALE = 2.0**12
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3}  # a model in float64 may still compute a part in float32
_TOLERANCE_IN_16_BITS = 5e-2


@dataclass
class Behaviour:
    """What a task does that a plain loop need not care about, and several workers or micro-batches must."""

    random_parts: list[str] = field(default_factory=list)
    """The layers and hooks that draw random numbers for a whole micro-batch."""
    batch_norms: list[str] = field(default_factory=list)
    needs_pairs: bool = False
    """Whether BatchNorm fails on a micro-batch of one example."""
    mixes_rows: bool = False
    """Whether an example's loss depends on the others in its micro-batch, BatchNorm aside."""
    returns_a_mean: bool = False
    carried_state: list[str] = field(default_factory=list)
    """What one micro-batch changes for the next, other than buffers."""
    remembered_state: list[str] = field(default_factory=list)
    """What of that is saved, or changes the next one's loss if only by a bit. Only a reproducible run looks."""
    injects_gradient: bool = False
    """Whether the backward pass adds a gradient of its own."""
    clips_in_backward: bool = False
    nests_backward: bool = False
    """Whether the backward pass starts others, as reentrant activation checkpointing does."""
    evaluation_writes: list[str] = field(default_factory=list)
    """The parameters and buffers that a forward pass writes in evaluation mode."""
    evaluation_state: list[str] = field(default_factory=list)
    """What one batch of an evaluation leaves for the next, or for `metrics`."""
    logged_names: list[str] = field(default_factory=list)
    """The sums that training logs, the loss's terms among them."""
    may_have_callbacks: bool = True
    """False where the task has a `callbacks()` for some use of its own."""
    callbacks_error: str | None = None
    is_unknown: bool = False
    """Whether the model could not even be built for the probe, as where no device can hold it whole."""


_KNOWN: WeakKeyDictionary[UserCode, dict[object, Behaviour]] = WeakKeyDictionary()


def read_layers(model: nn.Module, later: Container[nn.Module] = ()) -> Behaviour:
    """What the layers in training mode, and those that will be `later`, tell without being run."""
    layers = {name or "the model": layer for name, layer in model.named_modules() if layer.training or layer in later}
    return Behaviour(
        random_parts=[name for name, layer in layers.items() if _has_dropout(layer)],
        batch_norms=[name for name, layer in layers.items() if isinstance(layer, BATCH_NORMS)],
    )


def _has_dropout(layer: nn.Module) -> bool:
    is_dropout = "drop" in type(layer).__name__.lower()
    named = [value for name, value in vars(layer).items() if _NOISE.search(name) or (is_dropout and name == "p")]
    return any(isinstance(value, float) and 0 < value < 1 for value in named)


def behaviour_of(loaded: LoadedTask, config: Config, plan: Plan, world: World, alone: Alone) -> Behaviour:
    """Probe the task on rank 0, and give all ranks the result. It is cached for later trials of a search."""
    found = None
    if world.is_rank_zero:
        known, key = _KNOWN.setdefault(loaded.code, {}), (plan.precision, bool(plan.validation_examples))
        if (plan.precision, True) in known:  # that probe tried an evaluation too
            key = plan.precision, True
        elif key not in known:
            with alone():
                known[key] = probe_task(loaded, config, plan, world.device)
            if world.device.type == "cuda":
                release_memory()
        found = known[key]
    return cast(Behaviour, world.broadcast_object(found))


def probe_task(loaded: LoadedTask, config: Config, plan: Plan, device: torch.device) -> Behaviour:
    found = Behaviour()
    with loaded.scratch() as scratch, suppress(Exception), dry_run(config, plan), ExitStack() as stack:
        found.is_unknown = True
        probe = _Probe(scratch, config, plan, device)
        found = probe.found
        stack.callback(probe.reset)  # `model()` may return the same model again, as from a notebook's cell
        stack.enter_context(discarding_appends())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(allowing_tf32(False))
        tests = [probe.phases, probe.embedding_layers, *([probe.memory] if config.training.reproducible else [])]
        tests += [probe.lone_example, probe.randomness, probe.state, probe.rows, probe.backward, probe.evaluation]
        for test in [*tests, probe.callbacks]:
            with suppress(Exception):
                test()
    return found


class _Probe:
    """Tests of a task's behaviour, each of which adds to `found` and starts from the task and model as built."""

    def __init__(self, loaded: LoadedTask, config: Config, plan: Plan, device: torch.device) -> None:
        training, examples = config.training, loaded.examples("train")
        assert examples is not None
        self._loaded, self._task, self._examples = loaded, loaded.task, examples
        self._model = loaded.model(is_to_be_sharded=plan.sharding == "full")
        self._precision, self._plan = Precision.of(training, device), plan
        size = min(
            max(plan.micro_batch_size, 2), plan.train_examples, SAMPLE_SIZE if examples.sharded else _MAX_EXAMPLES
        )
        sampler = make_sampler(plan.train_examples, training.seed, training.shuffle and not examples.is_stream)
        self._indices = sampler.indices(0, 0, size)
        self._is_mixed, self._needs_autocast = training.precision.endswith("16"), False

        model = self._model
        set_up_for_dry_run(model.to(device), config, plan)
        loaded.move_companions(device)
        self._phases: list[str | None] = [None]
        self._logged = LoggedValues(device, "")
        self._attributes = [(owner, dict(vars(owner))) for owner in (self._task, *model.modules())]
        self._buffers = Snapshot(model, dict(model.named_buffers()))
        self.found = read_layers(model)

    def phases(self) -> None:
        if defines(self._task, "optimizer"):
            requires_grad = [(parameter, parameter.requires_grad) for parameter in self._model.parameters()]
            try:
                returned = self._task.optimizer(self._model, self._plan.lr)
            finally:
                for parameter, was in requires_grad:
                    parameter.requires_grad_(was)
                self.reset()
            self._phases = list(returned) if isinstance(returned, Mapping) else [None]

    def embedding_layers(self) -> None:
        """BatchNorm in a `joint_loss` sees the whole global batch."""
        if not isinstance(self._task, GlobalBatchTask):
            return
        called: set[nn.Module] = set()
        layers = {name: self._model.get_submodule(name) for name in self.found.batch_norms}
        with ExitStack() as hooks:
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
            self._totals(self._indices)
        self.found.batch_norms = [name for name, layer in layers.items() if layer in called]

    def _training_loss(self, model: nn.Module, batch: Any) -> Any:
        """Of a `GlobalBatchTask`, only `embed` is run for each micro-batch. Any sum over its rows can stand for it."""
        if not isinstance(self._task, GlobalBatchTask):
            return self._task.loss(model, batch)
        floats = [rows for rows in self._task.embed(model, batch).values() if rows.is_floating_point()]
        return Loss(torch.stack([rows.sigmoid().sum() for rows in floats]).sum(), len(floats[0]))

    def callbacks(self) -> None:
        """A method with no parameters shows only by what it returns whether it is meant for us."""
        if hook(self._task, "callbacks") is None:
            return
        self.reset()
        with suppress(Exception):  # it may read what that has set
            self._task.optimizer(self._model, self._plan.lr)
        try:
            self.found.may_have_callbacks = bool(callbacks_of(self._task))
        except Exception as error:
            if not (isinstance(error, InputError) or names_a_callback(self._task)):  # then training raises it again
                self.found.may_have_callbacks, self.found.callbacks_error = False, f"{type(error).__name__}: {error}"

    def lone_example(self) -> None:
        def is_refused(place: int) -> bool:
            try:
                self._totals(self._indices[place : place + 1])
            except Exception as error:
                return LONE_EXAMPLE in str(error)
            return False

        self.found.needs_pairs = bool(self.found.batch_norms) and is_refused(0) and is_refused(1)

    def randomness(self) -> None:
        drawing: list[str] = []
        started: list[tuple[object, int]] = []
        collate, device = self._task.collate, self._precision.device

        def position() -> object:
            has_card = device.type == "cuda" and torch.cuda.is_initialized()  # which it is not in a loader process
            return rng_positions(), torch.cuda.get_rng_state(device).tolist() if has_card else None

        def begin(*_: object) -> None:
            started.append((position(), len(drawing)))

        def end(name: str, *_: object) -> None:
            was, named = started.pop()
            if len(drawing) == named and position() != was:  # the innermost part that drew
                drawing.append(name)

        def watched(name: str, function: Any, *arguments: Any) -> Any:
            begin()
            returned = function(*arguments)
            end(name)
            return returned

        def collated() -> tuple[Any, list[str]]:
            return self._examples.batch(self._indices, epoch=0), drawing

        self.reset()
        with ExitStack() as hooks:
            vars(self._task)["collate"] = partial(watched, "collate()", collate)
            batch, drawing[:] = self._loaded.where_examples_are_fetched(collated)
            for name, layer in self._model.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_pre_hook(begin))
                    hooks.enter_context(layer.register_forward_hook(partial(end, name or "the model")))
            self._loss(self._precision.place(batch), partial(watched, "loss()", self._training_loss))
        self.found.random_parts = list(dict.fromkeys(drawing))

    def state(self) -> None:
        model, batches = self._model, [self._batch(self._indices) for _ in range(2)]
        self.reset()
        first = self._floats(self._loss(batches[0]))
        attributes, buffers = self._fingerprints(), Snapshot(model, stored_buffers(model))
        parameters = self._checksums()
        differs = not all(map(self._is_close, first.values(), self._floats(self._loss(batches[1])).values()))
        paths = task_state.changed(attributes, self._fingerprints())
        # A counter may have its effect only after many calls.
        paths = [path for path in paths if differs or task_state.is_whole_number(attributes[path])]
        carried, written = task_state.outermost(paths), buffers.changed()
        carried += [name for name, now in self._checksums().items() if now != parameters[name]]
        if differs and not carried and not set(written) & set(other_buffers(model)):
            carried = written  # running statistics that training reads
        self.found.carried_state = list(dict.fromkeys(self.found.carried_state + carried))

    def memory(self) -> None:
        """With the stored buffers put back, a batch's loss should be the same after other batches as before them."""
        found, others = self.found, (self._indices + len(self._indices)) % self._plan.train_examples
        stored, parameters = Snapshot(self._model, stored_buffers(self._model)), self._checksums()

        def loss_of(indices: Indices) -> str:
            stored.restore()
            return repr(self._floats(self._loss(self._batch(indices))))

        untouched, extra_state = self._fingerprints(), self._extra_state()
        first, once = loss_of(self._indices), self._fingerprints()
        self.reset()
        loss_of(others)
        paths = task_state.outermost(task_state.changed_or_new(untouched, self._fingerprints()))
        paths += [name for name, now in self._checksums().items() if now != parameters[name]]
        found.carried_state = task_state.outermost(task_state.changed(once, self._fingerprints()))
        found.remembered_state = [key for key, now in self._extra_state().items() if now != extra_state.get(key)]
        if loss_of(self._indices) != first or (self._advance_counters() and loss_of(self._indices) != first):
            found.remembered_state = paths or ["a global, the clock or a generator that is not seeded"]

    def _advance_counters(self) -> bool:
        """Add a long run's calls to each number that has counted the last two, and may switch something on later."""
        counters = [
            (owner, name)
            for owner, attributes in self._attributes
            for name, value in vars(owner).items()
            if type(value) is int and value - 2 == attributes.get(name, getattr(type(owner), name, None))
        ]
        for owner, name in counters:
            vars(owner)[name] += _MANY_CALLS
        return bool(counters)

    def _extra_state(self) -> dict[str, object]:
        return {key: exact_digest(one) for key, one in self._model.state_dict().items() if key.endswith("_extra_state")}

    def rows(self) -> None:
        """A sum over examples is the sum of its two halves, once nothing is random."""
        found, layers = self.found, dict(self._model.named_modules())
        if "collate()" in found.random_parts or len(self._indices) < 2:
            return
        names = ["" if name == "the model" else name for name in found.batch_norms + found.random_parts]
        calmed = [layers[name] for name in names if name in layers]
        for in_eval_mode in (calmed, list(layers.values())):
            whole, again = (self._totals(self._indices, in_eval_mode, seed) for seed in (0, 1))
            if whole == again:
                break
        else:
            return
        halves = [self._totals(half, in_eval_mode) for half in np.array_split(self._indices, 2)]
        for name, total in whole.items():
            first, second = (half.get(name, 0.0) for half in halves)
            if abs(total - first - second) > self._tolerance * (abs(first) + abs(second)):
                sizes = len(self._indices) - len(self._indices) // 2, len(self._indices) // 2
                is_mean = self._is_close(total, (sizes[0] * first + sizes[1] * second) / sum(sizes))
                found.returns_a_mean |= is_mean
                found.mixes_rows |= not is_mean

    def backward(self) -> None:
        """The gradient should be proportional to what the loss is multiplied by."""
        passes: set[int] = set()
        largest: dict[torch.Tensor, torch.Tensor] = {}

        def norms(scale: float) -> torch.Tensor:
            self.reset()
            terms = self._loss(self._batch(self._indices[: 2 if self.found.needs_pairs else size]), with_gradients=True)
            total = torch.stack([term.total.reshape(()).to(self._precision.device) for term in terms.values()]).sum()
            passes.clear()
            total.register_hook(lambda _: passes.add(compat.backward_pass_id()))
            total.backward(torch.full_like(total, scale))
            return torch.stack([largest.pop(parameter) for parameter in list(largest)])

        def note_and_free(parameter: torch.Tensor) -> None:  # or rank 0 would need room for a whole gradient
            if parameter.grad is not None and parameter.numel():
                own = torch.linalg.vector_norm(parameter.grad.to_dense(), math.inf).double()
                largest[parameter] = own.maximum(largest.get(parameter, own))
            parameter.grad = None

        size, found = min(self._plan.micro_batch_size, 2), self.found
        with ExitStack() as hooks:
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(lambda _: passes.add(compat.backward_pass_id())))
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(note_and_free))
            with Scope(Scope.active.context, self._logged):
                found.injects_gradient = bool((norms(0) > 0).any())
            found.logged_names = sorted(self._logged.names())
            found.nests_backward = len(passes) > 1
            if not (found.injects_gradient or found.carried_state):
                small, large = norms(1 / _LARGE_SCALE) * _LARGE_SCALE, norms(_LARGE_SCALE) / _LARGE_SCALE
                found.clips_in_backward = bool((small - large).abs().max() > small.max() / 2 and large.isfinite().all())

    def evaluation(self) -> None:
        examples = self._loaded.examples("validation") or self._loaded.examples("test")
        if not examples:
            return
        model, found, size = self._model, self.found, min(len(examples), self._plan.evaluation_batch_size, 2)
        batches = [self._batch(np.arange(size), examples) for _ in range(2)]
        self.reset()
        with evaluating(model), Scope(examples.context()):
            untouched = self._fingerprints()
            buffers, checksums = Snapshot(model, stored_buffers(model)), self._checksums()
            versions = {name: compat.version_of(parameter) for name, parameter in model.named_parameters()}
            self._loss(batches[0])
            written = [name for name, now in self._checksums().items() if now != checksums[name]]
            written += [name for name, p in model.named_parameters() if compat.version_of(p) != versions[name]]
            found.evaluation_writes, once = list(dict.fromkeys(written + buffers.written())), self._fingerprints()
            weights = Snapshot(model, found.evaluation_writes)
            self._loss(batches[1])
            paths = task_state.changed(once, self._fingerprints())
        paths += [path for path in task_state.changed(untouched, once) if task_state.is_length(once[path])]
        found.evaluation_state = task_state.outermost(paths) * defines(self._task, "metrics") + weights.changed()

    def _totals(self, indices: Indices, in_eval_mode: list[nn.Module] | None = None, seed: int = 0) -> dict[str, float]:
        self.reset()
        for layer in in_eval_mode or ():
            layer.training = False
        return self._floats(self._loss(self._batch(indices), seed=seed))

    def _batch(self, indices: Indices, examples: Examples | None = None) -> Any:
        return self._precision.place((examples or self._examples).batch(indices, epoch=0))

    def _loss(self, batch: Any, loss: Any = None, with_gradients: bool = False, seed: int = 0) -> dict[str, Loss]:
        def attempt(gradients: bool, autocast: AbstractContextManager[Any]) -> dict[str, Loss]:
            seed_from("probe", seed, device=self._precision.device)
            terms, (now, recorder) = {}, (cast(Any, Scope.active.context), Scope.active.recorder)
            function = loss or (self._training_loss if now.split == "train" else None)
            for phase in self._phases if now.split == "train" else [None]:
                with torch.set_grad_enabled(gradients), autocast, Scope(now._replace(phase=phase), recorder):
                    for name, term in loss_terms(self._task, self._model, batch, function).items():
                        terms[term_name(phase, name)] = term
                        if recorder and name != ONLY_TERM:
                            self._logged.add(term_name(phase, name), 0, 0)
            return terms

        if not self._needs_autocast:
            with suppress(RuntimeError):  # the loss may take gradients itself, or have kernels for 16 bits only
                return attempt(with_gradients, nullcontext() if self._is_mixed else self._precision.autocast())
        terms = attempt(True, self._precision.autocast())
        self._needs_autocast = True
        return terms

    def _floats(self, terms: dict[str, Loss]) -> dict[str, float]:
        is_in_16_bits = self._needs_autocast and self._is_mixed
        tolerances = [_TOLERANCES.get(term.total.dtype, _TOLERANCE_IN_16_BITS) for term in terms.values()]
        self._tolerance = _TOLERANCE_IN_16_BITS if is_in_16_bits else max(tolerances, default=0)
        return {name: term.total.item() for name, term in terms.items()}

    def _is_close(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self._tolerance) or not math.isfinite(first + second)

    def _fingerprints(self) -> task_state.Fingerprints:
        return task_state.fingerprints(self._task, self._model)

    def _checksums(self) -> dict[str, int]:
        return {name: checksum(p) for name, p in self._model.named_parameters() if p.requires_grad}

    def reset(self) -> None:
        for owner, attributes in self._attributes:
            vars(owner).clear()
            vars(owner).update(attributes)
        self._buffers.restore()
