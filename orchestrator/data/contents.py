"""What a batch holds, whatever it is made of."""

import io
import pickle
from typing import Any

import numpy as np
import torch


class Contents(pickle.Pickler):
    """Pickling finds the way into any container, a user's own too. It raises where that cannot be done."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.tensors: list[torch.Tensor] = []
        self.numbers: list[torch.Tensor | np.ndarray] = []
        self.plain: list[str | bytes | int | float] = []

    def persistent_id(self, member: Any) -> int | None:
        if isinstance(member, torch.Tensor):
            self.tensors.append(member)
        if isinstance(member, torch.Tensor) or (isinstance(member, np.ndarray) and not member.dtype.hasobject):
            self.numbers.append(member)
            return 0
        if isinstance(member, str | bytes | int | float):
            self.plain.append(member)
        return None
