"""`tune`: check all that can be checked, set up where trials run, search, and record the answer."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from orchestrator.commands.run import check_workers_can_import, on_one_worker
from orchestrator.config.differences import FREE_IN_A_SEARCH, describe_differences, differences
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.launch.job import Options
from orchestrator.launch.sites import Site, local_devices, open_site
from orchestrator.planning.devices import Devices
from orchestrator.reporting.console import Console
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.signals import StopSignals
from orchestrator.storage.logs import Mirror
from orchestrator.store.run_folder import lock_output, output_path
from orchestrator.store.search_folder import SearchFolder, SearchState, goal_of
from orchestrator.store.trials import TuneResult

if TYPE_CHECKING:
    from orchestrator.search.driver import SearchDriver

_MAX_CPU_SLOTS = 4  # each holds the data, and a round seldom has more trials


def tune(config: Config, options: Options, console: Console) -> TuneResult:
    folder = SearchFolder(output_path(config))
    check_trackers(config.tracking)
    with lock_output(folder.path, console.log) as lock, ExitStack() as stack:
        folder = SearchFolder(folder.output.with_fence(lock.folder.fence))
        folder.check_nothing_foreign()
        state = None if options.restart else _earlier_state(folder, config)
        site = None
        if not options.in_process:
            check_workers_can_import(config)
            site = (options.open_site or open_site)(config.resources, options.owns_process, lock.descriptor)
            stack.enter_context(site.ray)
        # Only now, so that torch's import overlaps with the Ray process's own.
        from orchestrator.data.seeding import preserve_rng_state
        from orchestrator.search import space
        from orchestrator.search.model import search as model
        from orchestrator.search.speed import search as speed

        stack.enter_context(preserve_rng_state())
        driver = _set_up(config, options, state, site, folder, console, stack)
        search = (space if config.tune.space else speed if goal_of(config, state) == "speed" else model).search
        try:
            result, best = search(driver)
        except KeyboardInterrupt:
            console.log("The search was stopped. The same command resumes it, and repeats no trial that has ended.")
            raise
        result = driver.with_warnings(result)
        folder.write_result(result, best)
        driver.log(str(result))
        return result


def check_same_search(config: Config) -> None:
    """Refuse an output that holds a search with other settings."""
    _earlier_state(SearchFolder(output_path(config)), config)


def _earlier_state(folder: SearchFolder, config: Config) -> SearchState | None:
    if (earlier := folder.read()) is None:
        return None
    changes = differences(earlier[0], config, (*FREE_IN_A_SEARCH, "tune.goal"))
    if (was := goal_of(*earlier)) != (now := config.tune.goal) != "auto":
        changes["tune.goal"] = was, now
    if changes:
        raise InputError(describe_differences(folder.output, "search", changes))
    return _with_current_paths(earlier[1], earlier[0], config)


def _with_current_paths(state: SearchState, stored: Config, config: Config) -> SearchState:
    """The state, where each trial has its values as the config spells them now: the project may have moved."""

    def current(key: str, value: Any) -> Any:
        before, now = (one.tune.listed_values(key) for one in (stored, config))
        return now[before.index(value)] if before and now and before != now and value in before else value

    trials = [
        replace(t, settings={key: current(key, value) for key, value in t.settings.items()}) for t in state.trials
    ]
    return replace(state, trials=trials)


def _set_up(
    config: Config,
    options: Options,
    state: SearchState | None,
    site: Site | None,
    folder: SearchFolder,
    console: Console,
    stack: ExitStack,
) -> "SearchDriver":
    from orchestrator.planning.preflight import check_can_compile
    from orchestrator.search.driver import SearchDriver
    from orchestrator.search.pools import OwnProcessPool, Pool, TunePool
    from orchestrator.search.trial_spec import PoolSettings

    devices, room = _devices(config, options, site)
    if site is None or not site.is_shared:
        check_can_compile(config, devices.kind)
    trial_workers = 1 if site is None else config.tune.trial_workers
    if trial_workers > room.workers:
        message = (
            f"tune.trial_workers: a trial of {trial_workers} needs more than the {room.workers} in resources.workers."
        )
        raise InputError(message, key="tune.trial_workers")
    slots = room.workers // trial_workers
    if config.tune.concurrency != "auto":
        slots = min(slots, config.tune.concurrency)
    search = PoolSettings(
        slots=slots,
        trial_workers=trial_workers,
        on_gpus=devices.kind == "cuda",
        maximises=config.evaluation.maximises,
        pruned_against=(list(state.trials) if state else []) if config.tune.uses_asha else None,
    )

    def open_pool() -> Pool:
        signals = stack.enter_context(StopSignals())
        if site is None:
            return OwnProcessPool(search, devices, signals)
        ray_log = stack.enter_context(closing(Mirror(folder.shared.ray_log)))
        return TunePool(site.ray, search, lambda: site.start(room, ray_log.path), signals)

    return SearchDriver(config, folder, site, devices, search, state, options, console, open_pool, stack)


def _devices(config: Config, options: Options, site: Site | None) -> tuple[Devices, Devices]:
    """The devices of the run itself, and those that trials may take."""
    if site is None:
        devices = local_devices(on_one_worker(config).resources, options.owns_process)
        return devices, devices
    devices = site.devices()
    if (gpus := devices.for_lone_trials) and config.tune.trial_workers == 1 == devices.workers:
        return devices, replace(devices, workers=len(gpus), gpus=gpus)
    if devices.kind == "cuda" or config.resources.workers != "auto":
        return devices, devices
    wanted = _MAX_CPU_SLOTS if config.tune.concurrency == "auto" else config.tune.concurrency
    room = min(site.cpu_slots(), wanted * config.tune.trial_workers)
    return devices, replace(devices, workers=max(devices.workers, room))  # under srun, every task has a worker
