"""All that a run writes and reports. Every rank makes these calls, and only rank 0 writes."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace

from torch.profiler import profile

from orchestrator.config.schema import Config
from orchestrator.engine.ddp import stored_buffers
from orchestrator.engine.distributed import DriverLink, World
from orchestrator.engine.noise_scale import Noise
from orchestrator.engine.profiling import Throughput, reading_of, tracer, usage_of
from orchestrator.engine.step_stats import Outcome
from orchestrator.engine.train_module import TrainModule
from orchestrator.events import Evaluated, Note, Started, Stepped
from orchestrator.planning.schedule import Schedule
from orchestrator.storage.paths import Fence, StoragePath
from orchestrator.storage.retry import retry_io
from orchestrator.store.checkpoint_writer import BackgroundWriter, CheckpointWriter
from orchestrator.store.checkpoints import Checkpoint, put_weights, rewind
from orchestrator.store.records import Plan, State, Usage
from orchestrator.store.run_folder import MetricsFile, WriteFence

_PROGRESS_SECONDS = 0.5
_STEPS_TO_A_FIRST_LOOK = 100  # for a bottleneck, which should not have to wait for a checkpoint


class Journal(ExitStack):
    def __init__(
        self,
        replica: TrainModule,
        config: Config,
        plan: Plan,
        timetable: Schedule,
        world: World,
        host: DriverLink,
        fence: Fence | None = None,
        traces: bool = False,
    ) -> None:
        """It leaves the folder alone if `check_lock` finds, at the start, that its command has lost it."""
        super().__init__()
        self._keep, self._traces = config.checkpoints.keep, traces
        self._resumed = State()
        self._tracer: profile | None = None
        self._replica, self._plan, self._timetable = replica, plan, timetable
        self._world, self._host = world, host
        self._writer, self._background = (
            WriteFence(StoragePath.of(config.output).with_fence(fence)),
            BackgroundWriter(self._log),
        )
        self._folder = self._writer.folder
        self._saver = CheckpointWriter(self._folder, self._keep, self._background)
        self._metrics: MetricsFile | None = None
        self._last_progress: float | None = None
        self._token_rate: float | None = None
        self._noise = Noise(0.0, 0.0)
        self._noise_scale: float | None = None

    def resume(self) -> State:
        """Go back to the newest whole checkpoint, or to the start."""
        if self._world.is_rank_zero:
            self.callback(self._writer.release)
        doing = f"resume in {self._folder.path}"
        checkpoint = self._world.broadcast_object(
            retry_io(doing, self._take_over, self._log) if self._world.is_rank_zero else None
        )
        account = retry_io(doing, lambda: self._replica.begin(checkpoint)) if checkpoint else self._replica.begin(None)
        state = self._resumed = checkpoint.state if checkpoint else State()
        self._noise = Noise(state.noise_variance, state.noise_signal)
        workers = self._world.gather(self._world.worker)
        if self._world.is_rank_zero:
            retry_io(doing, lambda: self._start_writing(checkpoint, state), self._log)
            self._host.report(Started(workers, self._world.group, state, list(stored_buffers(self._replica.model))))
            for line in account:
                self._host.report(Note(line))
            if self._traces and (steps_left := self._plan.total_steps - state.step):
                self._tracer = self.enter_context(tracer(self._folder.trace, steps_left, self._log))
        self._start = time.monotonic() - state.seconds
        self._throughput = Throughput(self._timetable.batching.examples_after(state.step))
        return state

    def stepped(self, outcome: Outcome) -> None:
        if outcome.step == self._resumed.step + _STEPS_TO_A_FIRST_LOOK:
            self.with_usage(replace(self._resumed, step=outcome.step))
        if self._metrics is None:
            return
        if self._tracer is not None:
            self._replica.stopwatch.lap("compute")
            self._tracer.step()
            self._replica.stopwatch.lap("saving")  # or writing the trace would pass for a slow rank
        self._background.raise_any_fault()
        self._throughput.note_step()
        if self._last_progress is None:
            for remark in self._replica.remarks():
                self._host.report(Note(remark))
        if outcome.noise:
            self._noise = self._noise.followed_by(outcome.noise)
            self._noise_scale = self._noise.scale
        is_logged, now = self._timetable.logs_at(outcome.step) or outcome.noise is not None, time.monotonic()
        if is_logged or self._last_progress is None or now - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = now
            lr = self._plan.lr * self._timetable.rate.factor(outcome.step)
            size = self._timetable.batching.size_at(outcome.step) if self._plan.stages else None
            if is_logged:
                row = self._position(outcome.step) | {"lr": lr, "train_loss": outcome.loss}
                if size:
                    row["global_batch_size"] = size
                if tokens := self._plan.tokens_per_example:
                    row["tokens_per_second"] = self._token_rate = self._throughput.rate(int(row["examples"])) * tokens
                self._metrics.append(row | (self._noise_figures() if outcome.noise else {}))
            self._host.report(
                Stepped(outcome.step, lr, outcome.loss, is_logged, self._token_rate, size, self._noise_scale)
            )

    def evaluated(self, state: State, measured: dict[str, float]) -> None:
        with self._saving():
            if self._metrics is not None:
                if state.is_best:
                    self._saver.keep_best(self._replica.model, state.step)
                self._metrics.append(self._position(state.step) | measured)
                self._host.report(Evaluated(state, measured))

    def save(self, state: State) -> None:
        self._replica.stopwatch.lap("compute")
        state = self.with_usage(state)
        with self._saving():
            self._replica.reconcile()
            if self._metrics is not None:
                state = replace(state, noise_variance=self._noise.variance, noise_signal=self._noise.signal)
                self._saver.save(state, self._replica.model, self._replica.update.state_dict())

    def with_usage(self, state: State) -> State:
        """Report the usage so far. Only rank 0's state gets it."""
        replica, resumed, examples_after = self._replica, self._resumed, self._timetable.batching.examples_after
        readings = self._world.gather(reading_of(self._world, replica.stopwatch, replica.micro_batches.taken))
        if not readings:
            return state
        examples = max(examples_after(state.step) - examples_after(resumed.step + 1), 0)
        earlier = Usage(**resumed.usage) if resumed.usage else None
        self._host.report(usage := usage_of(readings, examples, replica.flops_per_example, earlier))
        return replace(state, usage=asdict(usage))

    def load_best(self) -> None:
        """From rank 0's memory, since the file may still be on its way."""
        with self._world.heartbeat.excused("loading the best model"):
            if self._saver.best is not None:
                put_weights(self._replica.model, self._saver.best.weights, self._folder.model)
            for tensor in self._replica.model.state_dict().values():
                tensor.copy_(self._world.broadcast(tensor.contiguous()))

    @contextmanager
    def _saving(self) -> Iterator[None]:
        with self._world.heartbeat.excused("saving"):
            yield
            self._world.any()  # or the others would put their wait for rank 0 down to the next step
        self._replica.stopwatch.lap("saving")
        self._throughput.note_pause()

    def _take_over(self) -> Checkpoint | None:
        self._writer.claim()
        return rewind(self._folder, self._log)

    def _start_writing(self, checkpoint: Checkpoint | None, state: State) -> None:
        if self._metrics is None:
            self._metrics = self.enter_context(closing(MetricsFile(self._folder.metrics, state.step)))
            self._saver = CheckpointWriter(self._folder, self._keep, self._background, self._metrics)
            self.push(self._background)
        if checkpoint:
            self._saver.resume_from(checkpoint)

    def _sync_metrics(self) -> None:
        if self._metrics is not None:
            self._metrics.sync()

    def _log(self, text: str) -> None:
        self._host.report(Note(text))

    def _noise_figures(self) -> dict[str, float]:
        scale, tokens = self._noise.scale, self._plan.tokens_per_example
        return {"noise_scale": scale} | ({"noise_scale_tokens": scale * tokens} if tokens else {})

    def _position(self, step: int) -> dict[str, float]:
        examples, tokens = self._timetable.batching.examples_after(step), self._plan.tokens_per_example
        position = {"step": step, "examples": examples} | ({"tokens": examples * tokens} if tokens else {})
        return position | {"seconds": round(time.monotonic() - self._start, 3)}
