"""Sketches: a few numbers that identify a batch, and stay close when only its last bits differ.

Run folders hold them, so what is computed here changes only together with `planning.samples.FORMAT_VERSION`.
"""

import hashlib
import io
import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import torch

Sketch = list[list[Any]]
"""For each tensor: a text that must be equal, a tolerance, and the projections that must be within it."""

_MAX_TENSORS, _MAX_NUMBERS, _PROJECTIONS = 16, 1 << 18, 4
_FINE, _COARSE = 1e-3, 0.05  # relative tolerances
_PIXELS = 256  # from this many numbers up it may be an image, which two decoders give a level or two apart


class Contents(pickle.Pickler):
    """Collects the tensors, arrays and plain values in a batch that is passed to `dump`.

    Pickling finds the way into any container, a user's own too. It raises where that cannot be done.
    """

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

    def text_bytes(self) -> bytes:
        """The batch's texts, sorted. Paths are left out, since they change when the project moves."""
        return ascii(sorted(text for text in self.plain if isinstance(text, str) and "/" not in text)).encode()


def sketch_of(batch: Any) -> Sketch:
    contents = Contents()
    contents.dump(batch)
    numbers = [torch.as_tensor(one) for one in contents.numbers if torch.is_tensor(one) or one.dtype.kind in "biuf"]
    plain = [one for one in numbers if one.layout == torch.strided and not (one.is_complex() or one.is_nested)]
    return [[_digest(contents.text_bytes()), 0], *map(_of_tensor, plain[:_MAX_TENSORS])]


def exact_digest(batch: Any) -> str:
    """A digest of the batch's numbers, or of its plain values if it has none. It is never stored."""
    contents = Contents()
    with suppress(Exception):  # what was found until then will do
        contents.dump(batch)
    values = [content for part in contents.numbers for content in _bytes_of(part)]
    return _digest(b"".join(values) if values else ascii(sorted(map(repr, contents.plain))).encode())


def _bytes_of(numbers: torch.Tensor | np.ndarray) -> list[bytes]:
    if isinstance(numbers, np.ndarray):
        return [numbers.tobytes()]
    if numbers.is_nested:
        return [content for row in numbers.unbind() for content in _bytes_of(row)]
    if numbers.layout != torch.strided:
        sparse = numbers.to_sparse().coalesce()
        return [*_bytes_of(sparse.indices()), *_bytes_of(sparse.values())]
    return [numbers.to(torch.complex128 if numbers.is_complex() else torch.float64).numpy(force=True).tobytes()]


def are_alike(first: Sketch, second: Sketch) -> bool:
    return len(first) == len(second) and all(
        ours[0] == theirs[0]
        and np.linalg.norm(np.subtract(ours[2:], theirs[2:])) <= max(ours[1], theirs[1]) * _PROJECTIONS**0.5
        for ours, theirs in zip(first, second, strict=True)
    )


def _of_tensor(tensor: torch.Tensor) -> list[Any]:
    shape, flat = "x".join(map(str, tensor.shape)), tensor.detach().cpu().reshape(-1)
    may_be_pixels = len(flat) >= _PIXELS and (flat.is_floating_point() or flat.dtype == torch.uint8)
    if not (flat.is_floating_point() or may_be_pixels):
        return [f"{shape} {_digest(flat.numpy().astype('<i8').tobytes())}", 0]
    values = flat[:: len(flat) // _MAX_NUMBERS + 1].double().nan_to_num(0, 0, 0).clamp(-1e100, 1e100).numpy()
    tolerance = _COARSE if may_be_pixels or flat.element_size() <= 2 else _FINE
    floor = 1 if flat.dtype == torch.uint8 else 1e-5
    # A random sum of signs moves by about the length of the change, wherever in the tensor that is.
    signs = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(len(values) * _PROJECTIONS // 8 + 1), np.uint8))
    projections = (2.0 * signs[: len(values) * _PROJECTIONS] - 1).reshape(_PROJECTIONS, -1) @ values
    return [shape, float(tolerance * np.linalg.norm(values) + floor * len(values) ** 0.5), *projections.tolist()]


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=6).hexdigest()
