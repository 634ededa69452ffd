"""The file in which `init` keeps what it said about the data, so that `run` need not say it again."""

from contextlib import suppress
from pathlib import Path

from orchestrator.formatting import short_paths

SUMMARY_FILE = "data-summary.txt"


def summary_text(sentences: list[str]) -> bytes:
    return "".join(f"{sentence}\n" for sentence in sentences).encode(errors="backslashreplace")


def not_yet_shown(sentences: list[str], output: str) -> list[str]:
    """The sentences about the data, less those that `init` showed for the project in which `output` is."""
    for file in (folder / SUMMARY_FILE for folder in Path(output).parents if folder.is_absolute()):
        with suppress(OSError):
            shown = set(file.read_bytes().splitlines())
            new = [one for one in sentences if not shown.issuperset(summary_text([one]).splitlines())]
            if new != sentences:
                return [*new, f"{'The rest' if new else 'The summary'} is in {short_paths(str(file))}."]
    return sentences
