"""`task.options` of the built-in images task."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.config.fields import Real, Section, Text, Whole, one_of

CNN = "cnn"


def _size(value: Any) -> Any:
    if str(value).strip().lower() == "auto":
        return "auto"
    sides = value if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2 or not all(re.fullmatch(r"[1-9]\d*", str(side)) for side in sides):
        raise ValueError(f"expected auto, a square's side such as 224, or [height, width], not {value!r}.")
    return tuple(map(int, sides))


def _name(value: Any) -> Any:
    return CNN if str(value).lower() == CNN else value


class Augment(Section):
    crop: Annotated[Real, Field(gt=0, le=1)] | None = None
    """The smallest share of the area that a random resized crop keeps."""
    shift: Annotated[Whole, Field(ge=0)] = 0
    flip: bool = False
    brightness: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    contrast: Annotated[Real, Field(ge=0, lt=1)] = 0.0


class ImagesOptions(Section):
    model: Annotated[Text, BeforeValidator(_name)] = CNN
    method: Annotated[Literal["full", "head"], one_of("full", "head")] = "full"
    image_size: Annotated[tuple[int, int] | Literal["auto"], BeforeValidator(_size)] = "auto"
    colour: Annotated[Literal["auto", "grey", "rgb"], one_of("auto", "grey", "rgb", aliases={"gray": "grey"})] = "auto"
    dropout: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    image_column: Text | None = None
    augment: Augment = Augment()

    @model_validator(mode="after")
    def _suits_the_model(self) -> Self:
        if self.model != CNN and (self.dropout or self.colour != "auto"):
            name = "dropout" if self.dropout else "colour"
            raise ValueError(f"{name} is for model: cnn. A pretrained model has its own, so remove it.")
        return self
