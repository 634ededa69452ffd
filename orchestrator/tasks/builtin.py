"""The base class of the built-in tasks, which offer more than a user's own, and the types that they share."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
import torch
from torch import Tensor, nn

from orchestrator.config.data import DataConfig
from orchestrator.data.splits import split_of
from orchestrator.errors import Fix, InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Task
from orchestrator.tasks.baselines import TrivialModel
from orchestrator.tasks.metrics import MAX_SCORES_KEPT, ClassTotals

DataState = dict[str, Any]
NO_ADAPTER = "--adapter: this run's model has no LoRA adapter. Leave the flag out to export the whole model."
NO_ROWS_TO_SHOW = "--show-rows is for the huggingface task. Leave it out."
NO_SYSTEM_PROMPT = "--system: this run did not train on chats. Put that text into --prompt."
CHANGED_DATA_ADVICE = "Put the earlier ones back, or start again with --restart."


class ChangedData(InputError):
    """A split's files are not those that the run started with."""

    def __init__(self, things: str, location: str, split: str) -> None:
        self.finding = f"The {things} in {location} have changed since this run started"
        super().__init__(f"{self.finding}. {CHANGED_DATA_ADVICE}", key=f"data.{split_of(split)}")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as a plain `InputError`, which another process can build again from its message."""
        return InputError, self.args, {"key": self.key}


@dataclass(frozen=True)
class Inputs:
    """A stretch of the rows to predict for, small enough to hold."""

    dataset: Any
    """One example for each row. It needs no target."""
    rows: pa.Table | None = None
    """The columns that go before the predictions."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    """0 always takes the likeliest token."""
    top_k: int | None


class Totals(Protocol):
    """Metrics from sums, which take the same memory for any number of rows."""

    def add(self, outputs: Mapping[str, Tensor]) -> None: ...

    def metrics(self, others: Sequence[Any]) -> Mapping[str, float]:
        """The metrics of these totals together with the other ranks'."""


class TaskTraits:
    """What a task can tell the engine about itself. The defaults hold for any task."""

    uses_all_parameters = False
    """Whether every micro-batch gives every trainable parameter a gradient."""
    decodes = False
    """Whether examples are so slow to fetch that loader processes pay."""

    @property
    def packs(self) -> bool:
        """Whether a micro-batch's examples are joined, and not padded to the longest."""
        return False

    def mean_tokens(self) -> float | None:
        """The tokens of the average training example, for durations in tokens where examples differ in length."""
        return None

    def totals(self, examples: int) -> Totals | None:
        """What stands in for `metrics` on a split of this size, if its outputs are too many to keep."""
        return None

    def baseline(self) -> TrivialModel | None:
        """What a model that ignores its inputs scores on the validation split, which the task must have."""
        return None

    def parameter_count(self) -> int | None:
        """The model's size, if it may be large and that is known without building it."""
        return None

    def memory_advice(self) -> list[str]:
        """The task's options that would need less memory."""
        return []

    def flops_per_example(self, model: nn.Module) -> float | None:
        """The FLOPs of training on an average example, without padding."""
        return None


def traits_of(task: Task) -> TaskTraits:
    """The task's traits. They are no members of `Task`, since a user's class may have its own of those names."""
    return task if isinstance(task, TaskTraits) else TaskTraits()


class BuiltInTask(Task, TaskTraits):
    """A task that reads the config's `data` section.

    `data_state` is what the task learnt from the training data, such as columns, classes, scaling and the
    tokenizer, as plain JSON values. The driver passes None, so the task reads and checks the data and fits
    it. The run folder stores the result, and workers, resumes and `load_model` pass it back in. With it, all
    but `model` and `dataset` work without the training data, the cache and the network.
    """

    data_state: DataState
    uses_all_parameters = True
    frozen_dtype: torch.dtype | None = None
    """What `model` may load frozen weights as, since they are about to be cast to it."""

    @abstractmethod
    def __init__(
        self,
        data: DataConfig,
        options: dict[str, Any],
        seed: int,
        data_state: DataState | None,
        *,
        origin: DataState | None = None,
        estimate: bool = False,
    ) -> None:
        """Read and check the data, or take what `data_state` says of it.

        Without `data_state`, `origin` is what a run of this task in `task.init_from` fitted: its weights mean something
        only with its vocabulary and classes. With `estimate`, only a plan is wanted, within seconds, so the
        splits of data that is slow to prepare need only be of about the right length.
        """

    @abstractmethod
    def metric_names(self) -> list[str]:
        """The keys that `metrics` returns, so that a wrong `evaluation.monitor` is refused early."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Sentences for the plan that say how the data was read, so that a misreading is seen."""

    @abstractmethod
    def files_at(self, location: str) -> Iterable[StoragePath]:
        """The files that a split at this location is read from."""

    def totals(self, examples: int) -> Totals | None:
        """Running totals for a classifier, which lists its "classes" in `data_state`, if its logits are too many."""
        classes = len(self.data_state.get("classes", ()))
        return ClassTotals(classes) if examples * classes > MAX_SCORES_KEPT else None

    def check_unchanged(self, split: str) -> None:
        """Raise `ChangedData` unless the files under this key of `locations_of` are what `data_state` was made from."""
        self.dataset(split_of(split))

    def compares_only_samples(self, location: str) -> bool:
        return False

    def warnings(self) -> list[str]:
        """Sentences for the plan about what looks wrong in the data but does not stop training."""
        return []

    def show_rows(self, count: int) -> dict[str, str]:
        """The first training rows as the model sees them, each under its title."""
        raise InputError(NO_ROWS_TO_SHOW)

    def check_can_start_from_other_weights(self) -> None:
        """Refuse `task.init_from`, if it would give a wrong result."""

    def suggested_fix(self) -> Fix | None:
        """Settings that answer some of the warnings, for `init` to write."""
        return None

    def has_dropout(self) -> bool:
        """Whether the weights may depend on which examples share a micro-batch."""
        return True

    def blank_model(self) -> nn.Module:
        """The model for stored weights to be loaded into, so without fetching pretrained ones."""
        return self.model()

    def weightless_model(self) -> nn.Module:
        """All that `model` gives but the values of its parameters."""
        return self.model()

    def inputs_at(self, location: str) -> Iterator[Inputs]:
        """The rows that `predict` is to be given, in order."""
        raise InputError("This task has no rows to predict for. Use generate or evaluate.")

    def after_prompt(self) -> str:
        """What `generate` shows between the prompt and the model's text."""
        return ""

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        """Yield the text that follows the prompt, piece by piece. The global generators are seeded."""
        raise InputError("This run's model does not generate text. Use predict.")

    def reply(self, model: nn.Module, prompt: str, sampling: Sampling, system: str) -> Iterator[str]:
        """As `generate`, in a chat that starts with a system message."""
        raise InputError(NO_SYSTEM_PROMPT)

    def export(self, model: nn.Module, folder: Path) -> None:
        """Fill an empty folder with what transformers' `from_pretrained` loads."""
        raise InputError("This run's model is not one that transformers has. Use orchestrator.load_model(run).")

    def export_adapter(self, model: nn.Module, folder: Path, dtype: torch.dtype) -> None:
        """Fill an empty folder with what peft's `PeftModel.from_pretrained` loads."""
        raise InputError(NO_ADAPTER)

    def merge_adapters(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Replace each layer that has an adapter by a plain one of this type."""


def decaying_only_matrices(model: nn.Module) -> list[dict[str, Any]]:
    """Parameter groups in which norms and biases have no weight decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1]},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


@dataclass
class Findings:
    """What the user is told about how their data was read."""

    description: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    identifiers: list[str] = field(default_factory=list)
    """The columns that look like IDs or free text."""


def case_variants(labels: Sequence[str | None]) -> list[str]:
    """The labels that differ from another only in letter case."""
    spellings = Counter(label.casefold() for label in labels if label)
    return [label for label in labels if label and spellings[label.casefold()] > 1]


def check_readable(stored: Mapping[str, Any], newest: int, run: str = "This run") -> None:
    """Refuse a data state that a newer version has stored."""
    if (version := stored["format_version"]) > newest:
        raise InputError(
            f"{run} stores its task in format {version}, from a newer version of orchestrator. This one reads up to "
            f"{newest}. Upgrade to use it."
        )
