"""The strategy for several workers: each holds the whole model, and torch's DDP all-reduces the gradients."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from orchestrator import compat
from orchestrator.engine.losses import Count, LossModule
from orchestrator.engine.step_stats import SIZE
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list


class DDP(Strategy):
    """Shares gradients during each rank's last backward pass.

    The step's statistics are handed to autograd as the gradient of an extra parameter, so they travel inside DDP's
    all-reduce and need no collective of their own. DDP divides them by the world size, as it does the gradients, and
    that cancels when those are divided by the count.

    DDP's search for unused parameters misses those of a nested backward pass. The gradients are then shared afterwards,
    in a backward pass of the extra parameter alone.
    """

    def wrap(self, loss: LossModule, nests_backward: bool = False) -> None:
        super().wrap(loss)
        if dist.get_backend() == "nccl":
            _check_dense(loss.model)
        self.divisor, searches = self.world.size, self.plan.find_unused_parameters
        self._shares_afterwards = nests_backward and searches
        wrapped = _WithCarrier(loss, searches)
        self._carrier = wrapped.carrier
        if sparse := [name for name, buffer in wrapped.named_buffers() if buffer.layout != torch.strided]:
            compat.leave_out_of_ddp(wrapped, sparse)
        # `BufferSync` combines the ranks' buffers, where DDP would keep only rank 0's.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._ddp = DistributedDataParallel(
            wrapped, find_unused_parameters=searches, gradient_as_bucket_view=True, **no_buffer_sync
        )
        if self.training.gradient_compression:
            self._ddp.register_comm_hook(self._carrier, _all_reduce_as_bfloat16)
        # A backward pass ends with its callbacks in turn. DDP's, which waits for the other ranks, comes after this.
        computed = partial(self.stopwatch.lap, "compute")
        self._carrier.register_hook(lambda _: compat.call_when_backward_ends(computed))

    def zero_grad(self) -> None:
        super().zero_grad()
        self._carrier.grad = None

    def micro_batch(self, number: int, is_last: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_last and not self._shares_afterwards else self._ddp.no_sync()

    def forward(self, batch: Any, weights: Mapping[str, Tensor] | None, is_usual: bool) -> tuple[Tensor, Count]:
        total, count, self._carrier_output = self._ddp(batch, weights, is_usual)
        return total, count

    def backward(self, total: Tensor, scale: Tensor, stats: Tensor | None) -> None:
        roots = {total: scale} if total.requires_grad else {}
        if stats is not None and not self._shares_afterwards:
            roots[self._carrier_output] = stats
        del self._carrier_output  # or it would keep the graph alive
        torch.autograd.backward(list(roots), list(roots.values()))

    def reduce(self, stats: Tensor) -> Tensor:
        if self._shares_afterwards:
            self._ddp().backward(stats)
        assert self._carrier.grad is not None
        return self._carrier.grad

    def has_reduced_all(self) -> bool:
        return compat.is_reduction_finished(self._ddp)


def _check_dense(model: nn.Module) -> None:
    embeddings = [(name, one) for name, one in model.named_modules() if isinstance(one, nn.Embedding | nn.EmbeddingBag)]
    if sparse := [name or "the model" for name, one in embeddings if one.sparse and one.weight.requires_grad]:
        raise InputError(
            f"The gradient of {abbreviated_list(sparse)} is sparse, and NCCL cannot add those up across GPUs. Build it "
            "with sparse=False, and an optimizer for dense gradients, or set resources.workers to 1."
        )


class _WithCarrier(nn.Module):
    """The loss, and the parameter whose gradient carries the step's statistics."""

    def __init__(self, loss: LossModule, is_searched: bool) -> None:
        super().__init__()
        self.loss, self._is_searched = loss, is_searched
        self.carrier = nn.Parameter(torch.zeros(SIZE, dtype=loss.precision.weights_dtype, device=loss.precision.device))

    def forward(self, *arguments: Any) -> tuple[Tensor, Count, Tensor] | Tensor:
        """The loss, its count and the carrier. With no arguments for the loss, the carrier alone."""
        returned = self.loss.forward(*arguments) if arguments else None
        # DDP looks for used parameters from the outputs' graph, in which a bare parameter would be missing.
        carrier = self.carrier.view(-1) if self._is_searched else self.carrier
        return carrier if returned is None else (*returned, carrier)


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


def _all_reduce(tensor: Tensor) -> Future[list[Tensor]]:
    future: Future[list[Tensor]] = dist.all_reduce(tensor, async_op=True).get_future()
    return future
