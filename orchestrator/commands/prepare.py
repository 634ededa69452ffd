"""`prepare`: fill the caches that a run reads, without GPUs or Ray and without touching the output."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.commands.resume import DifferentRun, find_stored_run
from orchestrator.config.loading import PRETRAINED_KEYS, flatten
from orchestrator.config.schema import Config
from orchestrator.data.cache import recording_entries
from orchestrator.data.examples import ENDLESS
from orchestrator.data.hub import cached_repository
from orchestrator.data.seeding import preserve_rng_state
from orchestrator.formatting import byte_size, labelled
from orchestrator.planning.task_info import inspect_task, load_new_task
from orchestrator.tasks.selection import stored_selection
from orchestrator.tasks.user_code import user_code_errors


@dataclass(frozen=True)
class Entry:
    """A folder of `data.cache`."""

    path: str
    bytes: int
    is_new: bool


@dataclass(frozen=True)
class Prepared:
    """What a run of the config will find ready, and where."""

    examples: dict[str, int | None]
    """In each split. None for a stream of no known length."""
    cache: list[Entry]
    downloads: dict[str, str]
    """The folder of each model and data set in the Hub's cache."""
    description: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        sizes = (f"{f'{size:,}' if size else 'a stream for'} {split}" for split, size in self.examples.items())
        lines = labelled({"Data": [f"Examples: {', '.join(sizes)}.", *self.description]})
        for entry in self.cache:
            lines.append(f"{'Prepared' if entry.is_new else 'Already there:'} {entry.path} ({byte_size(entry.bytes)})")
        lines += [f"{name} is in {folder}" for name, folder in self.downloads.items()]
        lines += [] if self.cache else ["This config keeps nothing in data.cache."]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def prepare(config: Config) -> Prepared:
    """Read the data as `run` does before its workers start. A run that is under way keeps its own data."""
    earlier = None
    with suppress(DifferentRun):
        earlier = find_stored_run(config)
    with preserve_rng_state(), recording_entries() as entries:
        loaded = earlier.reopen(config) if earlier else load_new_task(config)
        info = inspect_task(loaded, config)
        if not config.task.is_built_in:  # only building it shows what it downloads
            with user_code_errors("Building the model"):
                loaded.model()
    settings = flatten(config.model_dump()) if config.task.is_built_in else {}
    repositories = {str(settings[key]): "model" for key in PRETRAINED_KEYS if settings.get(key)}
    repositories |= {name.partition("@")[0]: "dataset" for name in stored_selection(info.data_state).commits}
    return Prepared(
        examples={split: None if size == ENDLESS else size for split, size in info.sizes.items() if size},
        cache=[Entry(str(path), _bytes_in(path), is_new) for path, is_new in entries.items()],
        downloads={name: str(at) for name, kind in repositories.items() if (at := cached_repository(name, kind))},
        description=info.description,
        warnings=info.warnings,
    )


def _bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))
