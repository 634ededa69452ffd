"""The one way into the training loop, for a Ray worker, `--in-process` and a search's trial."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext

import torch

from orchestrator.config.schema import Config
from orchestrator.engine.callbacks import (
    EarlyStopping,
    LoopCallback,
    MetricsLogger,
    NoiseScaleMonitor,
    PlatformRecord,
    Profiler,
    SpeedMonitor,
    TrainingRun,
    UnsavedState,
)
from orchestrator.engine.checkpointing import Checkpointer
from orchestrator.engine.ddp import DDP
from orchestrator.engine.distributed import DriverLink, World
from orchestrator.engine.loop import fit
from orchestrator.engine.memory import fit_to_memory, is_out_of_memory, release_memory, smaller_plan
from orchestrator.engine.ordered_sum import OrderedSum
from orchestrator.engine.precision import allowing_tf32
from orchestrator.engine.reproducibility import deterministic
from orchestrator.engine.strategy import SingleDevice, Strategy
from orchestrator.engine.train_module import TrainModule
from orchestrator.events import Replanned, Restarting
from orchestrator.machine import keep_freed_memory, return_freed_memory
from orchestrator.planning.schedule import Schedule
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Plan, Result
from orchestrator.tasks.loading import LoadedTask

_SMALL = 30_000_000  # parameters, below which a tenth of the speed is worth more than the memory


class OutOfMemory(Exception):
    """A rank ran out of memory. New processes should go on from the last checkpoint with `plan`, which needs less."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.plan = plan


def choose_strategy(config: Config, plan: Plan, world: World) -> type[Strategy]:
    if plan.sharding == "full":
        from orchestrator.engine.fsdp import FSDP  # only now, since that takes a second

        return FSDP
    if config.training.reproducible:
        return OrderedSum
    return DDP if world.size > 1 else SingleDevice


def default_callbacks(
    output: StoragePath, profile: bool = False, extra: Sequence[LoopCallback] = ()
) -> list[LoopCallback]:
    """The callbacks of a run with a folder. Those that change the state come before those that write it."""
    writing = [SpeedMonitor(), NoiseScaleMonitor(), UnsavedState(), Checkpointer(output), MetricsLogger()]
    profiling = [Profiler()] if profile else []
    return [EarlyStopping(), PlatformRecord(), *extra, *writing, *profiling]


def train(
    task: LoadedTask,
    config: Config,
    plan: Plan,
    world: World,
    driver: DriverLink,
    callbacks: Sequence[LoopCallback],
    make_schedule: Callable[[Config, Plan], Schedule] = Schedule,
    is_restartable: bool = False,
) -> Result:
    """Fit the sharding and the micro-batch to the memory, and train. Every rank calls this.

    A single rank that runs out of memory goes on here with smaller batches. Several cannot, as the others wait in a
    collective, so that raises `OutOfMemory`. So does one that `is_restartable`, since a new process is the safer way.
    """
    has_replicas = bool(world.equal_nodes())
    while True:
        world.heartbeat.reset()
        try:
            with torch.cuda.device(world.device) if world.device.type == "cuda" else nullcontext(), torch.enable_grad():
                if (resized := fit_to_memory(task, config, plan, world)) != plan and world.is_rank_zero:
                    driver.report(Replanned(resized))
                plan = resized
                return _train_once(task, config, plan, world, driver, callbacks, make_schedule(config, plan))
        except Exception as error:
            if not (is_out_of_memory(error) and (smaller := smaller_plan(config, plan, world.heartbeat, has_replicas))):
                raise
            if is_restartable or world.size > 1:
                raise OutOfMemory(smaller) from None
        task = task.for_another_run(config)  # the attempt may have trained a model that the task keeps
        release_memory()  # only now that the traceback no longer holds the model
        driver.report(Restarting("out of memory", "The worker ran out of memory."))
        driver.report(Replanned(plan := smaller))


def _train_once(
    task: LoadedTask,
    config: Config,
    plan: Plan,
    world: World,
    driver: DriverLink,
    callbacks: Sequence[LoopCallback],
    schedule: Schedule,
) -> Result:
    if shards_a_hosts_memory := plan.sharding != "none" and world.device.type == "cpu":
        return_freed_memory()
    with deterministic() if config.training.reproducible else nullcontext():
        module = TrainModule(
            task, config, plan, world, choose_strategy(config, plan, world), schedule.follows_scheduler
        )
        if shards_a_hosts_memory and sum(map(torch.numel, module.model.parameters())) < _SMALL:
            keep_freed_memory()
        with closing(module), ExitStack() as stack, world.heartbeat.training(), allowing_tf32(config.training.tf32):
            run = TrainingRun(config, plan, schedule, world, module, driver, callbacks, stack)
            run.start()
            return fit(run)
