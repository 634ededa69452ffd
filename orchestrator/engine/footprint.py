"""Measuring a model from its shapes alone: its weights, its optimizer's state, and the activations of a pass.

The task's own loss and optimizer are run on fake tensors, which have no values and take no memory.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator import compat
from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.engine.dry_run import discarding_appends, dry_run, set_up_for_dry_run
from orchestrator.engine.live_bytes import LiveBytes, PassBytes
from orchestrator.engine.losses import loss_terms
from orchestrator.engine.optimizer import build_optimizers
from orchestrator.engine.optimizer_sharding import ELEMENTWISE
from orchestrator.engine.precision import Precision
from orchestrator.run_context import Scope, context
from orchestrator.store.records import Footprint, Plan
from orchestrator.task import defines
from orchestrator.tasks.blocks import blocks_of
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.weightless import copy_with

_REAL_BYTES = 1 << 28  # of a user's own model, so that one which is small is built as it always is
_MAX_EXAMPLES = 256  # fetched for a pass


class Unmeasured(Exception):
    """The model cannot be built without its values."""


def measure(loaded: LoadedTask, config: Config, plan: Plan, runs_from_bytes: float = 0) -> tuple[Footprint, str | None]:
    """The footprint, and why it has no activations if that is so.

    The loss is run only for a model whose weights, gradients and Adam's state come to `runs_from_bytes`.
    """
    with _scratch_task(loaded, config, plan) as scratch:
        try:
            if runs_from_bytes and not loaded.is_built_in:  # most models are small, and opening the data may be slow
                with suppress(Exception):
                    footprint = _from_shapes(scratch, config, _weightless(scratch, config, plan))
                    if _with_adam(footprint) < runs_from_bytes:
                        return footprint, None
            examples = scratch.examples("train")  # first, as in training, since it may set a size on the task
            footprint = _from_shapes(scratch, config, model := _weightless(scratch, config, plan))
        except Exception as error:  # training reports a real fault
            raise Unmeasured(_first_line(error)) from None
        if _with_adam(footprint) < runs_from_bytes:
            return footprint, None
        assert examples is not None
        return _with_passes(footprint, scratch, config, plan, model, examples)


def _weightless(loaded: LoadedTask, config: Config, plan: Plan) -> nn.Module:
    model = loaded.weightless_model(0 if loaded.is_built_in else _REAL_BYTES)
    set_up_for_dry_run(model, config, plan)
    return model


def _with_adam(footprint: Footprint) -> int:
    return 4 * footprint.trained + footprint.frozen + footprint.replicated


@contextmanager
def _scratch_task(loaded: LoadedTask, config: Config, plan: Plan) -> Iterator[LoadedTask]:
    try:
        with loaded.scratch() as scratch, dry_run(config, plan), discarding_appends():
            yield scratch
    finally:
        loaded.clear_caches()  # which may hold a model without weights


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0][:120]


def _from_shapes(loaded: LoadedTask, config: Config, model: nn.Module) -> Footprint:
    def sizes(parameters: Iterable[Tensor]) -> tuple[int, int]:
        listed = list(parameters)
        return _bytes(listed), _bytes(one for one in listed if one.requires_grad and one not in sparse)

    sparse = {layer.weight for layer in model.modules() if getattr(layer, "sparse", False) is True}  # small gradients
    blocks, (whole, trained) = blocks_of(loaded.task, model), sizes(model.parameters())
    of_blocks = set(chain(*(block.parameters() for block in blocks)))
    companions = [tensor for one in loaded.companions() for tensor in chain(one.parameters(), one.buffers())]
    # Until the optimizer has been run, the least that it can be, so that nothing is sharded which would fit.
    is_adam = config.optimizer.name in ("adam", "adamw") and (
        loaded.is_built_in or not defines(loaded.task, "optimizer")
    )
    return Footprint(
        trained=trained,
        frozen=whole - trained,
        replicated=_bytes(chain(model.buffers(), companions)),
        optimizer=2 * trained * is_adam,
        largest_trained=max((sizes([one])[1] for one in model.parameters()), default=0),
        root=sizes(one for one in model.parameters() if one not in of_blocks),
        block=max((sizes(block.parameters()) for block in blocks), key=sum, default=(0, 0)),
    )


def _bytes(tensors: Iterable[Tensor]) -> int:
    """A sparse or expanded tensor takes far less than its shape says, and is left out."""
    dense = (one for one in tensors if one.layout == torch.strided and not (0 in one.stride() and one.numel() > 1))
    return sum(tensor.numel() * tensor.itemsize for tensor in dense)


def _with_passes(
    footprint: Footprint, loaded: LoadedTask, config: Config, plan: Plan, weightless: nn.Module, examples: Examples
) -> tuple[Footprint, str | None]:
    mode = compat.fake_tensor_mode()
    precision = Precision.of(config.training, torch.device("cpu"), keeps_casts=False)

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            like = torch.empty(tensor.shape, dtype=tensor.dtype)
            return nn.Parameter(like, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else like

    def fake_model() -> nn.Module:
        return copy_with(weightless, fake)

    phases: Sequence[str | None] = [None]
    with suppress(Exception):  # an optimizer may have kernels for real tensors only
        model = fake_model()
        with mode:
            built = build_optimizers(loaded, model, config, plan.lr)
            phases = list(built.by_phase)
            footprint = replace(
                footprint, steps_whole_tensors=any(type(one) not in ELEMENTWISE for one in built.distinct)
            )
        footprint = replace(footprint, **_optimizer_bytes(built.distinct, mode))
    activations = []
    try:
        for size in _sizes(config, plan):
            model = fake_model()
            batch = precision.place(examples.batch(_largest_batch(examples, plan, size), epoch=0))
            with mode, torch.compiler.set_stance("force_eager"), _AsOnAGpu(plan.device == "cuda"):
                activations.append(_pass(loaded, model, batch, precision, phases).of(size))
    except Exception as error:  # as where it reads a value
        return footprint, _first_line(error)
    return replace(footprint, activations=activations), None


def _sizes(config: Config, plan: Plan) -> list[int]:
    """The planned size, and a small one if others will have to be worked out from them."""
    size = min(plan.micro_batch_size, plan.train_examples, _MAX_EXAMPLES)
    needs_line = size < plan.micro_batch_size or (plan.device == "cuda" and config.training.fits_micro_batch)
    return sorted({min(size, 2), size}) if needs_line else [size]


def _largest_batch(examples: Examples, plan: Plan, size: int) -> Any:
    if (lengths := examples.lengths) is None:
        return np.arange(size)
    longest = np.argsort(lengths)[::-1][:size]
    return longest[: max(plan.micro_batch_tokens // int(lengths.max()), 1)] if plan.micro_batch_tokens else longest


def _optimizer_bytes(optimizers: list[torch.optim.Optimizer], mode: Any) -> dict[str, Any]:
    with mode:
        for optimizer in optimizers:
            for parameter in chain(*(group["params"] for group in optimizer.param_groups)):
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
        with LiveBytes() as live:
            for optimizer in optimizers:
                optimizer.step()
    state = _bytes(compat.tensors_in([list(optimizer.state.values()) for optimizer in optimizers]))
    return {"optimizer": state, "optimizer_step": live.peak - live.now}


def _pass(
    loaded: LoadedTask, model: nn.Module, batch: Any, precision: Precision, phases: Sequence[str | None]
) -> PassBytes:
    with (live := PassBytes(model, blocks_of(loaded.task, model))):
        batch = compat.map_leaves(Tensor, Tensor.clone, batch)
        for phase in phases:
            with precision.autocast(), Scope(context()._replace(phase=phase)):
                totals = [term.total for term in loss_terms(loaded.task, model, batch).values()]
            live.end_forward()
            torch.autograd.backward([total for total in totals if total.requires_grad])
    return live


class _AsOnAGpu(TorchFunctionMode):
    """A CPU's attention keeps the whole matrix of scores where it has dropout, and a GPU's never does."""

    def __init__(self, is_for_a_gpu: bool) -> None:
        super().__init__()
        self._is_for_a_gpu = is_for_a_gpu

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_for_a_gpu and function is nn.functional.scaled_dot_product_attention and len(args) < 5:
            kwargs = (kwargs or {}) | {"dropout_p": 0.0}
        return function(*args, **kwargs or {})
