"""A worker's peak memory under each sharding, worked out from a model's footprint, and the least sharding that fits."""

from dataclasses import astuple, dataclass, replace
from typing import NamedTuple, get_args

from orchestrator.config.schema import Config, Sharding
from orchestrator.environment import in_slurm_job
from orchestrator.errors import InputError
from orchestrator.formatting import byte_size, counted
from orchestrator.machine import memory_bytes
from orchestrator.maths import cards
from orchestrator.maths.batching import accumulation_steps, largest_even_part
from orchestrator.planning.devices import Devices, cluster_address
from orchestrator.planning.gpus import memory_of
from orchestrator.planning.plan import resize_plan
from orchestrator.store.records import Footprint, Plan

SHARDINGS: tuple[Sharding, ...] = get_args(Sharding)
"""From the quickest to the smallest."""

_SURE = 0.7  # of the activations, since other kernels may keep less. Only what is beyond the room even so is refused
_MAX_FILL = 0.9  # of the room, for an automatic micro-batch
_MORE_WORKERS = (2, 4, 8, 16, 32, 64, 128, 256, 512)


class TooLarge(InputError):
    """A model that is far from fitting."""


class Memory(NamedTuple):
    """A worker's bytes at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    gathered: int
    """The whole weights and gradients that FSDP holds for a moment."""

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class Room:
    """The memory of a GPU or of a host, and its name for messages."""

    size: int
    name: str
    sharing: int = 1
    """The workers that it is for, as a host's memory is."""

    @property
    def each(self) -> int:
        return self.size // self.sharing


def room_of(config: Config, devices: Devices) -> Room | None:
    """The memory of this machine, or of the card in `resources.accelerator`. None if only workers can tell."""
    if devices.kind == "cpu":
        is_spread = cluster_address(config.resources) or (in_slurm_job() and devices.workers > 1)
        return None if is_spread else Room(memory_bytes(), "this machine", devices.workers)
    if sizes := memory_of(devices.gpus):
        return Room(cards.usable(min(sizes)), f"each {devices.gpus[0].name}")
    size = cards.memory_of(name := config.resources.accelerator or "")
    return Room(cards.usable(size), f"each {name}") if size else None


def worker_memory(footprint: Footprint, plan: Plan, shards: int | None = None) -> Memory:
    """A worker's peak memory under the plan. `shards` is the number of workers that divide the model, if not all."""
    shards, sharding = shards or plan.workers, plan.sharding
    weights, gradients, optimizer = footprint.trained + footprint.frozen, footprint.trained, footprint.optimizer
    with_gradients, beside_gradients, within_blocks, outside_blocks = _activations(footprint, plan.micro_batch_size)
    # An owner takes whole tensors, and the largest may be more than a share.
    owned = max(1 / shards, footprint.largest_trained / max(footprint.trained, 1))
    step, gathered = footprint.optimizer_step, 0
    if sharding == "optimizer":
        optimizer, step = int(optimizer * owned), int(step * owned)
    elif sharding == "full":
        share = owned if footprint.steps_whole_tensors else 1 / shards
        step = int(share * (step + 2 * gradients * footprint.steps_whole_tensors))
        weights, gradients, optimizer = weights // shards, gradients // shards, int(optimizer * share)
        (root, root_trained), (block, block_trained) = footprint.root, footprint.block
        # Beside a block and its gradient, the next is on its way here, and the gradient of the last on its way out.
        moments = [
            (within_blocks, root + 2 * block + 2 * block_trained),
            (outside_blocks, root + block + block_trained),
            (0, 2 * max(root, root_trained)),
        ]
        beside_gradients, gathered = max(moments, key=sum)
    if sharding == "none" and plan.workers == 1 == plan.accumulation:  # so no gradient is there when a pass begins
        beside_gradients = max(with_gradients - gradients, 0)
    activations = max(beside_gradients, step - gathered)
    return Memory(weights + footprint.replicated, gradients, optimizer, activations, gathered)


def _activations(footprint: Footprint, micro_batch_size: int) -> list[int]:
    """The fields of `Activations` at this micro-batch size.

    On the line through the two sizes that were measured. With only one, they are taken as in proportion.
    """
    *before, (size, *last) = [(0, 0, 0, 0, 0), *map(astuple, footprint.activations)]
    if not before:
        return last
    other_size, *others = before[-1]
    fraction = (micro_batch_size - other_size) / (size - other_size)
    return [int(other + fraction * (known - other)) for known, other in zip(last, others, strict=True)]


def saving_bytes(footprint: Footprint, plan: Plan) -> int:
    """The copies of a checkpoint and of the best model, on the worker that has most."""
    weights = footprint.trained * (2 if plan.validation_examples else 1)
    optimizer = footprint.optimizer // (1 if plan.sharding == "none" else plan.workers)
    return weights // (plan.workers if plan.sharding == "full" else 1) + optimizer


def higher_shardings(config: Config, plan: Plan) -> list[Sharding]:
    """The shardings that `training.sharding: auto` may still turn to."""
    return _above(config, plan) if config.training.sharding == "auto" else []


def fit_to_room(config: Config, plan: Plan, room: Room | None, advice: list[str]) -> Plan:
    """The plan with the least sharding that fits, and its memory. Refuse one that is far from fitting.

    `advice` has the task's own options that need less.
    """
    footprint = plan.footprint
    assert footprint is not None
    choices = [plan, *(replace(plan, sharding=sharding) for sharding in higher_shardings(config, plan))]
    if room:
        least = min(choices, key=lambda one: _least_bytes(config, one))
        plan = next((one for one in choices if _least_bytes(config, one) <= room.each), least)
        needed = worker_memory(footprint, _smallest(config, plan))
        if needed.total - needed.activations * (1 if config.training.compile else 1 - _SURE) > room.size:
            raise TooLarge(too_large(config, plan, room, advice), key="training.sharding")
    return replace(plan, memory_bytes=_bytes(fitted(config, plan, room)))


def fitted(config: Config, plan: Plan, room: Room | None) -> Plan:
    """The plan with the automatic micro-batch that is expected to fit on a GPU."""
    if not (room and plan.footprint and _shrinks(config, plan)):
        return plan

    def fits(size: int) -> bool:
        return _bytes(resize_plan(config, plan, micro_batch_size=size)) <= _MAX_FILL * room.each

    return resize_plan(config, plan, micro_batch_size=largest_even_part(plan.micro_batch_size, fits))


def _shrinks(config: Config, plan: Plan) -> bool:
    return config.training.fits_micro_batch and plan.device == "cuda"


def _bytes(plan: Plan) -> int:
    assert plan.footprint is not None
    return worker_memory(plan.footprint, plan).total


def _smallest(config: Config, plan: Plan) -> Plan:
    return resize_plan(config, plan, micro_batch_size=1) if _shrinks(config, plan) else plan


def _least_bytes(config: Config, plan: Plan) -> int:
    return _bytes(_smallest(config, plan))


def is_tight(config: Config, plan: Plan, room: Room) -> bool:
    return _least_bytes(config, plan) > room.each


def too_large(config: Config, plan: Plan, room: Room, advice: list[str]) -> str:
    """Why a plan does not fit, and what would."""
    footprint = plan.footprint
    assert footprint is not None
    smallest = _smallest(config, plan)
    memory, training = worker_memory(footprint, smallest), config.training
    has = f"{room.name} has {byte_size(room.size)}" + (f" for {room.sharing} workers" if room.sharing > 1 else "")
    changes = {f"training.sharding: {one}": replace(smallest, sharding=one) for one in _above(config, plan)}
    if smallest.micro_batch_size > 1 and not plan.micro_batch_tokens:
        changes["training.micro_batch_size: 1"] = resize_plan(config, smallest, micro_batch_size=1)
    if footprint.frozen and not training.frozen_dtype:
        narrow = replace(footprint, frozen=footprint.frozen // (4 if plan.precision == "float64" else 2))
        changes["training.frozen_dtype: bfloat16"] = replace(smallest, footprint=narrow)
    fitting = {change: one for change, one in changes.items() if _bytes(one) <= room.each}
    if plan.device == "cuda" and (larger := _on_enough_workers(config, smallest, room)):
        fitting[f"{counted(larger.workers, 'such GPU')}, with training.sharding: {larger.sharding}"] = larger
    ways = [f"  {change} ({byte_size(_bytes(one))})" for change, one in fitting.items()]
    lines = [
        f"A worker needs about {describe(memory, smallest)}, and {has}.",
        *(["It would fit with:"] * bool(ways)),
        *ways,
    ]
    if others := [*(change for change in changes if change not in fitting), *advice]:
        lines.append(f"These {'also ' * bool(ways)}need less: {'; '.join(others)}.")
    if plan.device == "cpu":
        lines.append("To plan for GPUs that are not here, add resources.accelerator=H100 resources.workers=8.")
    return "\n".join(lines)


def _possible(config: Config) -> tuple[Sharding, ...]:
    return SHARDINGS[:-1] if config.training.reproducible else SHARDINGS


def _above(config: Config, plan: Plan) -> list[Sharding]:
    return list(_possible(config)[SHARDINGS.index(plan.sharding) + 1 :]) if plan.workers > 1 else []


def _on_enough_workers(config: Config, plan: Plan, room: Room) -> Plan | None:
    for workers in (count for count in _MORE_WORKERS if count > plan.workers):
        accumulation = accumulation_steps(plan.full_batch_size, plan.micro_batch_size, workers)
        for sharding in _possible(config):
            larger = replace(plan, workers=workers, accumulation=accumulation, sharding=sharding)
            if _bytes(larger) <= room.each:
                return larger
    return None


def describe(memory: Memory, plan: Plan) -> str:
    labels = ("weights", "gradients", "optimizer", "activations", "gathered for a moment")
    parts = ", ".join(f"{label} {byte_size(size)}" for label, size in zip(labels, memory, strict=True) if size)
    sharded = "" if plan.workers == 1 else f" and training.sharding: {plan.sharding}"
    return f"{byte_size(memory.total)} with a micro-batch of {plan.micro_batch_size:,}{sharded} ({parts})"
