"""Formatting of counts, lists, paths, commands, labelled paragraphs and tables for messages."""

import math
import re
import shlex
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from pathlib import Path

_LABEL_WIDTH, _LINE_WIDTH = 15, 100


def quantity(number: float) -> str:
    """A count or an average for a message: "1,200", or "2.67" for a small one that is not whole."""
    return f"{number:,.0f}" if number == int(number) or number >= 100 else f"{number:.3g}"


def counted(number: float, noun: str) -> str:
    """A number and its noun, singular or plural: "1 step", "1,200 steps"."""
    shown = quantity(number)
    return f"{shown} {noun}{'' if shown == '1' else 'es' if noun.endswith('tch') else 's'}"


def byte_size(size: float) -> str:
    """With about three digits: "612 MiB", "18.4 GiB"."""
    for unit in ("KiB", "MiB", "GiB"):
        if (size := size / 1024) < 1000 or unit == "GiB":
            break
    return f"{size:,.{0 if size >= 100 else 1}f} {unit}"


def abbreviated_list(names: Collection[object], shown: int = 6) -> str:
    """The first few names, and how many more there are."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join("(no value)" if name is None else str(name) for name in islice(names, shown)) + rest


def short_paths(text: str) -> str:
    """The text with each path below the current folder made relative, unless a shell would then misread it."""
    return re.sub(rf"(?<!\S){re.escape(str(Path.cwd()))}/(?![-~])", "", text)


def command_line(*arguments: object) -> str:
    """A command of ours, ready to paste. It starts as the user started this one."""
    program = "orchestrator" if Path(sys.argv[0]).name == "orchestrator" else "python -m orchestrator"
    return f"{program} {shlex.join(short_paths(str(argument)) for argument in arguments)}"


def labelled(topics: Mapping[str, Sequence[str]], label_width: int = _LABEL_WIDTH) -> list[str]:
    """Each topic's sentences, wrapped beside its label. A topic with none is left out."""
    return [
        line
        for label, sentences in topics.items()
        for line in textwrap.wrap(
            " ".join(sentences),
            _LINE_WIDTH,
            initial_indent=f"{label} ".ljust(label_width),
            subsequent_indent=" " * label_width,
            break_on_hyphens=False,
            break_long_words=False,
        )
    ]


def wrapped(sentences: Sequence[str]) -> list[str]:
    """The lines of these sentences, each of which starts a new one."""
    return [line for sentence in sentences for line in textwrap.wrap(sentence, _LINE_WIDTH, break_on_hyphens=False)]


def measured(value: float, noise: float) -> str:
    """A value down to the first digit of its noise, with two to four significant digits."""
    if not 1e-5 < abs(value) < 1e9:
        return f"{value:z.2g}"
    magnitude = math.floor(math.log10(abs(value)))
    last = min(max(math.floor(math.log10(noise)) if noise > 0 else -math.inf, magnitude - 3), magnitude - 1)
    return f"{round(value, -int(last)):,.{max(-int(last), 0)}f}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose columns are aligned to the right, except the last."""
    widths = [*(max(map(len, column)) for column in zip(header[:-1], *rows, strict=False)), 0]
    return ["  " + "  ".join(map(str.rjust, row, widths)).rstrip() for row in (header, *rows)]
