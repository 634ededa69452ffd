"""What a user writes: a model, its data and its loss."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

_STOP_REASON = "_orchestrator_stop_reason"


@dataclass(frozen=True)
class Loss:
    """The loss of one micro-batch, as a sum and what it sums over.

    Sums from any number of micro-batches and workers add up to the exact loss of the global batch.
    Means do not.
    """

    total: Tensor
    count: int | float | Tensor
    outputs: Mapping[str, Tensor] = field(default_factory=dict)
    """Rows for `Task.metrics`, gathered in order over the whole split. Training ignores them."""


class Task(ABC):
    """Subclass this and name the class in `task.name`. `task.options` are its keyword arguments."""

    tokens_per_example: int | None = None
    """Set this where every example has the same length, to allow durations in tokens."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build a new model. The global random generators are seeded first."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """Return the "train", "validation" or "test" examples, or None where there are none.

        Anything with `__len__` and `__getitem__` will do, or an `IterableDataset`. Every worker gets the whole split.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Loss | Mapping[str, Loss]:
        """Return the summed loss of a batch, which is collated and on the model's device.

        Several named terms are each divided by their own count and then added. They need `counts`.
        """

    def collate(self, examples: Any) -> Any:
        """Make a batch from a list of examples."""
        from torch.utils.data import default_collate

        return default_collate(examples)

    def example_lengths(self, dataset: Any) -> Any:
        """Return the length of each example of the training set, where `collate` pads to the longest.

        Each step then puts examples of like length in the same micro-batch. Any sequence of whole numbers will do.
        """
        return None

    def counts(self, batch: Any) -> Mapping[str, int | float | Tensor] | None:
        """Return the count of each term of a loss with several terms, without running the model."""
        return None

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        """Turn the `Loss.outputs` of a whole split into named metrics."""
        return {}

    def optimizer(self, model: nn.Module, lr: float) -> Optimizer | Iterable[Any]:
        """Return parameters or parameter groups for the config's optimizer, or a whole optimizer.

        `lr` is the peak rate, already scaled. The schedule multiplies each group's rate.
        """
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    def after_step(self, model: nn.Module, step: int) -> None:  # noqa: B027
        """Called on every worker after each optimizer step, without gradients, as for an average of the weights.

        Whatever must survive a resume belongs in the model, as a buffer or a frozen parameter.
        """

    def request_stop(self, reason: str) -> None:
        """Call this on any worker to have all of them evaluate, save and finish."""
        vars(self).setdefault(_STOP_REASON, str(reason))

    def predict(self, model: nn.Module, batch: Any) -> Any:
        """Return what the `predict` command writes: one row per example, or named columns of such rows."""
        raise NotImplementedError

    def dataset_at(self, path: str) -> Any:
        """Return the examples at the path that the `evaluate` or `predict` command was given."""
        raise NotImplementedError


def stop_reason(task: Task) -> str | None:
    """What the task gave to `request_stop` in this process."""
    return vars(task).get(_STOP_REASON)


def forget_stop_request(task: Task) -> None:
    vars(task).pop(_STOP_REASON, None)


def defines(task: Task, member: str) -> bool:
    """Whether the task has its own version of an optional member."""
    return getattr(type(task), member) is not getattr(Task, member)
