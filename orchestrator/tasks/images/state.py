"""What a run of the images task stores about its data and its model."""

from typing import Any

from pydantic import BaseModel

from orchestrator.tasks.builtin import check_readable
from orchestrator.tasks.images.framing import Framing
from orchestrator.tasks.images.sources import Label, ParquetColumns
from orchestrator.tasks.pretrained import Files

FORMAT_VERSION = 1


class Backbone(BaseModel):
    """A pretrained model's identity and configs."""

    name: str
    revision: str | None
    """The commit on the Hub. A folder has none."""
    model_type: str
    config: Files
    preprocessor: Files
    unused: list[str]
    """Parameters that classifying never touches, such as a mask token."""


class ImagesState(BaseModel):
    """The task's part of task.json."""

    format_version: int = FORMAT_VERSION
    classes: list[Label]
    framing: Framing
    backbone: Backbone | None
    checksums: dict[str, str]
    """The checksum of each split that has a location of its own."""
    columns: ParquetColumns | None = None
    description: list[str]
    warnings: list[str]

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "ImagesState":
        check_readable(stored, FORMAT_VERSION)
        return cls(**stored)
