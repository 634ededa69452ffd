"""The strategy for several workers: each holds the whole model, and torch's DDP all-reduces the gradients."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from orchestrator import compat
from orchestrator.engine.distributed import start_swap
from orchestrator.engine.losses import Count, LossModule
from orchestrator.engine.step_stats import SIZE
from orchestrator.engine.strategy import Strategy, UseFlags
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list

_MAX_SWAPPED_BYTES = 4 << 20  # beyond which the round trips do not count, and the copy would
_UNSENDABLE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class DDP(Strategy):
    """Shares gradients during each rank's last backward pass.

    The step's statistics are handed to autograd as the gradient of an extra parameter, so they travel inside DDP's
    all-reduce and need no collective of their own. DDP divides them by the world size, as it does the gradients, and
    that cancels when those are divided by the count.

    DDP's search for unused parameters walks the graph and takes a collective of its own, so it is off. Where one may go
    unused, the extra parameter has a second backward pass to itself instead. By then it is known which are missing, and
    it carries their flags too. If backward passes are nested, a gradient may come twice, so all are shared only then.
    """

    def wrap(self, loss: LossModule, nests_backward: bool = False) -> None:
        super().wrap(loss)
        if dist.get_backend() == "nccl":
            _check_dense(loss.model)
        self.divisor, self._has_flags = self.world.size, self.plan.find_unused_parameters
        self._shares_afterwards = nests_backward and self._has_flags
        self._trained = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._flags = UseFlags(loss.precision.weights_dtype, self.world.device)
        wrapped = _WithCarrier(loss, SIZE + len(self._trained) * self._has_flags)
        self._carrier = wrapped.carrier
        self._exclude_unsendable(wrapped)
        # On the nodes, since those also run for a gradient of None, as DDP's hooks do, which come after these.
        self._nodes = [get_gradient_edge(parameter).node for parameter in self._trained]
        for index, node in enumerate(self._nodes):
            self._hooks.enter_context(node.register_hook(partial(self._on_gradient, index)))
        self._arrived: set[int] = set()
        self._is_in_step = self._is_sharing = False
        self._steps = 0
        # `BufferSync` combines the ranks' buffers, where DDP would keep only rank 0's.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        with self._finding_views():
            self._ddp = DistributedDataParallel(wrapped, gradient_as_bucket_view=True, **no_buffer_sync)
        if self.training.gradient_compression:
            self._ddp.register_comm_hook(self._carrier, _all_reduce_as_bfloat16)
        elif self.world.size == 2 and self.world.device.type == "cpu":
            self._ddp.register_comm_hook(None, _swap_and_add)
        # A backward pass ends with its callbacks in turn. DDP's, which waits for the other ranks, comes after this.
        computed = partial(self.stopwatch.lap, "compute")
        self._carrier.register_hook(lambda _: compat.call_when_backward_ends(computed))

    def begin_step(self, micro_batches: int) -> None:
        super().begin_step(micro_batches)
        self._carrier.grad, self._steps, self._is_in_step = None, self._steps + 1, True
        if self._steps == 2:  # at whose first forward pass DDP makes new buckets, in the order that it has seen
            with self._finding_views(), self._ddp.no_sync():
                self._ddp()

    def micro_batch(self, number: int, is_last: bool) -> AbstractContextManager[object]:
        self._is_sharing = is_last and not self._shares_afterwards
        return nullcontext() if self._is_sharing else self._ddp.no_sync()

    def forward(self, batch: Any, extra: Any, is_usual: bool) -> tuple[Tensor, Count]:
        total, count = self._ddp(batch, extra, is_usual)
        return total, count

    def backward(self, total: Tensor, scale: Tensor, stats: Tensor | None) -> None:
        self._arrived.clear()
        roots = {total: scale} if total.requires_grad else {}
        if stats is not None and not self._has_flags:
            roots[self._carrier] = stats
        inputs = None if (own := self._inputs()) is None else [*own, self._carrier]
        torch.autograd.backward(list(roots), list(roots.values()), inputs=inputs)

    def reduce(self, stats: Tensor) -> Tensor:
        if self._has_flags:
            self._share_the_rest(stats)
        self._is_in_step = False
        for parameter in self._trained:
            if (gradient := parameter.grad) is not None:
                parameter.grad = gradient.detach()  # not DDP's own object, since an optimizer may rebind its `.data`
        assert self._carrier.grad is not None
        return self._carrier.grad[:SIZE]

    def has_reduced_all(self) -> bool:
        return compat.is_reduction_finished(self._ddp)

    def _exclude_unsendable(self, module: nn.Module) -> None:
        """Keep from DDP the constants that it would fail to broadcast. A sparse one is each rank's own."""
        tensors = dict(chain(module.named_buffers(), module.named_parameters()))
        sparse = [name for name, one in tensors.items() if one.layout != torch.strided and not one.requires_grad]
        rare = [name for name, one in tensors.items() if one.dtype in _UNSENDABLE and name not in sparse]
        for name in rare:
            self.world.broadcast(tensors[name])
        compat.leave_out_of_ddp(module, sparse + rare)

    def _share_the_rest(self, stats: Tensor) -> None:
        if self._shares_afterwards:
            self._ddp()
        used = [parameter.grad is not None for parameter in self._trained]
        for index in reversed(range(len(used))) if len(self._arrived) < len(used) else ():
            if index not in self._arrived:
                if self._views[index] is None and not used[index]:  # DDP makes only dense zeros itself
                    self._trained[index].grad = _no_rows(self._trained[index])
                compat.mark_ready(self._ddp, 1 + index)  # after the carrier
        torch.autograd.backward(self._carrier, torch.cat([stats, self._flags.of(used)]))
        if not all(used):
            assert self._carrier.grad is not None
            used = UseFlags.anywhere(used, self._carrier.grad[SIZE:])
            for parameter, is_used in zip(self._trained, used, strict=True):
                if not is_used:
                    parameter.grad = None

    def _on_gradient(self, index: int, *_: object) -> None:
        if not self._is_in_step:  # it is another phase's
            return
        parameter, view = self._trained[index], self._views[index]
        if self._is_sharing:
            self._arrived.add(index)
            # DDP divides a gradient that is in its bucket, and multiplies any other by 1 / size. Let all round alike.
            # It also divides a sparse one in place, whose values may be those that backward is passing on.
            if (gradient := parameter.grad) is not None and (
                gradient.is_sparse or (gradient is view and self.world.size.bit_count() > 1)
            ):
                parameter.grad = gradient.clone()
        elif view is not None and (gradient := parameter.grad) is not None and gradient is not view:
            parameter.grad = view.copy_(gradient.detach())  # or the sum would be held beside the buckets

    @contextmanager
    def _finding_views(self) -> Iterator[None]:
        """Note each gradient's place in the buckets that DDP makes in here, to which it moves those that exist."""
        self._views: list[Tensor | None] = []
        blanks = [parameter.new_zeros(()).expand(parameter.shape) for parameter in self._trained]
        for parameter, blank in zip(self._trained, blanks, strict=True):
            parameter.grad = blank
        yield
        for parameter, blank in zip(self._trained, blanks, strict=True):
            self._views.append(None if parameter.grad is blank else parameter.grad)  # a sparse one has no place
            parameter.grad = None


def _no_rows(weight: Tensor) -> Tensor:
    """The sparse gradient of an embedding in which nothing was looked up."""
    rows = torch.zeros(1, 0, dtype=torch.long, device=weight.device)
    return torch.sparse_coo_tensor(rows, weight.detach()[:0], weight.shape, check_invariants=False)


def _check_dense(model: nn.Module) -> None:
    embeddings = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag)]
    if sparse := [name or "the model" for name, one in embeddings if one.sparse and one.weight.requires_grad]:
        raise InputError(
            f"The gradient of {abbreviated_list(sparse)} is sparse, and NCCL cannot add those up across GPUs. Build it "
            "with sparse=False, and an optimizer for dense gradients, or set resources.workers to 1."
        )


class _WithCarrier(nn.Module):
    """The loss, and the parameter whose gradient carries the step's statistics."""

    def __init__(self, loss: LossModule, size: int) -> None:
        super().__init__()
        self.loss = loss
        self.carrier = nn.Parameter(torch.zeros(size, dtype=loss.precision.weights_dtype, device=loss.precision.device))

    def forward(self, *arguments: Any) -> tuple[Tensor, Count] | None:
        """The loss and its count. A call with no arguments only has DDP get ready."""
        return self.loss.forward(*arguments) if arguments else None


def _all_reduce_as_bfloat16(carrier: Tensor, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    """A DDP hook. The statistics in `carrier` are added up again on their own, since a count needs more than 8 bits."""
    whole: Tensor = bucket.buffer().div_(dist.get_world_size())
    if whole.is_sparse:
        return _all_reduce(whole).then(lambda done: done.value()[0])
    stats = [part for owner, part in zip(bucket.parameters(), bucket.gradients(), strict=True) if owner is carrier]
    exact = [_all_reduce(part.clone()) for part in stats]

    def put_back(done: Future[list[Tensor]]) -> Tensor:
        whole.copy_(done.value()[0])
        for part, added in zip(stats, exact, strict=True):
            part.copy_(added.wait()[0])
        return whole

    return _all_reduce(whole.to(torch.bfloat16)).then(put_back)


def _swap_and_add(_: None, bucket: dist.GradBucket) -> Future[Tensor]:  # type: ignore[name-defined]
    """A DDP hook for two ranks on gloo, whose all-reduce takes several round trips for what one message does."""
    own: Tensor = bucket.buffer().div_(2)
    if own.is_sparse or own.nbytes > _MAX_SWAPPED_BYTES:
        return _all_reduce(own).then(lambda done: done.value()[0])
    work = start_swap(own, torch.empty_like(own))
    added: Future[Tensor] = work.get_future().then(lambda done: own.add_(done.value()[0]))
    return added


def _all_reduce(tensor: Tensor) -> Future[list[Tensor]]:
    future: Future[list[Tensor]] = dist.all_reduce(tensor, async_op=True).get_future()
    return future
