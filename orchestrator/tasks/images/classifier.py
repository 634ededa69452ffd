"""The model that `load_model` returns."""

from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.tasks.images.checking import unreadable
from orchestrator.tasks.images.decoding import BadImage
from orchestrator.tasks.images.framing import Framing
from orchestrator.tasks.images.source import Label


class Classifier(nn.Module):
    """Takes uint8 pixels of shape (images, channels, height, width), and returns a logit for each of `classes`.

    They are normalised here, on the device, since bytes are a quarter of the size of floats.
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
                raise unreadable([(f"Image {number}" if isinstance(image, bytes) else str(image), cause)]) from None
        return torch.from_numpy(np.stack(batch)).contiguous().to(self.mean.device)
