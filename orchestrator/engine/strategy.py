"""The `Strategy` interface: how the ranks divide a step's work, share its gradients, and hold the model."""

import cmath
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import reduce
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from orchestrator import compat
from orchestrator.config.schema import TrainingConfig
from orchestrator.data.sampler import Indices
from orchestrator.engine.distributed import Alone, World
from orchestrator.engine.losses import Count, LossModule
from orchestrator.engine.optimizer_sharding import ByOwner, OptimizerSharding
from orchestrator.engine.profiling import Stopwatch
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Plan
from orchestrator.store.weights import Weights, as_state_dict, check_storable, put_weights
from orchestrator.tasks.loading import LoadedTask

Value = TypeVar("Value")

Parts = Mapping[int, slice | Indices]
"""The positions within the global batch of some micro-batches, by their numbers."""
Assigner = Callable[[int, int], Parts]
"""Cuts one global batch into micro-batches, and returns those of a rank, given it and the number of workers."""


def in_rounds(assigner: Assigner, world: World) -> Parts:
    """Deal micro-batches in turn. Grouped by length, one worker takes the costliest first, so a round's cost alike."""
    return dict(islice(assigner(0, 1).items(), world.rank, None, world.size))


class UseFlags:
    """A number for each parameter that says whether it has a gradient. They are added up along with the gradients.

    One that no rank has used is left without a gradient, as in a plain loop, so that the optimizer passes it over.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._last: list[bool] | None = None

    def of(self, used: list[bool]) -> Tensor:
        if used != self._last:
            self._last, flags = used, torch.tensor(used, dtype=self._dtype)
            self._flags = (
                flags.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else flags
            )
        return self._flags

    @staticmethod
    def anywhere(own: list[bool], added: Tensor) -> list[bool]:
        """Whether any rank has used each. Only a rank that has not used them all waits for its device."""
        return own if all(own) else [flag > 0 for flag in added.tolist()]


class Strategy(ABC):
    """One rank's part in making the gradient of a global batch.

    After `begin_step`, every rank runs `forward` and `backward` inside `micro_batch` at least once, and then calls
    `reduce`. The methods that are not abstract suit any strategy in which each rank holds the whole model.
    """

    divisor = 1
    """What `reduce` leaves the summed gradients and statistics divided by."""
    is_ordered = False
    """Whether it adds in micro-batch order. `backward` is then given each micro-batch's own statistics."""
    is_sharded = False
    """Whether a rank holds only rows of the weights. All ranks must then make every pass together."""
    only: list[Tensor] | None = None
    """In one of several phases, the parameters that need a gradient. The backward pass leaves out the rest."""

    def __init__(self, training: TrainingConfig, plan: Plan, world: World, stopwatch: Stopwatch) -> None:
        self.training, self.plan, self.world, self.stopwatch = training, plan, world, stopwatch
        self._hooks = ExitStack()

    def build_model(self, loaded: LoadedTask, alone: Alone) -> nn.Module:
        check_storable(model := loaded.model())
        return model

    def prepare_model(self, model: nn.Module) -> None:
        """Put the model on the device. Its optimizer is built afterwards."""
        model.to(self.world.device)

    def shard_optimizers(self, model: nn.Module) -> OptimizerSharding:
        return ByOwner(self.world, model) if self.plan.sharding == "optimizer" else OptimizerSharding(self.world)

    def wrap(self, loss: LossModule, nests_backward: bool = False) -> None:
        """Take the module that `forward` is to run. For other parameters that train, `close` and call this again."""
        self.loss, self._parameters = loss, list(loss.parameters())

    def assign(self, assigner: Assigner) -> Parts:
        """This rank's micro-batches of a global batch."""
        return assigner(self.world.rank, self.world.size)

    def begin_step(self, micro_batches: int) -> None:
        """Drop the last step's gradients. The count is of this step's micro-batches, over all ranks."""
        for parameter in self._parameters:
            parameter.grad = None

    def micro_batch(self, number: int, is_last: bool) -> AbstractContextManager[object]:
        """The context of one forward and backward pass. `number` does not depend on the worker count."""
        return nullcontext()

    def watching(self) -> AbstractContextManager[object]:
        """The context of a forward pass outside `forward`."""
        return nullcontext()

    def forward(self, batch: Any, extra: Any, is_usual: bool) -> tuple[Tensor, Count]:
        return self.loss.forward(batch, extra, is_usual)

    def backward(self, total: Tensor, scale: Tensor, stats: Tensor | None) -> None:
        """Add the gradient of `scale * total`. `stats` are this rank's `StepStats`, if they are due."""
        if total.requires_grad and (inputs := self._inputs()) != []:
            torch.autograd.backward(total, scale, inputs=inputs)

    def hooking(self, parameter: Tensor, hook: Callable[[Any], Any]) -> AbstractContextManager[object]:
        """The context in which a hook is given each whole gradient of the parameter, before the ranks share it."""
        return cast(AbstractContextManager[object], parameter.register_hook(hook))

    def evaluating(self) -> AbstractContextManager[object]:
        """The context of the passes over one set, which every rank enters."""
        return nullcontext()

    def evaluate(self, function: Callable[[], Value]) -> Value:
        """Call a function that runs the model, with no backward pass."""
        return function()

    def outside_loss(self) -> AbstractContextManager[object]:
        """The context of the task's other code, which may read or change the weights."""
        return nullcontext()

    def _inputs(self) -> list[Tensor] | None:
        return None if self.only is None else [parameter for parameter in self.only if parameter.requires_grad]

    @abstractmethod
    def reduce(self, stats: Tensor) -> Tensor:
        """Finish adding up the ranks' gradients, and return the sum of their `stats`."""

    def sum_micro_batches(self, rows: Sequence[Tensor], zeros: Tensor) -> Tensor:
        """Add up a row for each of the step's micro-batches, given this rank's. Every rank calls this."""
        return self.world.all_reduce(reduce(torch.add, rows, zeros))

    def has_reduced_all(self) -> bool:
        """Whether every gradient was reduced. One is not if the loss did not use its parameter."""
        return True

    def own_share(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """This rank's part of some weights or reduced gradients, so that each number is counted on one rank only.

        `add_shares` turns a sum over these parts into the sum over the whole.
        """
        return list(tensors)

    def add_shares(self, own: Tensor) -> Tensor:
        return own

    def grad_norm(self, gradients: list[Tensor]) -> Tensor:
        """The 2-norm of the whole gradient, which must be the same on every rank."""
        norm: Tensor = torch.linalg.vector_norm(torch.stack(list(compat.norms(gradients))))
        return norm

    def are_finite(self, gradients: list[Tensor]) -> bool:
        """Whether the whole gradient is finite. It stands in for `grad_norm` on a CPU, where a sum is quicker."""
        return cmath.isfinite(sum(map(Tensor.item, map(torch.sum, gradients))))

    def count_non_finite(self, parameters: Iterable[Tensor]) -> int:
        counts = [torch.count_nonzero(~rows.isfinite()) for rows in self.own_share(parameters)]
        return int(self.add_shares(sum(counts, torch.zeros((), dtype=torch.int64, device=self.world.device))))

    def load_from_rank_zero(self, model: nn.Module, weights: Weights, source: StoragePath) -> None:
        """Load on every rank the weights that rank 0 is given, which may be only some of the model's."""
        if self.world.is_rank_zero:
            model.load_state_dict(as_state_dict(model, weights), strict=False)
        self.broadcast_weights(model, source)

    def broadcast_weights(self, model: nn.Module, source: StoragePath) -> None:
        """Give every rank the weights that rank 0 has just loaded from `source`."""
        if self.world.size == 1:
            return
        # Loading may have resized a buffer, and extra state is no tensor at all.
        state, parameters = model.state_dict(), dict(model.named_parameters(remove_duplicate=False))
        for name in filter(parameters.__contains__, state):
            self.world.broadcast(state[name])
        rest = {name: compat.on_cpu(value) for name, value in state.items() if name not in parameters}
        if rest := self.world.broadcast_object(rest):
            put_weights(model, state | rest, source)

    def close(self) -> None:
        """Take the hooks off the model, which may be trained again."""
        self._hooks.close()


class SingleDevice(Strategy):
    """One worker, which has nothing to share."""

    def reduce(self, stats: Tensor) -> Tensor:
        return stats
