"""The strategy of `training.reproducible`: gradients are added in micro-batch order, whatever the number of workers.

Micro-batches are dealt in rounds, one to each rank. In a round an all-to-all sends slice j of every rank's gradient to
rank j, which adds them to its total one after another. After the last round an all-gather gives every rank all totals.
So each number is ((g0 + g1) + g2) + …, as in a loop that accumulates on one device.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator import compat
from orchestrator.engine.buckets import Bucket, FlatGradients
from orchestrator.engine.buffers import stored_buffers
from orchestrator.engine.distributed import start_swap
from orchestrator.engine.losses import Count, LossModule
from orchestrator.engine.reproducibility import ForwardGuard
from orchestrator.engine.step_stats import SIZE
from orchestrator.engine.strategy import Assigner, Parts, Strategy, UseFlags, in_rounds
from orchestrator.errors import not_reproducible
from orchestrator.maths.batching import ceil_divide

_IN_FLIGHT = 2  # buckets; one travels while the next is filled


class _Exchange(NamedTuple):
    """A bucket of one round that is on its way."""

    bucket: Bucket
    round: int
    received: Tensor
    work: dist.Work | None


class OrderedSum(Strategy):
    """Sends each bucket as soon as the backward pass has filled it, and frees its gradients.

    The step's statistics and the flags of used parameters are the end of the last bucket, so they are added in the same
    order. One worker takes the same path, since a norm may round otherwise on memory that is aligned otherwise.
    """

    is_ordered = True

    def wrap(self, loss: LossModule, nests_backward: bool = False) -> None:
        super().wrap(loss)
        world, dtype = self.world, loss.precision.weights_dtype
        self._guard, self._flags = ForwardGuard(loss.model), UseFlags(dtype, world.device)
        trained = {name: parameter for name, parameter in loss.model.named_parameters() if parameter.requires_grad}
        self._names, self._tensors = list(trained), list(trained.values())
        for tensor in chain(self._parameters, stored_buffers(loss.model).values()) if world.size > 1 else ():
            if tensor.layout == torch.strided:  # as DDP does, for a model() that seeds by the rank
                world.broadcast(tensor)
        tail = torch.empty(SIZE + len(self._tensors), dtype=dtype, device=world.device)
        self._gradients = FlatGradients([*self._tensors, tail], world.size)
        size = max(bucket.total.nbytes for bucket in self._gradients.buckets)
        self._staging = torch.zeros(_IN_FLIGHT, min(world.size, 2), size, dtype=torch.uint8, device=world.device)
        self._exchanges: deque[_Exchange] = deque()
        self._gathers: list[dist.Work] = []
        self._arrived: dict[int, None] = {}
        self._has_learnt_order = self._is_in_backward = False
        self._first_order: list[int] | None = None
        # A nested backward pass may add to a gradient again, so then nothing is sent before the outer one has ended.
        for index, parameter in enumerate(() if nests_backward else self._tensors):
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index)))

    def assign(self, assigner: Assigner) -> Parts:
        return in_rounds(assigner, self.world)

    def begin_step(self, micro_batches: int) -> None:
        super().begin_step(micro_batches)
        self._guard.begin_step()
        if self._first_order is not None and not self._has_learnt_order:
            self._gradients.arrange(self.world.broadcast_object(self._first_order))
            self._has_learnt_order = True
        self._micro_batches, self._rounds = micro_batches, ceil_divide(micro_batches, self.world.size)
        self._round = self._sent = 0
        # a + b is b + a, so two ranks can each add the other's whole gradient: the same traffic, in one collective.
        self._swaps = micro_batches == self.world.size == 2
        self._used = [False] * len(self._tensors)

    def watching(self) -> AbstractContextManager[object]:
        return self._guard.watching()

    def forward(self, batch: object, extra: object, is_usual: bool) -> tuple[Tensor, Count]:
        with self.watching():
            return super().forward(batch, extra, is_usual)

    def backward(self, total: Tensor, scale: Tensor, stats: Tensor | None) -> None:
        assert stats is not None
        self._arrived, self._next, self._packed = {}, 0, [False] * len(self._tensors)
        self._awaited = [len(bucket.pieces) for bucket in self._gradients.buckets]
        self._is_in_backward = True
        super().backward(total, scale, stats)
        self._is_in_backward = False
        used = [was or tensor.grad is not None for was, tensor in zip(self._packed, self._tensors, strict=True)]
        self._tail = torch.cat([stats, self._flags.of(used)])
        for bucket in self._gradients.buckets[self._next :]:
            self._send(bucket)
        if self.world.rank < self._micro_batches:
            self._used = [before or now for before, now in zip(self._used, used, strict=True)]
        if self._first_order is None:
            self._first_order = list(self._arrived)
        self._round += 1

    def reduce(self, stats: Tensor) -> Tensor:
        self.stopwatch.lap("compute")
        if self._round < self._rounds:  # this rank has no micro-batch in the last round, but adds up its slices
            for bucket in self._gradients.buckets:
                self._send(bucket, is_empty=True)
        while self._exchanges:
            self._add(self._exchanges.popleft())
        while self._gathers:
            self._gathers.pop().wait()
        *views, tail = self._gradients.views
        used = self._flags.anywhere(self._used, tail[SIZE:])
        for parameter, view, is_used in zip(self._tensors, views, used, strict=True):
            if is_used:
                parameter.grad = view.detach()  # another object, since an optimizer may rebind its `.data`
        return tail[:SIZE]

    def sum_micro_batches(self, rows: Sequence[Tensor], zeros: Tensor) -> Tensor:
        table = zeros.new_zeros(self._micro_batches, *zeros.shape)
        if rows:
            table[self.world.rank :: self.world.size] = torch.stack(list(rows))
        return reduce(torch.add, self.world.all_reduce(table), zeros)  # each place has one value, so that is exact

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if not self._is_in_backward:
            return
        if index in self._arrived:
            raise not_reproducible(
                f"{self._names[index]} gets its gradient in several backward passes",
                "If the model uses activation checkpointing, pass use_reentrant=False",
            )
        self._arrived[index], gradients = None, self._gradients
        for number in gradients.buckets_of[index]:
            self._awaited[number] -= 1
        while not self._awaited[self._next]:  # in one order on every rank. The last always awaits the statistics
            self._send(gradients.buckets[self._next])
            self._next += 1

    @torch.no_grad()
    def _send(self, bucket: Bucket, is_empty: bool = False) -> None:
        if len(self._exchanges) == _IN_FLIGHT:
            self._add(self._exchanges.popleft())
        staging = self._staging[self._sent % _IN_FLIGHT, :, : bucket.total.nbytes].view(bucket.total.dtype)
        sent, received, self._sent = bucket.total if self._swaps else staging[0], staging[-1], self._sent + 1
        if not is_empty:
            bucket.pack([self._take(piece.tensor, piece.is_last) for piece in bucket.pieces], sent)
        if self._swaps:
            work: dist.Work | None = start_swap(sent, received)
        else:
            work = dist.all_to_all_single(received, sent, async_op=True) if self.world.size > 1 else None
        self._exchanges.append(_Exchange(bucket, self._round, received, work))

    def _take(self, index: int, is_last_piece: bool) -> Tensor | None:
        if index == len(self._tensors):
            return self._tail
        parameter = self._tensors[index]
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            raise not_reproducible(f"the gradient of {self._names[index]} is sparse", "Pass sparse=False")
        if gradient is not None and is_last_piece:
            parameter.grad, self._packed[index] = None, True
        return gradient

    def _add(self, exchange: _Exchange) -> None:
        world, whole = self.world, exchange.bucket.total
        if exchange.work:
            self.stopwatch.lap("compute")
            exchange.work.wait()
            self.stopwatch.lap("waiting")
        if self._swaps:
            whole.add_(exchange.received)
            return
        total = (slices := whole.view(world.size, -1).unbind())[world.rank]
        parts = exchange.received.view(world.size, -1).unbind()[: self._micro_batches - exchange.round * world.size]
        for number, part in enumerate(parts):
            (total.add_ if number or exchange.round else total.copy_)(part)
        if exchange.round == self._rounds - 1 and world.size > 1:
            if whole.is_cuda:
                self._gathers.append(compat.all_gather_in_place(whole, total))
            else:  # gloo's all-gather makes two copies, and takes half as long again
                self._gathers += [dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(slices)]
