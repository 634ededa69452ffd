"""The images task's options, its starter project of circles, squares and triangles, and its registry entry."""

import io
import random
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.config.fields import Auto, Count, Real, Section, Text, Whole, one_of
from orchestrator.installation import require
from orchestrator.registry import TaskSpec
from orchestrator.tasks.starter import InitRequest, Settings, Starter, data_settings, default_settings

CNN = "cnn"

_SIDE, _IMAGES_PER_CLASS = 24, 150
_CORNERS = {"circle": 32, "square": 4, "triangle": 3}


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
    crop: Annotated[Real, Field(gt=0, le=1)] | None = Field(
        default=None,
        description="a random resized crop that keeps this fraction of the area or more, stretched by up to 4:3",
    )
    shift: Annotated[Whole, Field(ge=0)] = Field(
        default=0, description="moves the resized image by up to this many pixels each way, filling with black"
    )
    flip: bool = Field(default=False, description="mirrors left and right half the time")
    brightness: Annotated[Real, Field(ge=0, lt=1)] = Field(default=0.0, description="`0.2` multiplies it by 0.8 to 1.2")
    contrast: Annotated[Real, Field(ge=0, lt=1)] = Field(default=0.0, description="`0.2` multiplies it by 0.8 to 1.2")


class ImagesOptions(Section):
    model: Annotated[Text, BeforeValidator(_name)] = Field(
        default=CNN, description="`cnn`, a name on the Hugging Face Hub, or a saved folder"
    )
    method: Annotated[Literal["full", "head"], one_of("full", "head")] = Field(
        default="full", description="`full`, or `head` to train only the last layer"
    )
    image_size: Annotated[
        tuple[int, int] | Literal["auto"], BeforeValidator(_size, Auto | Count | tuple[Count, Count])
    ] = Field(default="auto", description="a square's side, or `[height, width]`")
    colour: Annotated[Literal["auto", "grey", "rgb"], one_of("auto", "grey", "rgb", aliases={"gray": "grey"})] = Field(
        default="auto", description="`grey` or `rgb`; for the CNN only"
    )
    dropout: Annotated[Real, Field(ge=0, lt=1)] = Field(default=0.0, description="before the head; for the CNN only")
    image_column: Text | None = Field(
        default=None, description="Parquet's image column; by default the only one with bytes"
    )
    augment: Augment = Field(
        default=Augment(),
        description="random changes to training images, in the order crop, brightness, contrast, shift, flip",
    )

    @model_validator(mode="after")
    def _suits_the_model(self) -> Self:
        if self.model != CNN and (self.dropout or self.colour != "auto"):
            name = "dropout" if self.dropout else "colour"
            raise ValueError(f"{name} is for model: cnn. A pretrained model has its own, so remove it.")
        return self


def _starter(request: InitRequest) -> Starter:
    require("The images task", "PIL")
    is_pretrained = str(request.given.get("task.options.model", CNN)).lower() != CNN
    settings: Settings = {
        "task.name": ("images", "gives each image one class"),
        "task.options.model": (
            "cnn",
            "cnn, or a pretrained model such as facebook/dinov2-small with a lower learning rate",
        ),
        "task.options.augment.shift": (2, "pixels; also flip, crop, brightness and contrast"),
        **data_settings("shapes", "a folder with a folder for each class, or Parquet"),
        **default_settings(lr=5e-5 if is_pretrained else 1e-3),
    }
    epochs = 20 if request.has_data else 5
    return Starter(
        settings,
        steps=3000,
        max_epochs=epochs,
        max_batch_size=128,
        sample_examples=3 * _IMAGES_PER_CLASS,
        files=_shapes,
    )


def _shapes() -> dict[str, bytes]:
    from PIL import Image, ImageDraw

    draw, files = random.Random(0), {}
    for shape, corners in _CORNERS.items():
        for number in range(_IMAGES_PER_CLASS):
            dark, light = (tuple(draw.randrange(low, low + 100) for _ in "rgb") for low in (0, 156))
            image, radius = Image.new("RGB", (_SIDE, _SIDE), dark), draw.uniform(6, 10)
            x, y = (draw.uniform(radius, _SIDE - radius) for _ in "xy")
            ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, draw.uniform(-15, 15), light)
            image.save(png := io.BytesIO(), "PNG")
            files[f"shapes/{shape}/{number:03}.png"] = png.getvalue()
    return files


SPEC = TaskSpec(
    "orchestrator.tasks.images.task:ImagesTask",
    ImagesOptions,
    _starter,
    requires=("PIL",),
    packages=lambda values: {"pillow"} if values("model") == {CNN} else {"pillow", "transformers"},
    data_files="orchestrator.tasks.images.parquet:data_files",
    extensions="orchestrator.data.files:COLUMNAR",
)
