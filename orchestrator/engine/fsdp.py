"""The strategy of `training.sharding: full`: torch's FSDP2, with sums in place of means.

Each rank holds some rows of every weight. A block's weights are gathered while it runs, and its gradient is
reduce-scattered after each micro-batch. So all ranks make as many passes, and call the same blocks in each.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from orchestrator import compat
from orchestrator.engine import sharded_model
from orchestrator.engine.distributed import Alone
from orchestrator.engine.fsdp_guards import (
    FEWER_BLOCKS,
    AccessGuard,
    OperationGuard,
    OrderGuard,
    address_of,
    lost_write,
    naming_mixed_operands,
    with_copies,
)
from orchestrator.engine.losses import Count, LossModule
from orchestrator.engine.optimizer_sharding import ByRows, OptimizerSharding
from orchestrator.engine.step_stats import SIZE
from orchestrator.engine.strategy import Assigner, Parts, Strategy, UseFlags, in_rounds
from orchestrator.errors import cannot_shard
from orchestrator.formatting import abbreviated_list
from orchestrator.shards import is_first_replica, is_sharded, local, sharded_like
from orchestrator.storage.paths import StoragePath
from orchestrator.store.weights import Weights, as_state_dict
from orchestrator.tasks.blocks import blocks_of
from orchestrator.tasks.loading import LoadedTask

Value = TypeVar("Value")

_FILLS_IN_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # from torch 2.13
_SHARDS_INTEGERS = torch.__version__ >= "2.13"
_WATCHED_EVERY = 32  # steps. A watched pass calls Python for each operation
_ROOT = "the model"


class FSDP(Strategy):
    is_sharded = True

    def build_model(self, loaded: LoadedTask, alone: Alone) -> nn.Module:
        self._model = model = sharded_model.build_on_rank_zero(loaded, self.world, alone)
        self._root, self._mesh, self._order = _Root(model), self._make_mesh(), OrderGuard()
        self._is_own_task, self._is_in_forward = not loaded.is_built_in, False
        self._guard: OperationGuard | None = None
        self._watches_next = False
        self._gathered: dict[Tensor, Tensor] = {}
        self._gradient_hooks: dict[Tensor, list[Callable[[Any], Any]]] = defaultdict(list)
        self._hooked: set[Tensor] = set()
        names = {module: name for name, module in model.named_modules()}
        self._units = {block: names[block] for block in blocks_of(loaded.task, model)}
        self._units[self._root] = _ROOT
        self._places: dict[nn.Module, list[tuple[str, nn.Module, str, Tensor]]] = {}
        sharded_model.shard(model, list(self._units), self.world, self._shard)
        self._find_places()
        return model

    def prepare_model(self, model: nn.Module) -> None:
        pass

    def shard_optimizers(self, model: nn.Module) -> OptimizerSharding:
        return ByRows(self.world, model, self._mesh)

    def _make_mesh(self) -> DeviceMesh:
        kind = self.world.device.type
        if self.plan.shards_within_nodes and (nodes := self.world.equal_nodes()):
            return DeviceMesh(kind, nodes, mesh_dim_names=("replicas", "shards"))
        return DeviceMesh.from_group(cast(Any, dist.group.WORLD), kind)

    def _shard(self, unit: Any) -> None:
        # FSDP's own hooks come before the first of these, and after the second.
        unit.register_forward_pre_hook(torch.compiler.disable(self._before_unit), prepend=True)
        unit.register_forward_hook(torch.compiler.disable(self._after_unit))
        whole = set(filter(sharded_model.stays_whole, unit.parameters()))
        integers = {one for one in unit.parameters() if one not in whole and not one.is_floating_point()}
        if integers and not _SHARDS_INTEGERS:
            raise cannot_shard(f"there are integers in {self._names(integers)}, as in QLoRA", "Upgrade torch to 2.13")
        fully_shard(unit, mesh=self._mesh, ignored_params=whole)
        if any(is_sharded(one) for one in self._own_parameters(unit).values()):
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_all_gather(_Collective(partial(self._all_gather, self._units[unit])))
            unit.set_custom_reduce_scatter(_Collective(partial(self._reduce_scatter, unit)))
            if _FILLS_IN_UNUSED:  # or ranks that use other parameters would add up other gradients
                unit.set_reduce_scatter_unused_params(True, recurse=False)

    def _own_parameters(self, unit: nn.Module) -> dict[str, nn.Parameter]:
        """By their names in the model. The root's are those of no block."""
        if unit is not self._root:
            return dict(unit.named_parameters(self._units[unit]))
        of_blocks = set(chain(*(block.parameters() for block in self._units if block is not unit)))
        return {name: one for name, one in self._model.named_parameters() if one not in of_blocks}

    def _find_places(self) -> None:
        for unit in self._units:
            own = {name: one for name, one in self._own_parameters(unit).items() if is_sharded(one)}
            owners = {name: name.rpartition(".") for name in own}
            self._places[unit] = [
                (name, self._model.get_submodule(owners[name][0]), owners[name][2], one) for name, one in own.items()
            ]

    def wrap(self, loss: LossModule, nests_backward: bool = False) -> None:
        super().wrap(loss)
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._flags, self._steps = UseFlags(loss.precision.weights_dtype, self.world.device), 0
        self._requires_grad: list[bool] = []

    def assign(self, assigner: Assigner) -> Parts:
        return in_rounds(assigner, self.world)

    def begin_step(self, micro_batches: int) -> None:
        super().begin_step(micro_batches)
        self._used: set[Tensor] = set()
        self._steps += 1
        step = self.world.heartbeat.step
        self._watches_next = self._steps == 1 or step % _WATCHED_EVERY == 0 or step == self.plan.total_steps
        if self._watches_next or self._steps == 2:
            sharded_model.check_no_gradient_hooks(self._model)
        if (now := [parameter.requires_grad for parameter in self._parameters]) != self._requires_grad:
            self._requires_grad = now
            self._order.forget()
            for parameter in self._gathered:
                self._follow(parameter)

    @contextmanager
    def micro_batch(self, number: int, is_last: bool) -> Iterator[None]:
        if self._mesh.ndim > 1:
            cast(Any, self._root).set_requires_all_reduce(is_last)
        self._used_in_pass: set[Tensor] = set()
        with self._pass("training"):
            yield
        self._used |= self._used_in_pass
        if self._is_own_task or not _FILLS_IN_UNUSED:
            self._check_all_reduced()

    def forward(self, batch: Any, extra: Any, is_usual: bool) -> tuple[Tensor, Count]:
        # Compiled code is not run under a dispatch mode, and would then draw other dropout masks.
        return self._call(partial(self.loss.forward, batch, extra, is_usual), may_watch=not self.training.compile)

    def evaluate(self, function: Callable[[], Value]) -> Value:
        with self._pass("evaluation"):
            return self._call(function)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._order.forget()
        self._watches_next = True
        yield
        self._order.forget()  # FSDP's next backward pass may gather what only this has called

    @contextmanager
    def _pass(self, kind: str) -> Iterator[None]:
        self._order.begin_pass(kind)
        with naming_mixed_operands("loss() uses a block's weight outside the call of that block", FEWER_BLOCKS):
            yield
        self._order.end_pass()
        cast(Any, self._root).reshard()  # which only a backward pass would, so that it would miss new weights

    def _call(self, function: Callable[[], Value], may_watch: bool = True) -> Value:
        if may_watch and self._watches_next and self._is_own_task:
            self._guard = OperationGuard(self._model, is_in_loss=True)
        self._is_in_forward, self._watches_next = True, False
        with self._guard or nullcontext():
            returned: Value = self._root(function)
        self._guard, self._is_in_forward = None, False
        return returned

    @contextmanager
    def outside_loss(self) -> Iterator[None]:
        where, way_out = "the task's code combines a weight with a whole tensor", "Make that tensor from the weight"
        with naming_mixed_operands(where, f"{way_out}, as clone() does"), ExitStack() as guards:
            if self._is_own_task:
                guards.enter_context(OperationGuard(self._model, is_in_loss=False))
                guards.enter_context(AccessGuard())
            yield

    def _before_unit(self, unit: nn.Module, _: object) -> None:
        places = self._places[unit]
        if places and places[0][3] not in self._gathered:  # FSDP keeps the same objects from pass to pass
            for _name, owner, attribute, parameter in places:
                self._gathered[parameter] = getattr(owner, attribute)
                self._follow(parameter)
        if self._guard:
            self._guard.gathered |= {address_of(self._gathered[one]): name for name, *_, one in places}

    def _after_unit(self, unit: nn.Module, _: object, output: Any) -> Any:
        for name, *_, parameter in self._places[unit] if self._guard else ():
            if cast(OperationGuard, self._guard).gathered.pop(address_of(self._gathered[parameter]), None) is None:
                raise lost_write(name)

        def is_copied(tensor: Tensor) -> bool:
            # FSDP gathers again when an output's gradient comes. That hook is lost if a view is changed in place, and
            # comes too late for a side result that the block has made after its output, such as a router's loss.
            if tensor.requires_grad or tensor.layout != torch.strided:
                return tensor.requires_grad
            address = address_of(tensor)  # a weight's memory is about to be freed
            return any(address == address_of(self._gathered[one]) for *_, one in self._places[unit])

        return with_copies(output, self._units[unit], is_copied)

    def _follow(self, parameter: Tensor) -> None:
        """Have the gathered form of a parameter train when it does, and tell of its gradients."""
        gathered = self._gathered[parameter].requires_grad_(parameter.requires_grad)
        if parameter.requires_grad and parameter not in self._hooked:
            self._hooked.add(parameter)
            gathered.register_hook(partial(self._on_gradient, parameter))

    def _on_gradient(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None:
            self._used_in_pass.add(parameter)
        for hook in self._gradient_hooks.get(parameter, ()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    @contextmanager
    def hooking(self, parameter: Tensor, hook: Callable[[Any], Any]) -> Iterator[None]:
        self._gradient_hooks[parameter].append(hook)
        with nullcontext() if is_sharded(parameter) else super().hooking(parameter, hook):
            yield
        self._gradient_hooks[parameter].remove(hook)

    def _check_all_reduced(self) -> None:
        if late := {one for one, gathered in self._gathered.items() if gathered.grad is not None}:
            raise cannot_shard(f"{self._names(late)} gets a gradient after its block's backward pass", FEWER_BLOCKS)
        self._check_all_used(self._gathered)

    def _check_all_used(self, parameters: Iterable[Tensor]) -> None:
        """An older torch leaves an unused parameter out of what it sends, which then differs between the ranks."""
        if _FILLS_IN_UNUSED:
            return
        if unused := {one for one in parameters if one.requires_grad and one not in self._used_in_pass}:
            raise cannot_shard(f"a micro-batch does not use {self._names(unused)}", "Upgrade torch to 2.13")

    def _names(self, parameters: set[Tensor]) -> str:
        return abbreviated_list([name for name, one in self._model.named_parameters() if one in parameters], 3)

    def _all_gather(self, block: str, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool) -> Any:
        if self._is_in_forward and compat.backward_pass_id() > 0:
            raise cannot_shard(f"loss() takes a gradient through {block} itself", FEWER_BLOCKS)
        self._order.note("gathers", block)
        if output_tensor.is_cuda:
            return compat.all_gather_in_place(output_tensor, input_tensor, group, async_op)
        # gloo's own collectives make copies of the whole.
        parts = enumerate(output_tensor.chunk(group.size()))
        _wait([dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in parts])
        return None

    def _reduce_scatter(self, unit: Any, output_tensor: Tensor, input_tensor: Tensor, group: Any, **_: object) -> None:
        block = self._units[unit]
        if self._is_in_forward:
            raise cannot_shard(f"loss() takes a gradient through {block} itself", FEWER_BLOCKS)
        self._check_all_used(parameter for *_, parameter in self._places[unit])
        self._order.note("reduces the gradient of", block)
        sent = input_tensor.bfloat16() if self.training.gradient_compression else input_tensor
        total = output_tensor if sent is input_tensor else sent.new_empty(output_tensor.shape)
        if sent.is_cuda:
            compat.reduce_scatter(total, sent, group)
        else:
            _reduce_scatter_by_swaps(total, sent, group)
        if total is not output_tensor:
            output_tensor.copy_(total)

    def reduce(self, stats: Tensor) -> Tensor:
        """The flags of the used parameters travel with the statistics. FSDP has summed zeros for the others."""
        used = [one in self._used if is_sharded(one) else one.grad is not None for one in self._trained]
        self.stopwatch.lap("compute")
        added = self.world.all_reduce(torch.cat([stats, self._flags.of(used)]))
        for parameter, is_used in zip(self._trained, UseFlags.anywhere(used, added[SIZE:]), strict=True):
            if not is_used:
                parameter.grad = None
            elif not is_sharded(parameter):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.world.all_reduce(own)
        return added[:SIZE]

    def own_share(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        counts_shards, counts_whole = is_first_replica(self._mesh), self.world.is_rank_zero
        return [local(one) for one in tensors if (counts_shards if is_sharded(one) else counts_whole)]

    def add_shares(self, own: Tensor) -> Tensor:
        return self.world.all_reduce(own)

    def grad_norm(self, gradients: list[Tensor]) -> Tensor:
        own = [one for one in self.own_share(gradients) if one.numel()]
        zero = torch.zeros((), dtype=self.loss.precision.weights_dtype, device=self.world.device)
        return self.add_shares(super().grad_norm(own).square() if own else zero).sqrt()

    def are_finite(self, gradients: list[Tensor]) -> bool:
        return not self.world.any(not super().are_finite(self.own_share(gradients)))

    def load_from_rank_zero(self, model: nn.Module, weights: Weights, source: StoragePath) -> None:
        state, world, own = model.state_dict(), self.world, {}
        sent = world.broadcast_object({key: None if is_sharded(state[key]) else one for key, one in weights.items()})
        for key, value in sent.items():
            if is_sharded(like := state[key]):
                whole = torch.empty(like.shape, dtype=like.dtype, device=world.device)
                value = sharded_like(like, world.broadcast(whole.copy_(weights[key]) if world.is_rank_zero else whole))
            own[key] = value
        model.load_state_dict(as_state_dict(model, own), strict=False)


class _Root(nn.Module):
    """The unit of all weights outside the blocks. They are gathered around the loss, whichever methods that calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _Collective:
    """A function in the form that FSDP takes for a collective of one's own."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**arguments)


def _reduce_scatter_by_swaps(total: Tensor, whole: Tensor, group: Any) -> None:
    """In each round a rank sends one part and receives one. gloo's own reduce-scatter is an all-reduce of a copy."""
    rank, size = group.rank(), group.size()
    parts = whole.chunk(size)
    for distance in range(1, size):
        to, source = (rank + distance) % size, (rank - distance) % size
        received, sent = ([len(total) * (other == peer) for other in range(size)] for peer in (source, to))
        dist.all_to_all_single(total, parts[to], received, sent, group)
        if distance < size - 1:
            parts[rank].add_(total)
    total.add_(parts[rank])


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
