"""Fitting `micro_batch_size: auto` to the memory: by a probe before training, and by halving after running out."""

import gc
import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import Heartbeat, World
from orchestrator.engine.losses import loss_terms
from orchestrator.engine.model_init import start_training
from orchestrator.engine.optimizer import build_optimizers
from orchestrator.engine.precision import Precision
from orchestrator.engine.unfreezing import FrozenParts
from orchestrator.errors import InputError
from orchestrator.maths.batching import ceil_divide, largest_even_part
from orchestrator.planning.plan import resize_plan
from orchestrator.planning.schedule import context_at
from orchestrator.run_context import Scope, context
from orchestrator.store.checkpoints import check_tensors
from orchestrator.store.records import Plan
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.traces import diverting_writes

_HEADROOM = 0.1  # of the GPU's free memory: for longer examples, fragmentation, NCCL and batches fetched ahead
# In the words of torch, cuBLAS and cuDNN, NCCL, and then of CUDA's runtime and driver, whoever passes those on.
_REFUSAL = re.compile(r"DefaultCPUAllocator|_ALLOC(ATION)?_FAILED|Failed to CUDA [cm]alloc|(?i:cuda).*out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, by this error or by one behind it, since the compiler wraps what it meets."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return not isinstance(error, InputError) and any(
        isinstance(one, torch.OutOfMemoryError) or (isinstance(one, RuntimeError) and _REFUSAL.search(str(one)))
        for one in chain
    )


def fit_to_memory(loaded: LoadedTask, config: Config, plan: Plan, world: World) -> Plan:
    """The plan with the largest micro-batch that fits on every rank."""
    # CPUs are not probed: the kernel would kill the process rather than refuse.
    if not config.training.fits_micro_batch or world.device.type != "cuda":
        return plan
    free_bytes, _ = torch.cuda.mem_get_info(world.device)
    return probe_memory(loaded, config, plan, world, int(_HEADROOM * free_bytes))


def probe_memory(loaded: LoadedTask, config: Config, plan: Plan, world: World, headroom_bytes: int) -> Plan:
    try:
        with loaded.scratch() as scratch, Scope(context_at(1, config, plan)):
            fits = _memory_test(scratch, config, plan, world)
            size = largest_even_part(plan.micro_batch_size, partial(fits, headroom_bytes))
            if size == 1:  # the model itself may leave less than the headroom
                size = largest_even_part(plan.micro_batch_size, partial(fits, 0))
        del fits, scratch
    finally:
        release_memory()
        if world.device.type == "cuda":  # the run's peak is not the probe's
            torch.cuda.reset_peak_memory_stats(world.device)
    return resize_plan(config, plan, micro_batch_size=min(world.all_gather_object(size)))


def smaller_plan(config: Config, plan: Plan, heartbeat: Heartbeat) -> Plan | None:
    """A plan that needs less. None where the config has fixed the size, or it is one example already."""
    if not heartbeat.ended_on_a_batch or config.training.reproducible:
        return None
    if heartbeat.is_evaluating:
        size, is_free = plan.evaluation_batch_size, config.evaluation.batch_size == "auto"
        return replace(plan, evaluation_batch_size=ceil_divide(size, 2)) if is_free and size > 1 else None
    if not config.training.fits_micro_batch or plan.micro_batch_size == 1:
        return None
    return resize_plan(config, plan, micro_batch_size=ceil_divide(plan.micro_batch_size, 2))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _memory_test(loaded: LoadedTask, config: Config, plan: Plan, world: World) -> Callable[[int, int], bool]:
    """A test of whether some headroom and a size fit, on a model and an optimizer that are then thrown away."""
    examples, model = loaded.examples("train"), loaded.model()
    assert examples is not None
    check_tensors(model)
    start_training(model.to(world.device))
    loaded.move_companions(world.device)
    FrozenParts(model, config, plan).unfreeze(math.inf)
    built = build_optimizers(loaded, model, config, lr=1e-12)  # at which nothing diverges
    precision = Precision(config.training.precision, world.device)
    # A compiled backward pass may make all its gradients before DDP moves the first into its buckets.
    is_held_twice = world.size > 1 and config.training.compile
    buckets = sum(p.nbytes for p in model.parameters() if p.requires_grad) if is_held_twice else 0

    def train(headroom_bytes: int, size: int) -> None:
        ballast = torch.empty(headroom_bytes + buckets, dtype=torch.uint8, device=world.device)
        for phase, optimizers in [*built.by_phase.items()] * 2:  # the second time, beside gradients and their state
            batch = precision.place(examples.batch(np.arange(min(size, len(examples))), epoch=0))
            with precision.autocast(), Scope(context()._replace(phase=phase)):
                totals = [term.total for term in loss_terms(loaded.task, model, batch).values()]
            if roots := [total for total in totals if total.requires_grad]:
                torch.autograd.backward(roots)
            model.zero_grad(set_to_none=False)  # with no loss scale they may be infinite, and spoil the weights
            for optimizer in optimizers:
                optimizer.step()
        del ballast

    def fits(headroom_bytes: int, size: int) -> bool:
        try:
            with diverting_writes(lambda _, mode: "a" in mode):  # or the task's own log shows these batches
                train(headroom_bytes, size)
        except Exception as error:
            if not is_out_of_memory(error):
                if isinstance(error, torch.AcceleratorError):  # after which the device is unusable
                    raise
                return True  # training never takes this batch, and reports a fault that its own have too
        else:
            return True
        for optimizer in built.distinct:
            optimizer.state.clear()  # it may be half made
        release_memory()
        return False

    return fits
