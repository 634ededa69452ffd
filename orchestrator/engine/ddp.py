"""The gradient of one global batch, summed over micro-batches and workers.

Gradients that cross the network in bfloat16.

A model's buffers, such as BatchNorm's running statistics, which drift apart between workers.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from orchestrator.config.schema import TrainingConfig
from orchestrator.data.seeding import seed_from
from orchestrator.engine.distributed import World
from orchestrator.engine.losses import ONLY_TERM, as_scalar, has_terms, looks_like_a_mean, loss_terms
from orchestrator.engine.micro_batches import RankBatches
from orchestrator.engine.noise_scale import NoiseMeter
from orchestrator.engine.precision import Precision
from orchestrator.engine.profiling import Stopwatch
from orchestrator.engine.step_stats import COUNT, SIZE, TOTAL, Tally, Votes
from orchestrator.errors import InputError
from orchestrator.maths.batching import Step
from orchestrator.store.records import Plan
from orchestrator.task import Task


def send_as_bfloat16(carrier: Tensor, bucket: GradBucket) -> Future[Tensor]:
    """A DDP hook. The tally in `carrier` is added up again on its own, since a count needs more than 8 bits."""
    whole: Tensor = bucket.buffer().div_(dist.get_world_size())
    if whole.is_sparse:
        return _sum(whole).then(lambda done: done.value()[0])
    tallies = [tally for owner, tally in zip(bucket.parameters(), bucket.gradients(), strict=True) if owner is carrier]
    exact = [_sum(tally.clone()) for tally in tallies]

    def put_back(done: Future[list[Tensor]]) -> Tensor:
        whole.copy_(done.value()[0])
        for tally, added in zip(tallies, exact, strict=True):
            tally.copy_(added.wait()[0])
        return whole

    return _sum(whole.to(torch.bfloat16)).then(put_back)


def _sum(tensor: Tensor) -> Future[list[Tensor]]:
    future: Future[list[Tensor]] = dist.all_reduce(tensor, async_op=True).get_future()
    return future


def stored_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that are saved with the weights. The others are caches."""
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


class Buffers:
    def __init__(self, model: torch.nn.Module, world: World) -> None:
        self._model, self._world = model, world
        self._micro_batches: int | None = None  # since the last average; None when no step was taken

    def note_micro_batches(self, count: int) -> None:
        self._micro_batches = (self._micro_batches or 0) + count

    def copies(self) -> dict[str, torch.Tensor]:
        return {name: buffer.clone() for name, buffer in stored_buffers(self._model).items()}

    @torch.no_grad()
    def put_back(self, copies: dict[str, torch.Tensor], only_if: torch.Tensor | None = None) -> None:
        """The device reads `only_if`, so the host need not wait for it."""
        for name, buffer in stored_buffers(self._model).items() if copies else ():
            buffer.copy_(copies[name] if only_if is None else torch.where(only_if, copies[name], buffer))

    @torch.no_grad()
    def average(self) -> None:
        """Give every rank the mean, weighted by the micro-batches each saw. Counters take rank 0's value."""
        seen, self._micro_batches = self._micro_batches, None
        buffers = stored_buffers(self._model).values()
        if seen is None or self._world.size == 1 or not buffers:
            return
        share = seen / self._world.sum(torch.tensor(seen, device=self._world.device)).item()
        for buffer in buffers:
            first = self._world.broadcast(buffer.clone(memory_format=torch.contiguous_format))
            if buffer.is_floating_point():
                # Averaging the differences leaves a constant exactly as it is, an infinite one too.
                first += self._world.sum(torch.where(buffer == first, 0, buffer - first).contiguous() * share)
            buffer.copy_(first)


class _Objective(nn.Module):
    """What DDP wraps, so that the task's `loss` gets the user's own model.

    The tally is handed to autograd as the gradient of `carrier`, so it travels inside DDP's all-reduce
    and needs no collective of its own. DDP divides it by the world size, as it does the gradients, and
    that cancels when they are divided by the count.
    """

    def __init__(self, task: Task, model: nn.Module, precision: Precision, is_searched: bool, compiles: bool) -> None:
        super().__init__()
        self.model = model
        self.carrier = nn.Parameter(torch.zeros(SIZE, dtype=precision.weights_dtype, device=precision.device))
        self._task, self._precision, self._is_searched = task, precision, is_searched
        # The loss rather than the model, which so stays the user's own, whichever of its methods are called.
        self._compiled = torch.compile(task.loss) if compiles else None
        self.returns_a_mean: bool | None = None

    def forward(self, batch: Any, weights: Mapping[str, Tensor] | None, is_usual: bool) -> tuple[Tensor, Any, Tensor]:
        """An epoch's short last batch is not worth compiling for, and would cost all the others their fixed shapes."""
        with self._precision.autocast():
            terms = loss_terms(self._task, self.model, batch, self._compiled if is_usual else None)
        if self.returns_a_mean is None:
            self.returns_a_mean = any(map(looks_like_a_mean, terms.values()))
        # DDP looks for used parameters from the outputs' graph, in which a bare parameter would be missing.
        carrier = self.carrier.view(-1) if self._is_searched else self.carrier
        if weights is None:
            return terms[ONLY_TERM].total, terms[ONLY_TERM].count, carrier
        if terms.keys() != weights.keys():
            raise InputError(f"loss() has the terms {sorted(terms)}, but counts() has {sorted(weights)}.")
        return (
            torch.stack([terms[name].total.reshape(()) * weights[name] for name in weights]).sum(),
            0,
            carrier,
        )


class Gradients:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        training: TrainingConfig,
        plan: Plan,
        precision: Precision,
        world: World,
        stopwatch: Stopwatch,
    ) -> None:
        self._task, self._seed, self._precision, self._world = task, training.seed, precision, world
        self._objective = _Objective(task, model, precision, plan.find_unused_parameters, training.compile)
        self._parameters = list(self._objective.parameters())
        self._lap, self._micro_batch_size = stopwatch.lap, plan.micro_batch_size
        self._usual_sizes = {plan.micro_batch_size, *(size % plan.micro_batch_size for size in plan.full_batch_sizes)}
        self._ddp = _wrap(self._objective, training, plan, stopwatch) if world.size > 1 else None
        self._forward = self._ddp or self._objective
        self.buffers = Buffers(model, world)

    @property
    def returns_a_mean(self) -> bool:
        """What the first micro-batch's loss looked like."""
        return bool(self._objective.returns_a_mean)

    def compute(
        self,
        step: Step,
        share: RankBatches,
        multiplier: float | Tensor,
        cast_votes: Callable[[], Votes],
        meter: NoiseMeter | None,
    ) -> Tensor:
        """Leave the gradient of the summed loss, times `multiplier`, in the model, and return the tally."""
        for parameter in self._parameters:
            parameter.grad = None
        self.buffers.note_micro_batches(0 if share.is_idle else len(share.numbers))
        if share.is_idle:
            before = self.buffers.copies()
            self._accumulate(step, share, 0.0, None, cast_votes, None)
            self.buffers.put_back(before)
        else:
            self._accumulate(step, share, multiplier, Tally(), cast_votes, meter)
        assert self._objective.carrier.grad is not None
        return self._objective.carrier.grad

    def were_all_shared(self) -> bool:
        """False where DDP is still waiting for the gradient of a parameter that the last micro-batch skipped."""
        try:
            if self._ddp:
                self._ddp._check_reducer_finalized()
        except RuntimeError:
            return False
        return True

    def _accumulate(
        self,
        step: Step,
        share: RankBatches,
        multiplier: float | Tensor,
        tally: Tally | None,
        cast_votes: Callable[[], Votes],
        meter: NoiseMeter | None,
    ) -> None:
        """`tally` is None on an idle rank, whose loss and count must not be added."""
        self._lap("compute")
        batches: Iterable[Any] = map(self._precision.place, share.batches)
        term_weights, last = None, share.numbers[-1]
        if has_terms(self._task):
            batches = list(batches)
            self._lap("data")
            term_weights = self._term_weights(batches, tally)
            self._lap("waiting" if self._ddp else "compute")
        for number, batch in zip(share.numbers, batches, strict=True):
            self._lap("data")
            size = min(self._micro_batch_size, step.stop - step.start - number * self._micro_batch_size)
            self._world.heartbeat.beat()
            seed_from(self._seed, "dropout", step.number, number, device=self._world.device)
            with self._ddp.no_sync() if self._ddp and number != last else nullcontext():
                total, count, carrier = self._forward(batch, term_weights, size in self._usual_sizes)
                if tally is not None:
                    tally.add(TOTAL, total)
                    tally.add(COUNT, count)
                roots = {total: _filled(total, multiplier)} if total.requires_grad else {}
                if number == last:
                    roots[carrier] = (tally or Tally()).as_tensor(cast_votes(), like=carrier)
                with meter.watching(number, count) if meter else nullcontext():
                    torch.autograd.backward(list(roots), list(roots.values()))
            self._lap("waiting" if self._ddp and number == last else "compute")

    def _term_weights(self, batches: list[Any], tally: Tally | None) -> dict[str, Tensor]:
        """One over each term's global count. The terms then add up to a mean, so the step's count is 1."""
        counts, like = [self._task.counts(batch) or {} for batch in batches], self._objective.carrier
        names = sorted(counts[0])
        rows = [torch.stack([as_scalar(row[name], like.dtype, like.device) for name in names]) for row in counts]
        totals = self._world.sum(torch.stack(rows).sum(0) * (tally is not None))
        if tally is not None and self._world.is_rank_zero:
            tally.add(COUNT, (totals > 0).any())
        return dict(zip(names, torch.where(totals > 0, 1 / totals, 0), strict=True))


def _filled(like: Tensor, value: float | Tensor) -> Tensor:
    return value.to(like.dtype).expand_as(like) if isinstance(value, Tensor) else torch.full_like(like, value)


def _wrap(objective: _Objective, training: TrainingConfig, plan: Plan, stopwatch: Stopwatch) -> DistributedDataParallel:
    # Buffers are averaged before they are used, rather than copied from rank 0 at every step.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    ddp = DistributedDataParallel(
        objective,
        find_unused_parameters=plan.find_unused_parameters,
        gradient_as_bucket_view=True,
        **no_buffer_sync,
    )
    if training.gradient_compression:
        ddp.register_comm_hook(objective.carrier, send_as_bfloat16)
    # A backward pass ends with its callbacks in turn. DDP's, which waits for the other ranks, comes after this.
    computed = partial(stopwatch.lap, "compute")
    objective.carrier.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(computed))
    return ddp
