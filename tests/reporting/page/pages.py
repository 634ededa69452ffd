"""Runs with given rows, and ways to read the page's charts."""

import json
import shutil

from tests.support.runs import ROOT

STORED = ROOT / "tests/store/formats/1"


def with_rows(folder, rows):
    """A run that has logged these, and has no result. It monitors val_loss."""
    shutil.copytree(STORED / "tabular", folder, ignore=shutil.ignore_patterns("result.json"))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def chart(title):
    return f'.plot[aria-label="{title}"]'


def middle(element):
    return element.rect["x"] + element.rect["width"] / 2


def ticks(page, title):
    return {tick.text: middle(tick) for tick in page.all(f"{chart(title)} .tick")}
