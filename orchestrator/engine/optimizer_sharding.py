"""Which rank holds which part of the optimizers' state, and how the ranks step together.

An optimizer always lists the model's own parameters, so its `state_dict` numbers them alike under any sharding.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from orchestrator import compat
from orchestrator.data.seeding import preserve_rng_state, seed_from
from orchestrator.engine.distributed import World, checksum
from orchestrator.errors import cannot_shard
from orchestrator.formatting import abbreviated_list
from orchestrator.shards import Shard, as_bytes, is_first_replica, is_sharded, local, own_rows, shard_of
from orchestrator.store.tensor_files import StoredTensor

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop, optim.ASGD),
)
"""The optimizers that treat each number by itself, and so can step a shard."""

_TENSOR_BY_TENSOR = (*ELEMENTWISE, optim.Muon, optim.Adafactor)
_SENT_ALONE_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20
_TRIAL_STEPS, _TRIAL_SIDE = 5, 4
_ONLY_A_PART = (
    "The task's code reads the optimizer's state, of which each worker has only a part under training.sharding. What "
    "it works out from that depends on the workers."
)


def parameters_in(optimizer: Optimizer) -> list[Any]:
    """In the order in which `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OptimizerSharding:
    """No sharding: every rank holds all state, and steps every parameter."""

    is_sharded = False

    def __init__(self, world: World) -> None:
        self._world = world

    def check(self, optimizer: Optimizer, warn: Callable[[str], None]) -> None:
        """Refuse an optimizer that would step otherwise than if it were whole."""

    def adopt(self, optimizer: Optimizer) -> None:
        """Leave a new optimizer, or one with new parameters, only this rank's state."""

    def run(self, optimizer: Optimizer, method: Callable[[], object], is_step: bool = True) -> None:
        """Call a method of the optimizer that changes the weights. Every rank calls this."""
        method()

    def to_save(self, optimizer: Optimizer) -> dict[str, Any]:
        """Its `state_dict`, with a `Shard` for each tensor that is not on every rank. Every rank calls this."""
        return optimizer.state_dict()

    @contextmanager
    def watching(self, optimizers: Sequence[Optimizer], warn: Callable[[str], None]) -> Iterator[None]:
        """The context of the task's hooks, in which reading an optimizer's state warns if that is only a part."""
        states = {optimizer: optimizer.state for optimizer in optimizers if self.is_sharded}
        for optimizer, state in states.items():
            optimizer.state = _WatchedState(state, warn)
        yield
        for optimizer, state in states.items():
            now, optimizer.state = dict.items(optimizer.state), state
            state.clear()
            state.update(now)

    def to_load(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        """This rank's part of a stored `state_dict`. Only that is read."""
        if not isinstance(members := state.get("state"), dict):
            return state
        parameters, own = dict(enumerate(parameters_in(optimizer))), {}
        for number, member in members.items():
            if number not in parameters:
                own[number] = member
            elif self._holds_state_of(optimizer, parameter := parameters[number]):
                read = partial(self._read, optimizer, parameter)
                own[number] = compat.map_leaves((Tensor, StoredTensor), read, member)
        return state | {"state": own}

    def _holds_state_of(self, optimizer: Optimizer, parameter: Any) -> bool:
        return True

    def _read(self, optimizer: Optimizer, parameter: Any, value: Tensor | StoredTensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return value.read().to(parameter.device) if value.ndim else value.read()


class _WatchedState(defaultdict[Tensor, Any]):
    def __init__(self, state: Mapping[Tensor, Any], warn: Callable[[str], None]) -> None:
        super().__init__(dict, state)
        self._warn = partial(warn, _ONLY_A_PART)

    def __getitem__(self, parameter: Tensor) -> Any:
        self._warn()
        return super().__getitem__(parameter)

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "items", "values"):
            self._warn()
        return super().__getattribute__(name)


class ByOwner(OptimizerSharding):
    """ZeRO-1: each parameter has an owner, which alone holds its state, steps it, and sends it to the others."""

    is_sharded = True

    def __init__(self, world: World, model: nn.Module, group: Any = None) -> None:
        """`group` has the ranks among which the state is divided, if not all."""
        super().__init__(world)
        self._model, self._group = model, group
        self._rank, self._loads = dist.get_rank(group), [0] * dist.get_world_size(group)
        self._owners: dict[Tensor, int] = {}
        self._has_stepped = False

    def check(self, optimizer: Optimizer, warn: Callable[[str], None]) -> None:
        name = type(optimizer).__name__
        if compat.has_step_hooks(optimizer):
            raise cannot_shard(f"a hook on the step of {name} would see only some gradients", instead="none")
        if type(optimizer) in _TENSOR_BY_TENSOR:
            return
        try:
            problem = _why_inseparable(optimizer, self._world.device)
        except Exception as error:  # an optimizer may count on its own parameters' shapes in any way
            warn(
                f"{name} could not be tried on small tensors ({error}). If its step for one parameter reads the "
                "others, as a global norm does, training.sharding changes the result."
            )
        else:
            if problem:
                raise cannot_shard(f"{name} {problem}", "Choose another optimizer", instead="none")

    def adopt(self, optimizer: Optimizer) -> None:
        new = [one for one in parameters_in(optimizer) if one not in self._owners and self._has_owner(optimizer, one)]
        for parameter in sorted(new, key=lambda one: (not one.requires_grad, -one.numel())):
            self._owners[parameter] = owner = self._loads.index(min(self._loads))
            self._loads[owner] += parameter.numel()
        for parameter in parameters_in(optimizer):
            if not self._holds_state_of(optimizer, parameter):
                optimizer.state.pop(parameter, None)

    def run(self, optimizer: Optimizer, method: Callable[[], object], is_step: bool = True) -> None:
        moved = _moved_by(optimizer, is_step)
        if is_step and not self._has_stepped:
            self._has_stepped = True
            self._check_same_everywhere(moved)
        with _stepping(optimizer, {one: one for one in moved if self._owners[one] == self._rank}):
            method()
        self._send_from_owners(moved)

    def to_save(self, optimizer: Optimizer) -> dict[str, Any]:
        self.adopt(optimizer)  # since the task's code makes an empty state by looking one up
        parameters, state = dict(enumerate(parameters_in(optimizer))), optimizer.state_dict()
        owned = [n for n in state["state"] if n in parameters and self._has_owner(optimizer, parameters[n])]

        def as_shards(has_values: bool) -> dict[int, Any]:
            members = {number: state["state"][number] for number in owned}
            return dict(
                compat.map_leaves(Tensor, lambda one: Shard(one if has_values else None, 0, (*one.shape,)), members)
            )

        members = {number: one for part in self._world.gather(as_shards(False)) for number, one in part.items()}
        members = state["state"] | members | as_shards(self._saves_what_it_owns)
        return state | {"state": members}

    @property
    def _saves_what_it_owns(self) -> bool:
        return True

    def _has_owner(self, optimizer: Optimizer, parameter: Any) -> bool:
        return True

    def _holds_state_of(self, optimizer: Optimizer, parameter: Any) -> bool:
        return not self._has_owner(optimizer, parameter) or self._owners[parameter] == self._rank

    def _check_same_everywhere(self, parameters: list[Tensor]) -> None:
        """The owners' copies are about to hide any difference, which a later comparison would have found."""
        first, *others = self._world.all_gather_object(list(map(checksum, parameters)))
        differing = {one for other in others for one, a, b in zip(parameters, first, other, strict=True) if a != b}
        if names := [name for name, parameter in self._model.named_parameters() if parameter in differing]:
            cause = f"the forward pass changes {abbreviated_list(names, 3)}, and otherwise on each worker"
            raise cannot_shard(cause, "Make that change in after_step", instead="none")

    @torch.no_grad()
    def _send_from_owners(self, parameters: list[Tensor]) -> None:
        """A large one is sent in place. Small ones share a buffer, since each message has its latency."""
        direct, packed = [], []
        for (owner, _), same in groupby(sorted(parameters, key=self._kind), key=self._kind):
            small: list[list[Tensor]] = [[]]
            for parameter in same:
                if parameter.nbytes >= _SENT_ALONE_BYTES and parameter.is_contiguous():
                    direct.append(dist.broadcast(as_bytes(parameter.detach()), owner, async_op=True))
                elif len(small[-1]) * _SENT_ALONE_BYTES < _BUCKET_BYTES:
                    small[-1].append(parameter)
                else:
                    small.append([parameter])
            for bucket in filter(None, small):
                flat = bucket[0].new_empty(sum(map(Tensor.numel, bucket)))
                parts = [
                    part.view(one.shape)
                    for part, one in zip(flat.split([*map(Tensor.numel, bucket)]), bucket, strict=True)
                ]
                if owner == self._rank:
                    compat.copy_all(parts, bucket)
                work = dist.broadcast(as_bytes(flat), owner, async_op=True)
                packed.append((work, [] if owner == self._rank else bucket, parts))
                if len(packed) > len(self._loads):  # so that few buffers are held at once
                    _unpack(*packed.pop(0))
        for one in packed:
            _unpack(*one)
        for work in direct:
            work.wait()

    def _kind(self, parameter: Tensor) -> tuple[int, str]:
        return self._owners[parameter], str(parameter.dtype)


def _unpack(work: dist.Work, targets: list[Tensor], parts: list[Tensor]) -> None:
    work.wait()
    if targets:
        compat.copy_all(targets, parts)


class ByRows(ByOwner):
    """Under FSDP. An elementwise optimizer steps each rank's rows. For any other, an owner steps the whole tensor."""

    def __init__(self, world: World, model: nn.Module, mesh: Any) -> None:
        super().__init__(world, model, mesh.get_group(mesh.ndim - 1))
        self._mesh = mesh

    def check(self, optimizer: Optimizer, warn: Callable[[str], None]) -> None:
        parameters, own = set(map(id, parameters_in(optimizer))), (optimizer.param_groups, optimizer.state)
        if names := [name for name, value in vars(optimizer).items() if _refers_to(value, parameters, own)]:
            cause = f"{type(optimizer).__name__}.{names[0]} refers to parameters, and it would step copies of them"
            raise cannot_shard(cause, "Keep what it needs of each in param_groups or state")
        super().check(optimizer, warn)

    def adopt(self, optimizer: Optimizer) -> None:
        for parameter, state in optimizer.state.items():  # as the constructor has made it, or we have
            take = (lambda one: one.full_tensor()) if self._has_owner(optimizer, parameter) else local
            state |= {key: take(value) for key, value in state.items() if is_sharded(value)}
        super().adopt(optimizer)

    def run(self, optimizer: Optimizer, method: Callable[[], object], is_step: bool = True) -> None:
        moved, plain = _moved_by(optimizer, is_step), {}
        for parameter in moved:
            if not self._has_owner(optimizer, parameter):
                plain[parameter] = _rows_of(parameter)
            elif (whole := self._whole_on_owner(parameter, is_step)) is not None:
                plain[parameter] = whole
        with _stepping(optimizer, plain):
            method()
        for parameter in moved:
            if self._has_owner(optimizer, parameter):
                self._scatter(plain.pop(parameter, None), parameter)

    def to_save(self, optimizer: Optimizer) -> dict[str, Any]:
        if type(optimizer) not in ELEMENTWISE:
            return super().to_save(optimizer)
        parameters, state, members = parameters_in(optimizer), optimizer.state_dict(), {}
        for number, member in state["state"].items():
            has_rows = [
                key for key, one in member.items() if getattr(one, "ndim", 0) and is_sharded(parameters[number])
            ]
            members[number] = member | {key: shard_of(parameters[number], member[key]) for key in has_rows}
        return state | {"state": members}

    @property
    def _saves_what_it_owns(self) -> bool:
        return is_first_replica(self._mesh)

    def _has_owner(self, optimizer: Optimizer, parameter: Any) -> bool:
        return type(optimizer) not in ELEMENTWISE and is_sharded(parameter)

    def _read(self, optimizer: Optimizer, parameter: Any, value: Tensor | StoredTensor) -> Tensor:
        if type(optimizer) in ELEMENTWISE and is_sharded(parameter) and value.ndim:
            return value[own_rows(self._mesh, len(value))].to(parameter.device, copy=isinstance(value, Tensor))
        return super()._read(optimizer, parameter, value)

    @torch.no_grad()
    def _whole_on_owner(self, parameter: Any, with_gradient: bool) -> Tensor | None:
        whole = nn.Parameter(parameter.full_tensor())
        vars(whole).update(vars(parameter))
        whole.grad = parameter.grad.full_tensor() if with_gradient else None
        return whole if self._owners[parameter] == self._rank else None

    @torch.no_grad()
    def _scatter(self, whole: Tensor | None, parameter: Tensor) -> None:
        rows = local(parameter)
        sent = rows.new_empty(parameter.shape) if whole is None else whole.detach().contiguous()
        dist.broadcast(sent, group=self._group, group_src=self._owners[parameter])
        rows.copy_(sent[own_rows(self._mesh, len(sent))])


def _refers_to(value: Any, ids: set[int], passed_over: Sequence[object], depth: int = 4) -> bool:
    if id(value) in ids or (type(value) is int and value in ids):
        return True
    if not depth or isinstance(value, Tensor | type) or any(value is one for one in passed_over):
        return False
    members = value if isinstance(value, dict | list | tuple | set) else getattr(value, "__dict__", {})
    members = [*members, *members.values()] if isinstance(members, dict) else members
    return any(_refers_to(member, ids, passed_over, depth - 1) for member in members)


def _rows_of(parameter: Tensor) -> Tensor:
    rows = local(parameter).detach()
    rows.grad = None if parameter.grad is None else local(parameter.grad)
    return rows


def _moved_by(optimizer: Optimizer, is_step: bool) -> list[Tensor]:
    """The parameters that a step may change, or a change between training and evaluation."""
    return [one for one in parameters_in(optimizer) if (one.grad is not None if is_step else one.requires_grad)]


@contextmanager
def _stepping(optimizer: Optimizer, others: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Leave the optimizer only some of its parameters, with these tensors in their places."""
    lists = [(group["params"], list(group["params"])) for group in optimizer.param_groups]

    def rename(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        optimizer.state.update({new: optimizer.state.pop(old) for old, new in pairs if old in optimizer.state})

    for members, own in lists:
        members[:] = [others[parameter] for parameter in own if parameter in others]
    rename(others.items())
    yield
    rename((other, parameter) for parameter, other in others.items())
    for members, own in lists:
        members[:] = own


def _why_inseparable(optimizer: Optimizer, device: torch.device) -> str | None:
    """Step small copies of the parameters together, and in two halves. Return what shows that it matters."""
    if optimizer.state_dict().keys() - {"state", "param_groups"}:
        return "keeps state outside its parameters' own"
    collectives = compat.collectives_entered()
    with preserve_rng_state():
        together, *halves = (
            _trial(optimizer, part, device) for part in (slice(None), slice(0, None, 2), slice(1, None, 2))
        )
    if compat.collectives_entered() != collectives:
        return "talks to the other workers itself"
    weights, settings = together
    for half, its_settings in filter(lambda trial: trial[0], halves):
        if its_settings != settings or not all(torch.equal(weights[number], one) for number, one in half.items()):
            return "steps a parameter by what it sees of the others, or at random"
    return None


def _trial(optimizer: Optimizer, stepped: slice, device: torch.device) -> tuple[dict[int, Tensor], str]:
    """The weights after a few steps in which only some have gradients, and what the groups then hold."""

    def small(like: Tensor, *seed: int) -> Tensor:
        seed_from("optimizer trial", *seed)
        return torch.randn([min(side, _TRIAL_SIDE) for side in like.shape]).to(device, like.dtype)

    parameters = parameters_in(optimizer)
    copies = [nn.Parameter(small(one, number), one.requires_grad) for number, one in enumerate(parameters)]
    memo: dict[int, Any] = {id(one): its_copy for one, its_copy in zip(parameters, copies, strict=True)}
    for parameter, its_copy in zip(parameters, copies, strict=True):
        of_its_shape = [
            one for one in compat.tensors_in(optimizer.state.get(parameter)) if one.shape == parameter.shape
        ]
        memo |= {id(one): torch.zeros_like(its_copy, dtype=one.dtype) for one in of_its_shape}
    memo[id(optimizer)] = trial = object.__new__(type(optimizer))
    vars(trial).update(copy.deepcopy({name: one for name, one in vars(optimizer).items() if name != "step"}, memo))
    trained: dict[int, Tensor] = dict(
        [(number, one) for number, one in enumerate(copies) if one.requires_grad][stepped]
    )
    for step in range(_TRIAL_STEPS if trained else 0):
        for number, parameter in trained.items():
            parameter.grad = 10 * (small(parameter, number, step) + 1)  # large enough to be clipped
        seed_from("optimizer trial", step, device=device)
        with _stepping(trial, {one: one for one in trained.values()}):
            trial.step()
    return trained, repr([{key: one for key, one in group.items() if key != "params"} for group in trial.param_groups])
