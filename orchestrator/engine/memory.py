"""Fitting `sharding: auto` and `micro_batch_size: auto` to the memory: before training, and after running out."""

import gc
import re
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import Heartbeat, World, as_only_rank
from orchestrator.engine.dry_run import discarding_appends, set_up_for_dry_run
from orchestrator.engine.footprint import Unmeasured, measure
from orchestrator.engine.losses import loss_terms
from orchestrator.engine.optimizer import build_optimizers
from orchestrator.engine.precision import Precision
from orchestrator.errors import InputError
from orchestrator.machine import memory_bytes
from orchestrator.maths import cards
from orchestrator.maths.batching import ceil_divide, largest_even_part
from orchestrator.planning.memory import Room, fit_to_room, fitted, higher_shardings, worker_memory
from orchestrator.planning.plan import resize_plan
from orchestrator.planning.schedule import context_at
from orchestrator.run_context import Scope, context
from orchestrator.store.records import Plan
from orchestrator.store.weights import check_tensors
from orchestrator.tasks.builtin import traits_of
from orchestrator.tasks.loading import LoadedTask

_LARGE = 1 / 8  # of the room, from which a model's activations are worth measuring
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
    """The plan with the least sharding, and then the largest micro-batch, that fits on every rank."""
    # A search's trial has not been measured by its driver.
    if plan.sharding != "none" or higher_shardings(config, plan) or (loaded.is_built_in and not plan.footprint):
        rooms = world.all_gather_object(_room_of(world))
        with nullcontext() if loaded.is_built_in else as_only_rank(world)():
            plan = _shard_to_fit(loaded, config, plan, rooms) if world.is_rank_zero else plan
        plan = world.broadcast_object(plan)
    # CPUs are not probed: the kernel would kill the process rather than refuse. Nor is a sharded run, where a rank
    # that ran out would leave the others waiting.
    if not config.training.fits_micro_batch or world.device.type != "cuda" or plan.sharding != "none":
        return plan
    free_bytes, _ = torch.cuda.mem_get_info(world.device)
    return probe_memory(loaded, config, plan, world, int(_HEADROOM * free_bytes))


def _room_of(world: World) -> tuple[str, Room]:
    """This rank's host, and its device's memory."""
    if world.device.type != "cuda":
        return world.worker.host, Room(memory_bytes(), "its host")
    return world.worker.host, Room(cards.usable(torch.cuda.mem_get_info(world.device)[1]), "its GPU")


def may_be_large(loaded: LoadedTask, room: Room) -> bool:
    """Whether the model is worth measuring. A built-in task's is not if it surely leaves most of the memory free."""
    return not loaded.is_built_in or 16 * (traits_of(loaded.task).parameter_count() or 0) > _LARGE * room.each


def _shard_to_fit(loaded: LoadedTask, config: Config, plan: Plan, rooms: list[tuple[str, Room]]) -> Plan:
    on_hosts = Counter(host for host, _ in rooms)
    shared = [replace(room, sharing=on_hosts[host] if plan.device == "cpu" else 1) for host, room in rooms]
    room, measured = min(shared, key=lambda room: room.each), plan
    if plan.footprint is None and may_be_large(loaded, room):
        with suppress(Unmeasured):  # running out of memory then tells
            measured = replace(plan, footprint=measure(loaded, config, plan, _LARGE * room.each)[0])
    if (footprint := measured.footprint) is None:
        return plan
    advice = traits_of(loaded.task).memory_advice() if loaded.is_built_in else []
    measured = fit_to_room(config, measured, room, advice)
    if measured.sharding == "none":
        return plan
    measured = fitted(config, measured, room)
    fits_a_node = worker_memory(footprint, measured, min(on_hosts.values())).total <= (1 - _HEADROOM) * room.each
    return replace(measured, shards_within_nodes=plan.shards_within_nodes and (fits_a_node or len(on_hosts) == 1))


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


def smaller_plan(config: Config, plan: Plan, heartbeat: Heartbeat, has_replicas: bool = False) -> Plan | None:
    """A plan that needs less: smaller batches, or else more sharding. None where the config leaves neither free.

    `has_replicas` says that each of several nodes would hold all shards.
    """
    if smaller := _with_smaller_batches(config, plan, heartbeat):
        return smaller
    if higher := higher_shardings(config, plan):
        return replace(plan, sharding=higher[0])
    can_spread = has_replicas and plan.sharding == "full" and plan.shards_within_nodes
    return replace(plan, shards_within_nodes=False) if can_spread else None


def _with_smaller_batches(config: Config, plan: Plan, heartbeat: Heartbeat) -> Plan | None:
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
    set_up_for_dry_run(model.to(world.device), config, plan)
    loaded.move_companions(world.device)
    built = build_optimizers(loaded, model, config, lr=1e-12)  # at which nothing diverges
    precision = Precision.of(config.training, world.device)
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
            with discarding_appends():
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
