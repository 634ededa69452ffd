"""The `tabular` task."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import IN_MEMORY, log
from orchestrator.data.files import find_files
from orchestrator.data.tables import IN_FOLDERS, read_pieces, read_schema
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Loss
from orchestrator.tasks.builtin import BuiltInTask, ChangedData, Inputs, Totals
from orchestrator.tasks.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS, ClassTotals, ErrorTotals
from orchestrator.tasks.tabular.columns import unknown_category_warnings
from orchestrator.tasks.tabular.data import Batch, EncodedRows, encoded_at, splits_of_train
from orchestrator.tasks.tabular.model import TabularModel
from orchestrator.tasks.tabular.prepare import fit
from orchestrator.tasks.tabular.spec import TabularOptions
from orchestrator.tasks.tabular.state import ClassColumn, TabularState

_MAX_ROWS_KEPT = 100_000


class TabularTask(BuiltInTask):
    """Predicts one column of a table from the others."""

    def __init__(
        self,
        data: DataConfig,
        options: dict[str, Any],
        seed: int,
        data_state: dict[str, Any] | None,
        *,
        origin: dict[str, Any] | None = None,
        estimate: bool = False,
    ) -> None:
        self._data, self._options, self._seed = data, TabularOptions(**options), seed
        self._splits: dict[str, EncodedRows] = {}
        if data_state is None:
            earlier = TabularState.stored(origin, "The run in task.init_from").columns if origin else None
            self._state, self._splits = fit(data, self._options, seed, earlier)
        else:
            self._state = TabularState.stored(data_state, "This run")
        self.data_state = self._state.model_dump(mode="json")
        self._columns = self._state.columns
        self._classes = self._columns.target if isinstance(self._columns.target, ClassColumn) else None
        self._labels = _typed_labels(self._classes.classes) if self._classes else []

    def model(self) -> TabularModel:
        return TabularModel(self._columns, self._options.hidden_sizes, self._options.dropout)

    def dataset(self, split: str) -> EncodedRows | None:
        source = getattr(self._data, split)
        if source is not None and split not in self._splits:
            if split == "train" or isinstance(source, float):
                self._splits |= splits_of_train(self._data, self._state, self._seed)
            else:
                self._splits[split] = self.dataset_at(source)
        return self._splits.get(split)

    def dataset_at(self, path: str) -> EncodedRows:
        return encoded_at(path, self._data, self._columns).examples

    def files_at(self, location: str) -> list[StoragePath]:
        return find_files(location, IN_FOLDERS)[0]

    def check_unchanged(self, split: str) -> None:
        if (checksum := self._state.held_out_checksums.get(split)) is None:
            super().check_unchanged(split)
            return
        encoded = encoded_at(location := getattr(self._data, split), self._data, self._columns)
        if encoded.checksum != checksum:
            raise ChangedData("rows", location, split)
        self._splits[split] = encoded.examples

    def inputs_at(self, location: str) -> Iterator[Inputs]:
        files, columns = self.files_at(location), self._columns
        names = [column.name for column in columns.numbers] + [column.name for column in columns.categories]
        schema = read_schema(files, location, self._data, names)
        size, unknown = 0, np.zeros(len(columns.categories), np.int64)
        for piece in read_pieces(files, location, self._data, names):
            examples = EncodedRows.of(piece, columns, np.zeros(len(piece)), IN_MEMORY)
            size, unknown = size + len(piece), unknown + examples.unknown_categories()
            yield Inputs(examples, piece.as_arrow(schema))
        if not size:
            raise InputError(f"{location} has no rows of data.")
        for warning in unknown_category_warnings("input", size, unknown, columns):
            log(f"Warning: {warning}")

    def collate(self, examples: Any) -> Any:
        # `EncodedRows.__getitems__` has made the batch already. Single rows come as a list.
        return tuple(super().collate(examples)) if isinstance(examples, list) else examples

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        inputs, categories, targets = batch
        outputs = cast(TabularModel, model).from_inputs(inputs, categories)
        if self._classes:
            total = functional.cross_entropy(outputs, targets, reduction="sum")
        else:
            total = functional.mse_loss(outputs[:, 0], targets, reduction="sum")
        return Loss(total, len(targets), {} if model.training else {"outputs": outputs, "targets": targets})

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        inputs, categories, _ = batch
        perceptron = cast(TabularModel, model)
        outputs = perceptron.from_inputs(inputs, categories)
        if perceptron.target_scaling is not None:
            return {"prediction": perceptron.target_scaling.undo(outputs[:, 0])}
        probabilities, classes = outputs.double().softmax(dim=1).max(dim=1)
        return {"prediction": [self._labels[number] for number in classes.tolist()], "probability": probabilities}

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        predicted, targets = outputs["outputs"].detach().cpu().double(), outputs["targets"].cpu().numpy()
        target = self._columns.target
        if isinstance(target, ClassColumn):
            probabilities = predicted.softmax(dim=1).numpy()
            return {name: metric(probabilities, targets) for name, metric in CLASSIFICATION_METRICS.items()}
        # Both are standardised, so an error is in standard deviations.
        amounts = predicted[:, 0].numpy()
        return {name: metric(amounts, targets) * target.deviation for name, metric in REGRESSION_METRICS.items()}

    def totals(self, examples: int) -> Totals | None:
        if examples <= _MAX_ROWS_KEPT:
            return None
        target = self._columns.target
        return ClassTotals(len(target.classes)) if isinstance(target, ClassColumn) else ErrorTotals(target.deviation)

    def metric_names(self) -> list[str]:
        return list(CLASSIFICATION_METRICS if self._classes else REGRESSION_METRICS)

    def describe(self) -> list[str]:
        return self._state.description

    def warnings(self) -> list[str]:
        return self._state.warnings


def _typed_labels(classes: Sequence[str]) -> list[Any]:
    """The classes as numbers or booleans, if they are spelt just as those are. So 007 stays text."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes):
        return [int(label) for label in classes]
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,6})(\.0|\.[0-9]{0,7}[1-9])?", label) for label in classes):
        return [float(label) for label in classes]
    if set(classes) == {"false", "true"}:
        return [label == "true" for label in classes]
    return list(classes)
