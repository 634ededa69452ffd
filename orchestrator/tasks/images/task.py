"""The `images` task."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.config.data import DataConfig
from orchestrator.data.progress import log
from orchestrator.data.splits import held_out_fractions, split_rows
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Loss
from orchestrator.tasks.baselines import TrivialModel, commonest_class
from orchestrator.tasks.builtin import BuiltInTask, ChangedData, Inputs
from orchestrator.tasks.images import backbone
from orchestrator.tasks.images.classifier import Classifier, cnn
from orchestrator.tasks.images.data import ImageDataset, LabelledImages, check_images, targets_of
from orchestrator.tasks.images.framing import augmented_pixels
from orchestrator.tasks.images.parquet import locate
from orchestrator.tasks.images.prepare import ImagePreparation
from orchestrator.tasks.images.sources import ImageSource
from orchestrator.tasks.images.spec import ImagesOptions
from orchestrator.tasks.images.state import ImagesState
from orchestrator.tasks.metrics import CLASSIFICATION_METRICS, class_predictions

Batch = tuple[Tensor, Tensor]
_ROWS_SCORED = 1024


class ImagesTask(BuiltInTask):
    """Gives each image one class."""

    decodes = True
    uses_all_parameters = True  # a pretrained model's unused ones are found beforehand, and frozen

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
        self._data, self._options, self._seed = data, ImagesOptions(**options), seed
        self._splits: dict[str, LabelledImages] = {}
        if data_state is None:
            earlier = ImagesState.read(origin) if origin else None
            self._state, self._splits = ImagePreparation(data, self._options, earlier, estimate).run()
        else:
            self._state = ImagesState.read(data_state)
        self.data_state = self._state.model_dump(mode="json")
        self._classes, self._framing, self._backbone = self._state.classes, self._state.framing, self._state.backbone

    def model(self) -> Classifier:
        if self._backbone:
            here = self._backbone.model_copy(update={"name": self._options.model})  # its folder may have moved
            return self._classifier(backbone.pretrained_network(here, self._classes))
        return self._classifier(cnn(self._framing, len(self._classes), self._options.dropout))

    def blank_model(self) -> Classifier:
        if self._backbone:
            return self._classifier(backbone.blank_network(self._backbone, self._classes))
        return self.model()

    def dataset(self, split: str) -> ImageDataset | None:
        given = getattr(self._data, split)
        if given is None:
            return None
        labelled = self._unchanged("train" if isinstance(given, float) else split)
        rows = labelled.rows
        if split == "train" or isinstance(given, float):
            rows = rows[
                split_rows(labelled.targets[rows].astype(np.int64), held_out_fractions(self._data), self._seed)[split]
            ]
        augmented = partial(augmented_pixels, framing=self._framing, augment=self._options.augment)
        return labelled.dataset(rows, augmented if split == "train" else self._framing.pixels)

    def dataset_at(self, path: str) -> ImageDataset:
        labelled = self._labelled(path)
        for sentence in labelled.left_out():
            log(sentence)
        return labelled.dataset(labelled.rows, self._framing.pixels)

    def files_at(self, location: str) -> Iterator[StoragePath]:
        read = (labelled.source for labelled in self._splits.values() if labelled.source.location == location)
        return (next(read, None) or self._locate(location)).files()

    def inputs_at(self, location: str) -> Iterator[Inputs]:
        source = self._locate(location)
        if source.unread:
            log(source.unread)
        for chunk in source.chunks(with_columns=True):
            yield Inputs(ImageDataset(source, chunk.rows, chunk.content, self._framing.pixels), chunk.columns)

    def collate(self, examples: Any) -> Batch:
        pixels, targets = zip(*examples, strict=True)
        return torch.from_numpy(np.ascontiguousarray(np.stack(pixels))), torch.tensor(targets)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        pixels, targets = batch
        logits = model(pixels)
        total = functional.cross_entropy(logits, targets, reduction="sum")
        return Loss(total, len(targets), {} if model.training else {"logits": logits, "targets": targets})

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        # Log-odds rank as probabilities do, but do not tie near 1 in float32, which takes half the memory.
        logits = outputs["logits"].detach().cpu()
        scores = torch.empty_like(logits)
        for given, scored in zip(logits.split(_ROWS_SCORED), scores.split(_ROWS_SCORED), strict=True):
            scored.copy_(given.double().softmax(dim=1).logit())
        targets = outputs["targets"].cpu().numpy()
        return {name: metric(scores.numpy(), targets) for name, metric in CLASSIFICATION_METRICS.items()}

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Any]:
        logits = model(batch[0])
        return class_predictions(logits, self._classes, torch.promote_types(logits.dtype, torch.float32))

    def baseline(self) -> TrivialModel:
        splits = (cast(ImageDataset, self.dataset(split)) for split in ("train", "validation"))
        train, validation = ([np.asarray(split.targets)[split.rows]] for split in splits)
        return commonest_class(train, validation, len(self._classes))

    def export(self, model: nn.Module, folder: Path) -> None:
        if self._backbone is None:
            return super().export(model, folder)
        return backbone.export(cast(Classifier, model).network, self._backbone, folder)

    def metric_names(self) -> list[str]:
        return list(CLASSIFICATION_METRICS)

    def describe(self) -> list[str]:
        return self._state.description

    def warnings(self) -> list[str]:
        return self._state.warnings

    def _classifier(self, network: nn.Module) -> Classifier:
        if self._options.method == "head":
            backbone.freeze_all_but_head(network)
        return Classifier(network, self._framing, self._classes)

    def _locate(self, location: str) -> ImageSource:
        return locate(
            location, self._options.image_column, None if location == self._data.train else self._state.columns
        )

    def _labelled(self, location: str) -> LabelledImages:
        source = self._locate(location)
        targets = targets_of(source, source.labels(self._data.target), self._classes)
        return LabelledImages.of(source, check_images(source, self._data, estimate=False), targets)

    def _unchanged(self, split: str) -> LabelledImages:
        if split not in self._splits:
            labelled = self._labelled(location := getattr(self._data, split))
            if labelled.checksum() != self._state.checksums[split]:
                raise ChangedData("images or labels", location, split)
            self._splits[split] = labelled
        return self._splits[split]
