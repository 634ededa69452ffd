"""The `tabular` task."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.config.data import DataConfig
from orchestrator.data.files import find_files
from orchestrator.data.progress import log
from orchestrator.data.scratch import IN_MEMORY, chunks
from orchestrator.data.tables import IN_FOLDERS, read_pieces, read_schema
from orchestrator.errors import Fix, InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Loss
from orchestrator.tasks.baselines import TrivialModel, commonest_class, training_mean
from orchestrator.tasks.builtin import BuiltInTask, ChangedData, Inputs, Totals
from orchestrator.tasks.metrics import (
    CLASSIFICATION_METRICS,
    MAX_SCORES_KEPT,
    REGRESSION_METRICS,
    ClassTotals,
    ErrorTotals,
    class_predictions,
    classification_metrics,
)
from orchestrator.tasks.tabular.data import Batch, EncodedRows, EncodedTable, encoded_at, splits_of_train
from orchestrator.tasks.tabular.drift import Drift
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
            earlier = TabularState.stored(origin, "The run in task.init_from") if origin else None
            self._state, self._splits = fit(data, self._options, seed, earlier)
        else:
            self._state = TabularState.stored(data_state, "This run")
        self._has_warned = data_state is None  # in the plan, of all the splits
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
                self._splits[split] = self._encoded_at(source, warns=not self._has_warned).examples
        return self._splits.get(split)

    def dataset_at(self, path: str) -> EncodedRows:
        return self._encoded_at(path, warns=True).examples

    def _encoded_at(self, location: str, *, warns: bool) -> EncodedTable:
        encoded = encoded_at(location, self._data, self._columns, self._state.conventions)
        _warn(encoded.warnings if warns else [])
        return encoded

    def files_at(self, location: str) -> list[StoragePath]:
        return find_files(location, IN_FOLDERS)[0]

    def check_unchanged(self, split: str) -> None:
        if (checksum := self._state.held_out_checksums.get(split)) is None:
            super().check_unchanged(split)
            return
        encoded = self._encoded_at(location := getattr(self._data, split), warns=False)
        if encoded.checksum != checksum:
            # An older run read each file by itself, and its best step so far was chosen on that reading.
            encoded = encoded_at(location, self._data, self._columns, None)
            if encoded.checksum != checksum:
                raise ChangedData("rows", location, split)
            _warn([f"This run goes on reading {location} unlike data.train. To correct that, use --restart."])
        self._splits[split] = encoded.examples

    def inputs_at(self, location: str) -> Iterator[Inputs]:
        files, columns, trained = self.files_at(location), self._columns, self._state.conventions
        names = list(dict.fromkeys([column.name for column in columns.numbers] + [c.name for c in columns.categories]))
        schema = read_schema(files, location, self._data, names, trained)
        drift, misread = Drift(columns), dict[str, None]()
        for piece in read_pieces(files, location, self._data, names, trained):
            examples = EncodedRows.of(piece, columns, np.zeros(len(piece)), IN_MEMORY, drift)
            misread |= dict.fromkeys(piece.warnings())
            yield Inputs(examples, piece.as_arrow(schema))
        if not drift.rows:
            raise InputError(f"{location} has no rows of data.")
        _warn([*misread, *drift.warnings()])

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
        assert self._classes is not None
        return class_predictions(outputs, self._labels, torch.float64, self._classes.classes)

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        predicted, targets = outputs["outputs"].detach().cpu(), outputs["targets"].cpu()
        target = self._columns.target
        if isinstance(target, ClassColumn):
            return classification_metrics(predicted, targets)
        # Both are standardised, so an error is in standard deviations.
        amounts = predicted[:, 0].double().numpy()
        return {
            name: metric(amounts, targets.numpy()) * target.deviation for name, metric in REGRESSION_METRICS.items()
        }

    def totals(self, examples: int) -> Totals | None:
        target = self._columns.target
        if isinstance(target, ClassColumn):
            is_large = examples > _MAX_ROWS_KEPT or examples * len(target.classes) > MAX_SCORES_KEPT
            return ClassTotals(len(target.classes)) if is_large else None
        return ErrorTotals(target.deviation) if examples > _MAX_ROWS_KEPT else None

    def baseline(self) -> TrivialModel:
        train, validation, target = self._targets("train"), self._targets("validation"), self._columns.target
        if isinstance(target, ClassColumn):
            return commonest_class(train, validation, len(target.classes))
        return training_mean(train, validation, target.deviation)

    def _targets(self, split: str) -> Iterator[NDArray[Any]]:
        examples = cast(EncodedRows, self.dataset(split))
        return chunks(examples.targets) if examples.rows is None else map(examples.targets.take, chunks(examples.rows))

    def metric_names(self) -> list[str]:
        return list(CLASSIFICATION_METRICS if self._classes else REGRESSION_METRICS)

    def describe(self) -> list[str]:
        return self._state.description

    def warnings(self) -> list[str]:
        return self._state.warnings

    def suggested_fix(self) -> Fix | None:
        if not (names := self._state.identifiers):
            return None
        note = f"Left out by task.options.ignore, as IDs or free text: {', '.join(names)}."
        return Fix({"task.options.ignore": [*self._options.ignore, *names]}, note)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log(f"Warning: {warning}")


def _typed_labels(classes: Sequence[str]) -> list[Any]:
    """The classes as numbers or booleans, if they are spelt just as those are. So 007 stays text."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes):
        return [int(label) for label in classes]
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,6})(\.0|\.[0-9]{0,7}[1-9])?", label) for label in classes):
        return [float(label) for label in classes]
    if set(classes) == {"false", "true"}:
        return [label == "true" for label in classes]
    return list(classes)
