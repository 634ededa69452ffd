"""What a run of the images task stores about its data and its model."""

from typing import Any

from pydantic import BaseModel

from orchestrator.errors import InputError
from orchestrator.tasks.images.framing import Framing
from orchestrator.tasks.images.source import Label
from orchestrator.tasks.pretrained import Files

FORMAT_VERSION = 1


class Backbone(BaseModel):
    name: str
    revision: str | None
    """The commit on the Hub. A folder has none."""
    model_type: str
    config: Files
    preprocessor: Files
    unused: list[str]
    """Parameters that classifying never touches, such as a mask token."""


class Fitted(BaseModel):
    format_version: int = FORMAT_VERSION
    classes: list[Label]
    framing: Framing
    backbone: Backbone | None
    checksums: dict[str, str]
    """Of each split that has a location of its own."""
    description: list[str]
    warnings: list[str]

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Fitted":
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"This run stores its images task in format {stored['format_version']}, and this version of "
                f"orchestrator reads up to {FORMAT_VERSION}. Upgrade to use it."
            )
        return cls(**stored)
