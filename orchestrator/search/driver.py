"""What every kind of search needs while it runs: its budget, its trials, its log and its stored state."""

import math
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.config.durations import PERCENT, Duration
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, TrainingError
from orchestrator.formatting import abbreviated_list, command_line, counted, short_paths, wrapped
from orchestrator.launch.consistency import driver_fingerprint, write_marker
from orchestrator.launch.job import DriverFingerprint, Job, Options
from orchestrator.launch.sites import Site
from orchestrator.planning.devices import Devices
from orchestrator.planning.plan import resolve
from orchestrator.planning.schedule import Units
from orchestrator.planning.task_info import TaskInfo
from orchestrator.reporting.console import Console, LogFile
from orchestrator.reporting.environment import EnvironmentLog, WorkerRecord
from orchestrator.reporting.trackers.processes import TrackerProcesses
from orchestrator.search.pools import Pool
from orchestrator.search.trial_spec import PoolSettings, Probe, Trial
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Plan
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder, SearchState
from orchestrator.store.trials import TrialRecord, TuneResult

_FRACTION_OF_A_LONG_RUN = 0.04
# A few percent of a short run would not pay for thirty trials. Its budget is several times its length, up to these.
_TIMES_A_SHORT_RUN, _SHORT_EXAMPLES, _SHORT_TOKENS = 8, 3_000_000, 40_000_000

_FAILURES_TO_GIVE_UP, _FRUITLESS_IN_A_ROW = 5, 30


@dataclass(frozen=True)
class Budget:
    """How much a search may spend."""

    examples: float = math.inf
    trials: float = math.inf
    seconds: float = math.inf

    @classmethod
    def of(cls, duration: Duration, plan: Plan) -> "Budget":
        if duration.seconds is not None:
            return cls(seconds=duration.seconds)
        if duration.unit == "trials":
            return cls(trials=int(duration.amount))
        if duration.unit == PERCENT:
            return cls(examples=int(plan.total_examples * duration.amount / 100))
        if duration.unit == "examples":
            return cls(examples=int(duration.amount))
        return cls(examples=plan.batching.examples_after(Units.of(plan).steps(duration, "tune.budget")))

    def in_words(self, plan: Plan) -> str:
        if math.isfinite(self.examples):
            return amount_of_work(int(self.examples), plan)
        return counted(self.trials, "trial") if math.isfinite(self.trials) else counted(self.seconds / 60, "minute")


def examples_of_a_short_run(plan: Plan) -> int:
    """The most that a run may have to count as short."""
    return _SHORT_TOKENS // plan.tokens_per_example if plan.tokens_per_example else _SHORT_EXAMPLES


def usual_examples(plan: Plan) -> int:
    """The automatic budget of a search whose trials are shorter than the run."""
    short = examples_of_a_short_run(plan)
    return max(int(_FRACTION_OF_A_LONG_RUN * plan.total_examples), min(_TIMES_A_SHORT_RUN * plan.total_examples, short))


def amount_of_work(examples: int, plan: Plan) -> str:
    tokens, fraction = plan.tokens_per_example, examples / plan.total_examples
    amount = counted(examples * tokens, "token") if tokens else counted(examples, "example")
    return f"{amount} ({f'{fraction:.1%} of' if fraction < 1 else f'{fraction:.1f} times'} the run)"


class SearchDriver:
    """Starts a search's trials, records how they end, and keeps its clock. What it opens is closed with `stack`."""

    pool: Pool
    budget = Budget()
    examples_ahead = 0
    """What idle devices have spent beside the budget, on trials that were not needed in the end."""

    def __init__(
        self,
        config: Config,
        folder: SearchFolder,
        site: Site | None,
        devices: Devices,
        search: PoolSettings,
        earlier: SearchState | None,
        options: Options,
        console: Console,
        open_pool: Callable[[], Pool],
        stack: ExitStack,
    ) -> None:
        self.config, self.devices, self.slots, self.trial_workers = config, devices, search.slots, search.trial_workers
        self.folder, self.state, self.is_resumed = folder, earlier or SearchState(), bool(earlier)
        self._stack = stack
        self._changes: list[str] = []
        self._has_started_a_trial = False
        self._marker: StoragePath | None = None
        self._fingerprints: list[tuple[object, DriverFingerprint]] = []
        self._site, self._options, self._console, self._open_pool = site, options, console, open_pool
        self._began = time.monotonic() - self.state.seconds

    @property
    def where(self) -> str:
        device = "GPU" if self.devices.kind == "cuda" else "CPU worker"
        waits = ", and wait while the cluster is busy" if self._site and self._site.is_shared else ""
        how = f"{self.slots} side by side" if self.slots > 1 else "in turn"
        return f"Trials run {how}, each on {counted(self.trial_workers, device)}{waits}."

    @property
    def seconds_left(self) -> float:
        return self.budget.seconds - (time.monotonic() - self._began)

    @property
    def examples_spent(self) -> int:
        return sum(trial.ending.examples for trial in self.state.trials + self.state.timings if trial.ending)

    def note_changes(self, stored: RunFolder, config: Config, info: TaskInfo) -> None:
        """Note where the task's data or code is not what `stored` has from earlier trials."""
        if not self.is_resumed:
            return
        found, changed = list(info.data_changes), abbreviated_list(stored.changed_code(config, info.code))
        if not stored.read_code():  # an earlier version kept only a digest
            was, now = ((state or {}).get("circumstances") for state in (stored.read_data_state(), info.data_state))
            changed = "the task's code, torch, NumPy or the processor" if was and was != now else ""
        if changed:
            found.append(
                f"Changed since this search began: {changed}. Its earlier trials are from before, and may not be "
                "comparable with later ones; --restart searches again."
            )
        self._changes += [change for change in found if change not in self._changes]

    def with_warnings(self, result: TuneResult) -> TuneResult:
        """The result with what has changed since the search began, shown again if trials have been logged since."""
        changes = [f"Warning: {change}" for change in self._changes]
        summary = [*(changes if self._has_started_a_trial else []), *result.summary]
        return replace(result, summary=summary, conclusions=[*(result.conclusions or []), *changes])

    def begin(self, budget: Budget, introduction: list[str], info: TaskInfo) -> None:
        """Record the search and open its pool, once nothing more can be refused."""
        own = self.folder.shared
        if self._options.restart and self._holds_results():
            self._console.log(f"The earlier search is now in {short_paths(str(self.folder.archive()))}")
        if not self.is_resumed:
            self.folder.trials.remove()  # of trials that all failed
            own.tracking.remove()
            own.environment.remove()
            own.code.remove()
        self.budget = budget
        self.folder.record(self.config, self.state)
        if not self._changes:  # or a later command would take the mixed trials for sound
            own.write_code(info.code)
            own.write_data_state(info.data_state)
        log_file = LogFile(self.folder.log, self._console, self._options.verbose)
        self._log_file = self._stack.enter_context(closing(log_file))
        warnings = dict.fromkeys([*info.warnings, *self._changes])
        self.log("\n".join([*introduction, *(f"Warning: {warning}" for warning in warnings)]))
        if ended := sum(trial.ending is not None for trial in self.state.trials):
            self.log(f"Resuming after {counted(ended, 'trial')}.")
        self.pool = self._open_pool()
        self._tracking = self._stack.enter_context(TrackerProcesses(self.config, self.log, is_search=True))
        self._tracking.is_catching_up = True
        self._tracking.begin()
        self._environment = self._stack.enter_context(EnvironmentLog(own, self.config, info.code.values()))

    def log(self, text: str) -> None:
        self._log_file.log(text)

    def command_to_train(self, is_config_kept: bool) -> str:
        lead = "To train, if you have not yet" if is_config_kept else "To train"
        return f"{lead}: {command_line('run', self.folder.best_config)}"

    def summarize(self, details: list[str], caveats: list[str], answer: list[str]) -> list[str]:
        """Log the details, and return the lines that the command ends with. The answer is last, where the eye is."""
        self._log_file.log_detail("\n".join(["", *details]))
        return ["", *wrapped(caveats), f"The details are in {short_paths(str(self.folder.log))}", "", *answer]

    def _log_new_warnings(self, warnings: list[str]) -> None:
        earlier = [text for trial in self.state.trials if trial.ending for text in trial.ending.warnings]
        said = {text.partition(". ")[0] for text in earlier}  # the rest may give a trial's own batch sizes
        for text in warnings:
            if text.partition(". ")[0] not in said:
                self.log(text)

    def describe_cost(self, trials: int, plan: Plan) -> str:
        return f"The search took {counted(trials, 'trial')} and {amount_of_work(self.examples_spent, plan)}."

    def job(self, config: Config, info: TaskInfo, workers: int) -> Job:
        plan = resolve(config, info, replace(self.devices, workers=workers))
        fingerprint = self._fingerprint(config, info) if self._site and self._site.has_other_hosts else None
        return Job(config, plan, info.folders, info.data_state, Path.cwd(), fingerprint, self.folder.output.fence)

    def add_trial(self, settings: dict[str, Any], total_steps: int) -> TrialRecord:
        self.state.trials.append(TrialRecord(len(self.state.trials) + 1, settings, total_steps))
        return self.state.trials[-1]

    def start(self, number: int, job: Job, probe: Probe | None = None, validation_parts: int = 0) -> None:
        self.save()
        self._has_started_a_trial = True
        if self._tracking.is_catching_up:  # this is the command's first trial
            self._tracking.is_catching_up = False
            self._environment.record_start(self.folder.shared, workers=self._places())
        if probe is None:
            self._environment.record_start(RunFolder(job.output))
        self.pool.offer(Trial(number, job, probe, time.time() + self.seconds_left, validation_parts))

    def next_ended(self, describe: Callable[[TrialRecord], str]) -> TrialRecord:
        ended = self.pool.next_ended()
        return self.end(replace(self.state.trials[ended.number - 1], ending=ended.outcome), describe)

    def end(self, trial: TrialRecord, describe: Callable[[TrialRecord], str]) -> TrialRecord:
        assert trial.ending is not None
        self._log_new_warnings(trial.ending.warnings)
        self.state.trials[trial.number - 1] = trial
        self.save()
        error = trial.ending.error
        self.log(f"trial {trial.number:>3}  {describe(trial)}" + (f": {error.splitlines()[-1]}" if error else ""))
        if error and "\n" in error:
            self._log_file.write(error)
        self.give_up_if_all_failed(_FAILURES_TO_GIVE_UP)
        # These spend nothing, so a budget in examples would never end them.
        latest = [t.ending for t in self.state.trials if t.ending][-_FRUITLESS_IN_A_ROW:]
        fruitless = sum(ending.status in ("failed", "diverged") and ending.steps <= 1 for ending in latest)
        if fruitless == _FRUITLESS_IN_A_ROW:
            raise TrainingError(
                f"{_FRUITLESS_IN_A_ROW} trials in a row failed or diverged at once. See {self.folder.log}"
            )
        return trial

    def give_up_if_all_failed(self, after: float = 1) -> None:
        endings = [trial.ending for trial in self.state.trials if trial.ending]
        if len(endings) >= after and all(ending.status == "failed" for ending in endings):
            kind = InputError if endings[0].is_bad_input else TrainingError
            raise kind(f"Every trial so far has failed. The first:\n{endings[0].error}")

    def save(self) -> None:
        self.state.seconds = round(time.monotonic() - self._began, 3)
        self.folder.write_state(self.state)

    def _places(self) -> list[WorkerRecord]:
        """The GPUs of this machine that trials take. A cluster's are not known here."""
        return [WorkerRecord(rank, socket.gethostname(), str(gpu)) for rank, gpu in enumerate(self.devices.gpus)]

    def _fingerprint(self, config: Config, info: TaskInfo) -> DriverFingerprint:
        """The driver's fingerprint: one for all trials of the same task and data, so that the data is read once."""
        self._marker = self._marker or self._stack.enter_context(write_marker(self.folder.shared))
        identity = config.data, info.code
        if not any(known == identity for known, _ in self._fingerprints):
            self._fingerprints.append((identity, driver_fingerprint(config, info.code, self._marker, info.data_state)))
        return next(fingerprint for known, fingerprint in self._fingerprints if known == identity)

    def _holds_results(self) -> bool:
        try:
            return self.folder.read() is not None
        except InputError:
            return True
