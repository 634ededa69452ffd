"""The built-in convolutional network."""

from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from orchestrator.config.images import ImagesOptions
from orchestrator.tasks.images.framing import Framing

_LONGEST_SIDE = 128
_FIRST_WIDTH, _GREATEST_WIDTH, _GROUPS = 32, 256, 8
_FEWEST_STAGES, _LAST_SIDE = 3, 4


def cnn_framing(options: ImagesOptions, facts: NDArray[Any], earlier: Framing | None) -> Framing:
    if options.image_size != "auto":
        height, width = options.image_size
    elif earlier:
        height, width = earlier.height, earlier.width
    else:
        medians = [float(np.median(facts[side])) for side in ("height", "width")]
        height, width = (max(round(side * min(_LONGEST_SIDE / max(medians), 1)), 1) for side in medians)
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
    """GroupNorm sees one image at a time, so neither the micro-batch nor the workers change the result."""
    stages: list[nn.Module] = []
    channels, height, width = framing.channels, framing.height, framing.width
    while len(stages) < _FEWEST_STAGES or max(height, width) > _LAST_SIDE:
        wider, step = min(_FIRST_WIDTH << len(stages), _GREATEST_WIDTH), 2 if max(height, width) > _LAST_SIDE else 1
        layers = OrderedDict[str, nn.Module](
            convolution=nn.Conv2d(channels, wider, 3, padding=1, bias=False),
            pool=nn.MaxPool2d(step, ceil_mode=True),  # first, which leaves the other two a quarter of the work
            norm=nn.GroupNorm(_GROUPS, wider),
            relu=nn.ReLU(),
        )
        stages.append(nn.Sequential(layers))
        channels, height, width = wider, -(-height // step), -(-width // step)
    return nn.Sequential(
        OrderedDict(
            stages=nn.Sequential(*stages),
            flatten=nn.Flatten(),
            dropout=nn.Dropout(dropout),
            classifier=nn.Linear(channels * height * width, classes),
        )
    )
