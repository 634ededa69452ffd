"""What a user writes: a model, its data and its loss."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

Module = TypeVar("Module", bound="nn.Module")

HOOKS = {
    "scheduler": ["optimizer", "total_steps"],
    "example_weights": ["dataset"],
    "callbacks": [],
    "sharding_blocks": ["model"],
}
"""Optional methods and their parameters. `Task` lacks them, since a subclass may use such a name for something else."""

_STOP_REASON = "_orchestrator_stop_reason"
_IS_COMPANION = "_orchestrator_companion"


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
    """Subclass this and name the class in `task.name`. `task.options` are its keyword arguments.

    Beside the methods below, it may define `scheduler(optimizer, total_steps)`, `example_weights(dataset)`,
    `callbacks()` and `sharding_blocks(model)`, with exactly these parameters.
    """

    tokens_per_example: int | None = None
    """Set this where every example has the same length, to allow durations in tokens."""

    @abstractmethod
    def model(self) -> nn.Module:
        """Build a new model. The global random generators are seeded first."""

    @abstractmethod
    def dataset(self, split: str) -> Any:
        """Return the "train", "validation" or "test" examples, or None where there are none.

        Anything with `__len__` and `__getitem__` will do, or an `IterableDataset`. Every worker gets the whole split.
        For "validation" and "test", so will a dict of named datasets.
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

    def optimizer(self, model: nn.Module, lr: float) -> Optimizer | Iterable[Any] | Mapping[str, Any]:
        """Return parameters or parameter groups for the config's optimizer, or a whole optimizer.

        A list of optimizers step together. A dict of them names phases, which take turns in each step.
        `lr` is the peak learning rate, already scaled. The schedule multiplies each group's learning rate.
        """
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    def after_step(self, model: nn.Module, step: int) -> None:  # noqa: B027
        """Called on every worker after each optimizer step, without gradients. It may change or unfreeze the model.

        Whatever must survive a resume belongs in the model, as a buffer or a frozen parameter, or in a `Callback`.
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


class GlobalBatchTask(Task):
    """A task whose loss needs all examples of the global batch at once, as a contrastive one does.

    That takes the memory of one micro-batch, and a second forward pass on a worker that has several.
    """

    @abstractmethod
    def embed(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        """Return named tensors with a row for each example of a micro-batch: all that `joint_loss` needs of it."""

    @abstractmethod
    def joint_loss(self, model: nn.Module, embeddings: Mapping[str, Tensor]) -> Loss:
        """Return the summed loss of the global batch, given the rows of all its examples in order."""

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        """The loss of a batch that is taken whole, as in a plain loop. Training calls the two parts instead."""
        return self.joint_loss(model, self.embed(model, batch))


def companion(module: Module) -> Module:
    """Freeze a module that the task uses and keeps on `self`, such as a teacher, and return it.

    It is moved and cast with the model, and is never trained or saved.
    """
    vars(module)[_IS_COMPANION] = True
    return module.eval().requires_grad_(False)


def is_companion(value: object) -> bool:
    return _IS_COMPANION in getattr(value, "__dict__", ())


def stop_reason(task: Task) -> str | None:
    """What the task gave to `request_stop` in this process."""
    return vars(task).get(_STOP_REASON)


def forget_stop_request(task: Task) -> None:
    vars(task).pop(_STOP_REASON, None)


def defines(task: Task, member: str) -> bool:
    """Whether the task has its own version of an optional member."""
    return getattr(type(task), member) is not getattr(Task, member)


def hook(task: Task, name: str) -> Callable[..., Any] | None:
    """One of `HOOKS`, if the task's class has a method of that name which takes the hook's parameters."""
    member = inspect.getattr_static(type(task), name, None)
    if not (inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)):
        return None
    method: Callable[..., Any] = member.__get__(task, type(task))
    return method if list(inspect.signature(method).parameters) == HOOKS[name] else None
