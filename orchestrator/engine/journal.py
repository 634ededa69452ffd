"""All that a run writes and reports. Every rank makes these calls, and only rank 0 writes."""

import time
from contextlib import ExitStack, closing
from dataclasses import replace

from orchestrator.config.schema import Config
from orchestrator.engine.buffers import stored_buffers
from orchestrator.engine.outcomes import Outcome
from orchestrator.engine.replica import Replica
from orchestrator.engine.throughput import Throughput
from orchestrator.engine.world import Host, World
from orchestrator.events import Evaluated, Note, Started, Stepped
from orchestrator.maths.noise import Noise
from orchestrator.planning.timetable import Timetable
from orchestrator.store.checkpoints import Checkpoints
from orchestrator.store.folder import RunFolder
from orchestrator.store.metrics import MetricsFile
from orchestrator.store.records import Plan, State
from orchestrator.store.weights import load_weights

_PROGRESS_SECONDS = 0.5


class Journal(ExitStack):
    def __init__(
        self, replica: Replica, config: Config, plan: Plan, timetable: Timetable, world: World, host: Host
    ) -> None:
        super().__init__()
        self._replica, self._plan, self._timetable = replica, plan, timetable
        self._world, self._host = world, host
        self._folder = RunFolder(config.output)
        self._checkpoints = self.enter_context(closing(Checkpoints(self._folder, config.checkpoints.keep)))
        self._metrics: MetricsFile | None = None
        self._last_progress: float | None = None
        self._token_rate: float | None = None
        self._noise = Noise(0.0, 0.0)
        self._noise_scale: float | None = None

    def resume(self) -> State:
        """Go back to the newest whole checkpoint, or to the start."""
        found = self._checkpoints.rewind(lambda text: self._host.report(Note(text))) if self._world.is_first else None
        checkpoint = self._world.first_ranks(found)
        account = self._replica.begin(checkpoint)
        state = checkpoint.state if checkpoint else State()
        self._noise = Noise(state.noise_variance, state.noise_signal)
        seats = self._world.gather(self._world.seat)
        if self._world.is_first:
            self._metrics = MetricsFile(self._folder.metrics, state.step)
            self.callback(self._metrics.close)
            self._host.report(Started(seats, self._world.group, state, list(stored_buffers(self._replica.model))))
            for line in account:
                self._host.report(Note(line))
        self._throughput = Throughput(self._timetable.batching.examples_after(state.step))
        return state

    def stepped(self, outcome: Outcome) -> None:
        if self._metrics is None:
            return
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
        if self._metrics is None:
            return
        if state.is_best:
            self._checkpoints.keep_best(self._replica.model, state.step)
        self._metrics.append(self._position(state.step) | measured)
        self._host.report(Evaluated(state, measured))
        self._throughput.note_pause()

    def save(self, state: State) -> None:
        self._replica.reconcile()
        if self._metrics is not None:
            self._metrics.sync()
            state = replace(state, noise_variance=self._noise.variance, noise_signal=self._noise.signal)
            self._checkpoints.save(state, self._replica.model, self._replica.update.state_dict())
            self._throughput.note_pause()

    def load_best(self) -> None:
        self._world.first_ranks(None)  # rank 0 may still be writing it
        load_weights(self._replica.model, self._folder.model)

    def _noise_figures(self) -> dict[str, float]:
        scale, tokens = self._noise.scale, self._plan.tokens_per_example
        return {"noise_scale": scale} | ({"noise_scale_tokens": scale * tokens} if tokens else {})

    def _position(self, step: int) -> dict[str, float]:
        examples, tokens = self._timetable.batching.examples_after(step), self._plan.tokens_per_example
        return {"step": step, "examples": examples} | ({"tokens": examples * tokens} if tokens else {})
