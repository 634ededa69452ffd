"""The images and text that a task logs: how they are encoded, and how a run's folder stores them."""

import hashlib
import io
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned
from orchestrator.store.run_folder import RunFolder

Kind = Literal["image", "text"]

MAX_PIXELS = 4096 * 4096
MAX_SIDE = 16_000  # MLflow's previews are WebP, which ends at 16,383
MAX_CHARACTERS = 1_000_000

_CHANNELS = (1, 3, 4)
_GRID_GAP = 2
_ENDINGS: dict[Kind, str] = {"image": "png", "text": "txt"}
_NAME_FILE = "name.json"
_ITEM_FILE = re.compile(r"([\w-]+)/(\d+)\.(png|txt)")


@dataclass(frozen=True)
class Media:
    """An image or a text, ready to be stored."""

    name: str
    kind: Literal["image", "text"]
    content: bytes
    """PNG, or UTF-8."""


def is_media(value: Any) -> bool:
    """Whether this is a text, a PIL image, or a tensor or an array of two or more dimensions."""
    if isinstance(value, np.ndarray) or _is_instance(value, "torch", "Tensor"):
        return bool(value.ndim >= 2)
    return isinstance(value, str) or _is_instance(value, "PIL.Image", "Image")


def as_media(name: str, value: Any) -> Media:
    """Encode a text or an image, or raise `InputError`."""
    if isinstance(value, str):
        if len(value) > MAX_CHARACTERS:
            raise InputError(
                f"The text logged as {name!r} has {len(value):,} characters. Log at most {MAX_CHARACTERS:,} of them."
            )
        return Media(name, "text", value.encode(errors="replace"))
    if not is_media(value):
        raise _not_an_image(name, value, "Log a number, a str, a PIL image, or an image as a tensor or an array.")
    from PIL import Image  # matplotlib depends on it

    pixels = _grid(_as_batch(name, _from_pil(value) if isinstance(value, Image.Image) else value))
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(png := io.BytesIO(), "PNG")
    return Media(name, "image", png.getvalue())


def _is_instance(value: object, module: str, class_name: str) -> bool:
    # Without importing the module, since the trackers' processes and the report do without torch.
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _from_pil(image: Any) -> NDArray[Any]:
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to 8
        return np.asarray(image, np.float32) / np.float32(65535)
    if image.mode in ("1", "L", "F"):
        return np.asarray(image)
    has_alpha = image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info
    return np.asarray(image.convert("RGBA" if has_alpha else "RGB")).transpose(2, 0, 1)


def _as_batch(name: str, value: Any) -> NDArray[np.uint8]:
    """A tensor or an array as N×C×H×W."""
    is_channel_last = False
    match shape := tuple(value.shape):
        case _ if 0 in shape:
            raise _not_an_image(name, value, "It is empty: log it only when it has pixels.")
        case (height, width):
            shape = (1, 1, height, width)
        case (channels, height, width) if channels in _CHANNELS:
            shape = (1, channels, height, width)
        case (height, width, channels) if channels in _CHANNELS:
            shape, is_channel_last = (1, channels, height, width), True
        case _ if len(shape) != 4 or shape[1] not in _CHANNELS:
            raise _not_an_image(name, value, "Reshape it to H×W, C×H×W, H×W×C or N×C×H×W, where C is 1, 3 or 4.")
    _, height, width = _grid_size(shape)
    if height * width > MAX_PIXELS or max(height, width) > MAX_SIDE:
        limit = f"{MAX_PIXELS:,} pixels, and {MAX_SIDE:,} along a side"
        raise _not_an_image(name, value, f"Log fewer or smaller images: the limit is {limit}.")
    pixels = _as_uint8(name, value)
    return (pixels.transpose(2, 0, 1) if is_channel_last else pixels).reshape(shape)


def _as_uint8(name: str, value: Any) -> NDArray[np.uint8]:
    if isinstance(value, np.ndarray):
        values = np.asarray(value)
    else:
        tensor = value.detach().to_dense()
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)  # NumPy lacks bfloat16
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "fb":
        raise _not_an_image(name, value, "Convert it to floats from 0 to 1, or to uint8.")
    return np.asarray(np.rint(np.nan_to_num(values.clip(0, 1).astype(np.float32)) * 255), np.uint8)


def _grid_size(shape: Sequence[int]) -> tuple[int, int, int]:
    """The columns, the height and the width of a batch's grid."""
    count, _, height, width = shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    return columns, rows * (height + _GRID_GAP) - _GRID_GAP, columns * (width + _GRID_GAP) - _GRID_GAP


def _grid(batch: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A batch as one image of H×W×C, row by row."""
    columns, *size = _grid_size(batch.shape)
    _, channels, height, width = batch.shape
    grid = np.zeros((*size, channels), np.uint8)
    for index, image in enumerate(batch):
        top, left = index // columns * (height + _GRID_GAP), index % columns * (width + _GRID_GAP)
        grid[top : top + height, left : left + width] = image.transpose(1, 2, 0)
    return grid


def _not_an_image(name: str, value: Any, fix: str) -> InputError:
    what = type(value).__name__
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        what = f"shape {tuple(value.shape)}, {str(value.dtype).removeprefix('torch.')}"
    return InputError(
        f"The value logged as {name!r} ({what}) cannot be stored as an image. {fix} "
        "If it holds numbers to average, log their sum, with count=."
    )


def folder_name(name: str) -> str:
    """A name that any disk takes. Its digest keeps apart the names that would then be the same."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{re.sub(r'[^a-z0-9_]+', '-', name.lower())[:60]}-{digest}".lstrip("-")


class MediaWriter:
    """Writes `NAME/STEP.png` or `NAME/STEP.txt`, beside a `name.json` that has the format's version and the name."""

    def __init__(self, folder: RunFolder, from_step: int) -> None:
        """Drop what is past `from_step`, which a resume is about to write again."""
        self._root = folder.media
        self._begun: set[str] = set()
        for _, step, file in _item_files(self._root):
            if step > from_step:
                file.unlink()

    def write(self, step: int, items: Sequence[Media]) -> None:
        """Store the items. One replaces any earlier one of its step and name."""
        for item in items:
            folder = self._root / folder_name(item.name)
            if item.name not in self._begun:
                folder.check_fence()  # or this would bring back a folder that was archived or removed
                folder.mkdir()
                write_versioned(folder / _NAME_FILE, {"name": item.name})
                self._begun.add(item.name)
            files = {kind: folder / f"{step:09d}.{ending}" for kind, ending in _ENDINGS.items()}
            files.pop(item.kind).write_from(io.BytesIO(item.content))
            for other_kind in files.values():
                other_kind.unlink()


@dataclass(frozen=True)
class StoredMedia:
    """An image or a text in a run's folder."""

    name: str
    kind: Kind
    step: int
    file: StoragePath


class MediaReader:
    """Lists a run's images and text, also while the run writes them."""

    def __init__(self, folder: RunFolder) -> None:
        self._root = folder.media
        self._names: dict[str, str] = {}

    def items(self) -> list[StoredMedia]:
        """All of them, by step and then by name. Those whose name is lost are left out."""
        files = _item_files(self._root)
        for folder in {folder for folder, _, _ in files} - set(self._names):
            with suppress(DamagedFile, KeyError):
                name = str(read_versioned(self._root / folder / _NAME_FILE)["name"])
                self._names[folder] = name.encode(errors="replace").decode()
        items = [
            StoredMedia(self._names[folder], "image" if file.path.endswith(".png") else "text", step, file)
            for folder, step, file in files
            if folder in self._names
        ]
        return sorted(items, key=lambda item: (item.step, item.name))


def _item_files(root: StoragePath) -> list[tuple[str, int, StoragePath]]:
    """The folder's name, the step and the path of each image and text."""
    if root.local:  # `files` would enter the folders of atomic writes, which come and go
        names = [f"{folder.name}/{file.name}" for folder in root.children() for file in folder.children()]
    else:
        names = root.files()
    return [(found[1], int(found[2]), root / name) for name in names if (found := _ITEM_FILE.fullmatch(name))]
