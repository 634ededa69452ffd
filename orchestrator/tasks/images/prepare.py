"""Checking the images and the model before training, and describing both for the plan."""

from dataclasses import dataclass, field

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.data.splits import locations_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.builtin import Findings
from orchestrator.tasks.images.backbone import check_backbone, read_backbone
from orchestrator.tasks.images.classifier import cnn_framing
from orchestrator.tasks.images.data import LabelledImages, check_images, targets_of
from orchestrator.tasks.images.framing import Framing, describe_augmentation
from orchestrator.tasks.images.parquet import locate
from orchestrator.tasks.images.sources import HELD_OUT, ImageLabels, Label
from orchestrator.tasks.images.spec import CNN, ImagesOptions
from orchestrator.tasks.images.state import Backbone, ImagesState

_MAX_LONE_IMAGES = 2000


@dataclass
class ImagePreparation:
    """One reading of the data for a new run, which gathers the plan's description and warnings."""

    data: DataConfig
    options: ImagesOptions
    origin: ImagesState | None
    estimate: bool
    findings: Findings = field(default_factory=Findings)

    def run(self) -> tuple[ImagesState, dict[str, LabelledImages]]:
        """Return the state to store, and the splits. All that can be refused quickly comes before any decoding."""
        data, options = self.data, self.options
        train = locate(str(data.train), options.image_column)
        columns = train.columns(data.target)
        sources = {
            split: train if split == "train" else locate(at, options.image_column, columns)
            for split, at in locations_of(data).items()
        }
        labels = {split: source.labels(data.target) for split, source in sources.items()}
        train.check_for_training(labels["train"])
        self.findings.description.append(f"{train.location} has {train.size:,} images, in {train.layout(data.target)}.")
        classes = self._classes(labels["train"])
        targets = {split: targets_of(source, labels[split], classes) for split, source in sources.items()}
        backbone, framing = self._backbone(classes)

        splits = {}
        for split, source in sources.items():
            splits[split] = LabelledImages.of(
                source, check_images(source, data, estimate=self.estimate), targets[split]
            )
            self.findings.warnings += splits[split].left_out()
        framing = framing or cnn_framing(options, splits["train"].facts(), self._earlier_framing)
        self._describe(framing, splits["train"])
        state = ImagesState(
            classes=classes,
            framing=framing,
            backbone=backbone,
            checksums={split: labelled.checksum() for split, labelled in splits.items()},
            columns=columns,
            description=self.findings.description,
            warnings=self.findings.warnings,
        )
        return state, splits

    @property
    def _earlier_framing(self) -> Framing | None:
        return self.origin.framing if self.origin else None

    def _classes(self, labels: ImageLabels) -> list[Label]:
        sizes = np.bincount(labels.codes + 1, minlength=len(labels.names) + 1)[1:]
        present = [name for name, size in zip(labels.names, sizes, strict=True) if size]
        if len(present) < 2:
            raise InputError(
                f"{self.data.train} has {f'only the class {present[0]!r}' if present else 'no class'}, so there is "
                "nothing to learn. Give the folder that directly holds the class folders, or Parquet with two or "
                "more labels besides -1, which stands for none.",
                key="data.train",
            )
        if len(present) > _MAX_LONE_IMAGES and sizes.max() == 1:
            raise InputError(
                f"{self.data.train} has {len(present):,} classes of one image each, such as {present[0]!r}, and the "
                f"limit for that is {_MAX_LONE_IMAGES:,}. They look like IDs. Put the images of one class into one "
                "folder, or for Parquet name another column in data.target.",
                key="data.train",
            )
        each = " to ".join(f"{size:,}" for size in sorted({sizes[sizes > 0].min(), sizes.max()}))
        names = abbreviated_list(present, 10)
        self.findings.description.append(f"Classes ({len(present):,}): {names}. Images in each: {each}.")
        if suspects := [name for name in present if str(name).lower() in HELD_OUT]:
            self.findings.warnings.append(
                f"{suspects[0]!r} is taken for a class. If it is a split, move it out of data.train."
            )
        classes, seen = labels.names, set(map(str, present))
        if self.origin and seen <= set(map(str, self.origin.classes)):
            classes = self.origin.classes
            self.findings.description.append(
                f"The model keeps the {len(classes):,} classes of task.init_from, in their order."
            )
        elif self.origin:
            self.findings.warnings.append(
                f"The head of task.init_from is for other classes ({abbreviated_list(self.origin.classes)}), "
                "so it has to be trained again."
            )
        if absent := [name for name in classes if str(name) not in seen]:
            self.findings.warnings.append(f"These classes have no training image: {abbreviated_list(absent)}.")
        return classes

    def _backbone(self, classes: list[Label]) -> tuple[Backbone | None, Framing | None]:
        options, origin = self.options, self.origin
        backbone, framing = None, None
        if options.model != CNN:
            backbone, framing = read_backbone(options, self._earlier_framing)
        if origin and (origin.backbone and origin.backbone.model_type) != (backbone and backbone.model_type):
            name = origin.backbone.name if origin.backbone else CNN
            message = f"task.init_from is a run of {name}, not of {options.model}. Set task.options.model to {name}."
            raise InputError(message, key="task.options.model")
        trained = "Only its head is trained" if options.method == "head" else "All of it is trained"
        if not (backbone and framing):
            self.findings.description.append(f"The model is the built-in CNN. {trained}.")
            if options.method == "head" and not origin:
                self.findings.warnings.append(
                    "With method: head the rest of the CNN stays random, unless task.init_from is set."
                )
            return None, None
        commit = f" at commit {backbone.revision[:8]}" if backbone.revision else ""
        self.findings.description.append(
            f"The model is {backbone.name}{commit}, with a head for these classes. {trained}."
        )
        if not self.estimate:
            backbone, warnings = check_backbone(backbone, framing, classes)
            self.findings.warnings += warnings
        return backbone, framing

    def _describe(self, framing: Framing, train: LabelledImages) -> None:
        facts, augment = train.facts(), self.options.augment
        if augment.shift >= min(framing.height, framing.width):
            key = "task.options.augment.shift"
            raise InputError(f"{key} would move an image out of its {framing.height} × {framing.width} frame.", key=key)
        how = "stretched" if framing.resized == (framing.height, framing.width) else "resized and cropped"
        self.findings.description.append(
            f"The median image is {np.median(facts['height']):.0f} high and {np.median(facts['width']):.0f} wide, and "
            f"{facts['is_colour'].mean():.0%} are in colour. Each is {how} to {framing.height} × {framing.width} "
            f"in {'grey' if framing.channels == 1 else 'RGB'}."
        )
        if train.checked.is_sample:
            self.findings.description.append(f"That is judged from {len(facts)} images. A run first checks them all.")
        self.findings.description += describe_augmentation(augment)
