"""The model that `load_model` returns, and the built-in convolutional network."""

from collections import OrderedDict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from orchestrator.maths.batching import ceil_divide
from orchestrator.tasks.images.data import unreadable_error
from orchestrator.tasks.images.framing import BadImage, Framing
from orchestrator.tasks.images.sources import Label
from orchestrator.tasks.images.spec import ImagesOptions

_MAX_SIDE = 128
_FIRST_WIDTH, _MAX_WIDTH, _GROUPS = 32, 256, 8
_MIN_STAGES, _LAST_SIDE = 3, 4


class Classifier(nn.Module):
    """Maps uint8 pixels of shape (images, channels, height, width) to a logit for each of `classes`.

    The pixels are normalised here, on the device, since bytes are a quarter of the size of floats.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Module, framing: Framing, classes: list[Label]) -> None:
        super().__init__()
        self.network, self.framing, self.classes = network, framing, classes
        for name, values in (("mean", framing.mean), ("deviation", framing.deviation)):
            self.register_buffer(name, torch.tensor([255 * value for value in values]).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.dtype != torch.uint8:
            raise TypeError(f"The model takes uint8 pixels, not {pixels.dtype}. model.read(path) makes them.")
        outputs = self.network((pixels - self.mean) / self.deviation)
        logits: Tensor = getattr(outputs, "logits", outputs)
        return logits

    def read(self, *images: str | PathLike[str] | bytes) -> Tensor:
        """Make a batch from image files, or from their bytes, as evaluation does."""
        batch = []
        for number, image in enumerate(images, 1):
            try:
                batch.append(self.framing.pixels(image if isinstance(image, bytes) else Path(image).read_bytes()))
            except BadImage as cause:
                raise unreadable_error(
                    [(f"Image {number}" if isinstance(image, bytes) else str(image), cause)]
                ) from None
        return torch.from_numpy(np.stack(batch)).contiguous().to(self.mean.device)


def cnn_framing(options: ImagesOptions, facts: NDArray[Any], earlier: Framing | None) -> Framing:
    """Choose the CNN's image size and channels: from the options, or else an earlier run, or else the data."""
    if options.image_size != "auto":
        height, width = options.image_size
    elif earlier:
        height, width = earlier.height, earlier.width
    else:
        medians = [float(np.median(facts[side])) for side in ("height", "width")]
        height, width = (max(round(side * min(_MAX_SIDE / max(medians), 1)), 1) for side in medians)
    found = earlier.channels if earlier else 3 if facts["is_colour"].any() else 1
    channels = {"grey": 1, "rgb": 3, "auto": found}[options.colour]
    return Framing(
        height=height,
        width=width,
        channels=channels,
        resized=(height, width),
        resample=Image.Resampling.BILINEAR,
        mean=[0.5] * channels,
        deviation=[0.5] * channels,
    )


def cnn(framing: Framing, classes: int, dropout: float) -> nn.Module:
    """The built-in network. Its GroupNorm sees one image at a time, so the batching does not change the result."""
    stages: list[nn.Module] = []
    channels, height, width = framing.channels, framing.height, framing.width
    while len(stages) < _MIN_STAGES or max(height, width) > _LAST_SIDE:
        wider, step = min(_FIRST_WIDTH << len(stages), _MAX_WIDTH), 2 if max(height, width) > _LAST_SIDE else 1
        layers = OrderedDict[str, nn.Module](
            convolution=nn.Conv2d(channels, wider, 3, padding=1, bias=False),
            pool=nn.MaxPool2d(step, ceil_mode=True),  # first, which leaves the other two a quarter of the work
            norm=nn.GroupNorm(_GROUPS, wider),
            relu=nn.ReLU(),
        )
        stages.append(nn.Sequential(layers))
        channels, height, width = wider, ceil_divide(height, step), ceil_divide(width, step)
    return nn.Sequential(
        OrderedDict(
            stages=nn.Sequential(*stages),
            flatten=nn.Flatten(),
            dropout=nn.Dropout(dropout),
            classifier=nn.Linear(channels * height * width, classes),
        )
    )
