"""A search's files. Apart from `tune.json` and `best.yaml` they are in `search/`, so a run can share the folder."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from orchestrator.config.differences import differences
from orchestrator.config.loading import load_config
from orchestrator.config.relocation import SEARCH_CONFIG
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import dump_yaml
from orchestrator.errors import InputError
from orchestrator.storage.paths import Location, StoragePath, copy_tree, move
from orchestrator.storage.retry import retry_io
from orchestrator.store.formats import FORMAT_VERSION, read_record, write_versioned
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.trials import TrialRecord, TuneResult


@dataclass
class SearchState:
    """All that a search needs to resume. It is written whenever a trial starts or ends."""

    design: dict[str, Any] = field(default_factory=dict)
    trials: list[TrialRecord] = field(default_factory=list)
    timings: list[TrialRecord] = field(default_factory=list)
    seconds: float = 0.0


def goal_of(config: Config, state: SearchState | None) -> Literal["model", "speed"]:
    """What a search looks for. One that has begun keeps its goal, and only that for speed stores a pilot's length."""
    if state and state.design:
        return "speed" if "pilot_examples" in state.design else "model"
    if config.tune.goal != "auto":
        return config.tune.goal
    return "model" if config.tune.target is None and config.tune.start_from is None else "speed"


class SearchFolder:
    """The files of one search. If its path has a fence, that guards every write."""

    def __init__(self, output: Location) -> None:
        self.output = StoragePath.of(output)
        self.result = self.output / "tune.json"
        self.best_config = self.output / "best.yaml"
        self.best_run = self.output / "best"
        self.path = self.output / "search"
        self.log = self.path / "tune.log"
        self.checkpoint = self.path / "start"
        self.trials = self.path / "trials"
        self.config = self.output / SEARCH_CONFIG
        self.state = self.path / "search.json"
        self.shared = RunFolder(self.path)
        """The files that a search has in common with a run: the data state, code, environment and Ray's log."""

    @property
    def is_search(self) -> bool:
        return self.state.exists()

    def trial(self, number: int) -> StoragePath:
        return self.trials / f"{number:03d}"

    def check_nothing_foreign(self) -> None:
        """Refuse a folder in which a search would write over someone else's files."""
        in_the_way = [path for path in (self.result, self.best_config, self.best_run) if path.exists()]
        in_the_way += self._contents()
        if in_the_way and not self.is_search:
            message = f"output: a search would replace {in_the_way[0]}, which is not a search's. Choose another folder."
            raise InputError(message, key="output")

    def read(self) -> tuple[Config, SearchState] | None:
        """The stored search, or None if every trial so far has failed, so that there is nothing to lose."""
        if not self.is_search:
            return None
        state = self.read_state()
        is_begun = any(trial.ending and trial.ending.status != "failed" for trial in state.trials)
        if not (is_begun or any("/checkpoints/" in name for name in self.trials.files())):
            return None
        return self.read_config(), state

    def read_state(self) -> SearchState:
        return read_record(self.state, SearchState)

    def write_state(self, state: SearchState) -> None:
        retry_io(f"write {self.state}", lambda: write_versioned(self.state, asdict(state)))

    def read_config(self) -> Config:
        if not self.config.exists():
            raise InputError(f"{self.config} is missing. Restore it, or start again with --restart.")
        return load_config(str(self.config), as_written=True)[0]

    def read_result(self) -> TuneResult | None:
        return read_record(self.result, TuneResult) if self.result.exists() else None

    def read_result_of(self, state: SearchState) -> TuneResult | None:
        """The result, if it was made from this state. A larger budget takes a finished search up again."""
        result = self.read_result()
        return result if result and result.seconds == state.seconds else None

    def record(self, config: Config, state: SearchState) -> None:
        """Write what is about to be searched. The state goes first, since it marks the folder as a search's."""
        self.write_state(state)
        with suppress(InputError):  # the user may have edited it
            # It can follow the folder only while the search's config still says where that was.
            if self.best_config.exists() and self.read_config().output != config.output:
                self._write_best(load_config(str(self.best_config))[0])
        header = f"# The search's config, with its overrides and defaults. Format version {FORMAT_VERSION}.\n"
        self.config.write_text(header + dump_yaml(config.model_dump()))

    def write_result(self, result: TuneResult, best: Config | None) -> None:
        if best is not None:
            self._write_best(best)
        write_versioned(self.result, asdict(result))

    def publish(self, source: RunFolder, best: Config) -> None:
        """Copy a trial's run to where `best.yaml` points, unless that run is there and has come as far."""
        result = source.read_result()
        if (target := RunFolder(self.best_run)).is_run:
            there = target.read_result()
            if (
                not differences(target.read_config(as_written=True), best)
                and there
                and result
                and there.steps >= result.steps
            ):
                return
            self.archive(self.best_run)
        copy = RunFolder(self.path / ".best")
        copy.path.remove()
        copy_tree(source.path, copy.path)
        copy.record(best, source.read_plan(), None, {})
        if result:
            copy.write_result(replace(result, output=best.output))
        move({copy.path: self.best_run})

    def archive(self, *paths: StoragePath) -> StoragePath:
        """Move these, or else all of the search and the run of its best config, into `earlier/`."""
        target = RunFolder(self.output).new_archive("-search")
        inside = sorted(self._contents(), key=lambda path: path == self.state)
        paths = paths or (self.result, self.best_config, self.best_run, *inside)
        move({path: (target / self.path.name if path in inside else target) / path.name for path in paths})
        return target

    def _write_best(self, best: Config) -> None:
        values = best.model_dump(exclude_defaults=True, exclude={"tune"})
        text = "# The config with what the search found.\n" + dump_yaml(values)
        if self.best_config.exists() and self.best_config.read_bytes() != text.encode():
            self.archive(self.best_config)  # the user may have edited it
        self.best_config.write_text(text)

    def _contents(self) -> list[StoragePath]:
        return [path for path in self.path.children() if not path.name.startswith(".")]
