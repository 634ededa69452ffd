"""The images and text on the page: which steps of each name it shows, and how they are made to fit its size."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from orchestrator.reporting.page.runs import RunView
from orchestrator.store.media import StoredMedia

_MAX_CARDS, _MAX_FRAMES, _FRAMES_ON_A_PAGE = 60, 8, 240
_IMAGE_BYTES_ON_A_PAGE, _MAX_IMAGE_BYTES = 6_000_000, 200_000
_MAX_SIDE, _SMALL_SIDE = 1024, 300
_MAX_CHARACTERS = 5000


@dataclass(frozen=True)
class Picture:
    content: bytes
    format: str
    is_small: bool
    """Whether the page enlarges it, so that its pixels should stay sharp."""


@dataclass(frozen=True)
class Frame:
    step: int
    image: Picture | None = None
    text: str = ""
    note: str = ""


@dataclass(frozen=True)
class Card:
    """What one run logged under one name."""

    name: str
    run: int
    frames: list[Frame]
    logged: int


@dataclass(frozen=True)
class Gallery:
    cards: list[Card]
    left_out: int


def read_gallery(runs: Sequence[RunView], redact: Callable[[str], str]) -> Gallery:
    """A card for each name and run, within the page's limits. Only what is shown is read."""
    logged: dict[tuple[str, int], list[StoredMedia]] = {}
    for index, run in enumerate(runs):
        for item in run.media:
            logged.setdefault((item.name, index), []).append(item)
    keys = sorted(logged)[:_MAX_CARDS]
    shown = {key: _evenly_spaced(logged[key], min(_MAX_FRAMES, _FRAMES_ON_A_PAGE // len(keys))) for key in keys}
    images = sum(item.kind == "image" for items in shown.values() for item in items)
    max_bytes = min(_MAX_IMAGE_BYTES, _IMAGE_BYTES_ON_A_PAGE // max(images, 1))
    cards = [
        Card(*key, [_frame(item, max_bytes, redact) for item in items], len(logged[key]))
        for key, items in shown.items()
    ]
    return Gallery(cards, len(logged) - len(cards))


def _evenly_spaced(items: list[StoredMedia], count: int) -> list[StoredMedia]:
    """At most `count` evenly spaced items, including the first and the last."""
    return [items[round(index)] for index in np.linspace(0, len(items) - 1, min(count, len(items)))]


def _frame(item: StoredMedia, max_bytes: int, redact: Callable[[str], str]) -> Frame:
    try:
        content = item.file.read_bytes()
    except FileNotFoundError:
        return Frame(item.step, note="A resume has just dropped it.")
    if item.kind == "text":
        text = redact(content.decode(errors="replace"))  # before the cut, which could leave half of a secret
        note = f"The first {_MAX_CHARACTERS:,} of {len(text):,} characters." if len(text) > _MAX_CHARACTERS else ""
        return Frame(item.step, text=text[:_MAX_CHARACTERS], note=note if text else "The text is empty.")
    try:
        image = Image.open(io.BytesIO(content), formats=["PNG"])
        image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return Frame(item.step, note="Its file is damaged.")
    if len(content) <= max_bytes and max(image.size) <= _MAX_SIDE:
        return Frame(item.step, Picture(content, "png", max(image.size) <= _SMALL_SIDE))
    note = f"A compressed copy of {image.width:,} × {image.height:,} pixels."
    return Frame(item.step, _compressed(image, max_bytes), note=note)


def _compressed(image: Image.Image, max_bytes: int) -> Picture:
    side = min(max(image.size), _MAX_SIDE)
    while True:
        image.thumbnail((side, side))
        image.save(file := io.BytesIO(), "WEBP", quality=85, method=1)
        if file.tell() <= max_bytes:
            return Picture(file.getvalue(), "webp", side <= _SMALL_SIDE)
        side = int(side * 0.9 * (max_bytes / file.tell()) ** 0.5)
