"""The driver's log of a run: each event and the result in words, on the console and in `train.log`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from orchestrator.events import Detail, Evaluated, Event, Note, Printed, Replanned, Restarting, Started, Stepped
from orchestrator.formatting import command_line, counted, short_paths
from orchestrator.reporting.console import Console, LogFile
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Plan, Restart, Result, State, Usage
from orchestrator.store.run_folder import RunFolder

_PHASE_NAMES = {"starting": "the first step", "waiting": "waiting for other ranks"}


class Reporter(LogFile):
    """Receives a run's events on the driver: logs them, records what has changed, and passes them to `listeners`."""

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        console: Console,
        on_start: Callable[[], None] | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(folder.log, console, verbose)
        self.plan, self._recorded_plan, self._folder, self._on_start = plan, plan, folder, on_start
        self.restarts: list[Restart] = []
        self.usage: Usage | None = None
        self.listeners: list[Callable[[Event], None]] = []
        self.state = State()
        """The latest state that the workers sent, for the result of a run that ends without one."""
        self._is_restarting = self._has_named_a_bottleneck = False

    def close(self) -> None:
        self._console.stop_bar()
        super().close()

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._started(event)
            case Stepped():
                self._stepped(event)
            case Evaluated(state, metrics):
                self._evaluated(state, metrics)
            case Detail(text):
                self.log_detail(text)
            case Note(text) | Printed(text):
                self.log(text)
            case Usage():
                self._note_usage(event)
            case Replanned(plan):
                self._replanned(plan)
            case Restarting(cause, detail):
                self._restarting(cause, detail)
        for listener in self.listeners:
            listener(event)

    def log_result(self, result: Result) -> None:
        self._console.stop_bar()
        if result.usage:
            self.log_detail("\n".join(_describe_usage(result.usage)))
            self._name_bottleneck(result.usage)
        self.log(describe_result(result))

    def _evaluated(self, state: State, metrics: Mapping[str, float]) -> None:
        self.state = state
        line = f"{self._step(state.step)}  {describe_metrics(metrics)}{'  (best)' if state.is_best else ''}"
        self.write(line)
        self._console.log_evaluation(line)

    def _restarting(self, cause: str, detail: str) -> None:
        # New workers would take the folder back from a command that has taken it over.
        with suppress(OSError):  # the workers wait out an outage
            self._folder.path.check_fence()
        self._console.stop_bar()
        self.log(f"{detail}\nStarting the workers again.")
        self.restarts.append(Restart(self.state.step, cause, detail, self.plan.workers, self.plan.micro_batch_size))
        self._is_restarting = True

    def _note_usage(self, usage: Usage) -> None:
        self.usage = usage
        with suppress(OSError):  # not worth the run
            self._folder.write_usage(usage)
        self._name_bottleneck(usage)

    def _name_bottleneck(self, usage: Usage) -> None:
        if usage.bottleneck and not self._has_named_a_bottleneck:
            self._has_named_a_bottleneck = True
            self.log(usage.bottleneck)

    def _replanned(self, plan: Plan) -> None:
        before, lines = self.plan, []
        if plan.workers != before.workers:
            lines.append(f"There is room for {counted(plan.workers, 'worker')}.")
        if plan.sharding != before.sharding:
            lines.append(f"training.sharding is now {plan.sharding}{', to fit in memory' * (plan.sharding != 'none')}.")
        elif plan.shards_within_nodes < before.shards_within_nodes:
            lines.append("The model is sharded across the nodes, since it does not fit within one.")
        if plan.micro_batch_size != before.micro_batch_size:
            lines.append(
                f"A micro-batch of {before.micro_batch_size:,} does not fit in memory, so it is now "
                f"{plan.micro_batch_size:,}."
            )
        elif plan.evaluation_batch_size != before.evaluation_batch_size:
            lines.append(f"The evaluation batch is now {plan.evaluation_batch_size:,}, to fit in memory.")
        if not lines:  # it has only been measured
            self.plan = replace(plan, explanation=before.explanation)
            return
        lines.append(f"The global batch stays {plan.global_batch_size:,}, with its learning rate and schedule.")
        change = " ".join(lines)
        self.plan = replace(plan, explanation=[*before.explanation, change])
        self.log(change)

    def _started(self, event: Started) -> None:
        self.state, size = event.state, len(event.workers)
        if self._on_start:
            self._on_start()
        if self._is_restarting:
            self.restarts[-1] = replace(
                self.restarts[-1], step=event.state.step, workers=size, micro_batch_size=self.plan.micro_batch_size
            )
        if self._is_restarting or self.plan != self._recorded_plan:
            with suppress(OSError):  # not worth the run: a resume would find the same sizes again
                self._folder.write_plan(self.plan)
                self._folder.write_restarts(self.restarts)
        self._on_start, self._recorded_plan, self._is_restarting = None, self.plan, False
        devices = "1 device" if size == 1 else f"{size} devices"
        log = self.log if size > 1 else self.log_detail
        log(f"Training on {devices} with dtype {self.plan.precision}: world size {size}, {event.group}.")
        for worker in event.workers:
            self.log_detail(f"  rank {worker.rank}: host {worker.host}, process {worker.process_id}, {worker.device}")
        if event.state.step:
            self.log(f"Resuming from the checkpoint at step {event.state.step:,}.")
        self._console.start_bar(event.state.step, self.plan.total_steps)

    def _stepped(self, event: Stepped) -> None:
        self.state = replace(self.state, step=event.step)
        loss = "none" if math.isnan(event.loss) else f"{event.loss:.4g}"
        description = f"loss {loss}" + ("" if math.isnan(event.lr) else f"  lr {event.lr:.3g}")
        if event.global_batch_size:
            description += f"  batch {event.global_batch_size:,}"
        if event.tokens_per_second:
            description += f"  {event.tokens_per_second:,.0f} tokens/s"
        if event.noise_scale is not None:
            description += f"  noise scale {self._noise_scale(event.noise_scale)} (a hint)"
        self._console.advance_bar(event.step, description)
        if event.is_logged:
            (self.write if self._console.has_bar else self.log)(f"{self._step(event.step)}  {description}")

    def _noise_scale(self, examples: float) -> str:
        if math.isnan(examples):
            return "too large to tell"
        tokens = self.plan.tokens_per_example
        return counted(examples, "example") + (f" = {counted(examples * tokens, 'token')}" if tokens else "")

    def _step(self, step: int) -> str:
        total = f"{self.plan.total_steps:,}"
        return f"step {step:>{len(total)},}/{total}"


def describe_result(result: Result) -> str:
    verb = result.status.replace("early_stopped", "stopped early").capitalize()
    spent = counted(result.examples, "example") + (f" and {_duration(result.seconds)}" if result.seconds else "")
    lines = [f"{verb} at step {result.steps:,}, after {spent}: {result.reason}."]
    if result.restarts:
        counts = Counter(restart.cause for restart in result.restarts)
        causes = ", ".join(f"{cause}: {count}" for cause, count in counts.items())
        lines.append(f"It took {counted(len(result.restarts), 'restart')} ({causes}).")
    if result.skipped_steps:
        lines.append(f"It skipped {counted(result.skipped_steps, 'step')} whose loss or gradient was not finite.")
    last = result.final if result.kept == "last" and result.final != result.best else None
    for label, metrics in (("Best", result.best), ("Kept", last), ("Test", result.test)):
        if metrics and len(metrics) > 1:
            measured = {name: value for name, value in metrics.items() if name != "step"}
            lines.append(f"{label}, with the model of step {metrics['step']:,}: {describe_metrics(measured)}")
    if baseline := result.baseline:
        lines.append(f"Baseline, always the {baseline.predicts}: {describe_metrics(baseline.metrics)}")
    if result.train_longer:
        lines.append(str(result.train_longer))
    if result.checksum:
        promise = f"Any number of workers gives it, with {result.platform}."
        lines += [f"Checksum (SHA-256): {result.checksum}", result.caveat or promise]
    if result.is_finished:
        model = short_paths(str(StoragePath.of(result.output) / "model.safetensors"))
        return "\n".join([*lines, f"The model is {model}", f"Next: {command_line('report', result.output)}"])
    return "\n".join([*lines, "The same command resumes it."])


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {math.nan if value is None else value:.4g}" for name, value in metrics.items())


def _describe_usage(usage: Usage) -> list[str]:
    total = sum(usage.seconds.values())
    longest = sorted(usage.seconds.items(), key=lambda pair: -pair[1])
    phases = [f"{_PHASE_NAMES.get(name, name)} {spent / total:.0%}" for name, spent in longest if spent > total / 200]
    speed = [f"{usage.examples_per_second:,.{0 if usage.examples_per_second >= 100 else 1}f} examples/s"]
    if usage.flops_utilization:
        speed.append(f"{usage.flops_utilization:.0%} of the GPUs' peak FLOPs")
    memory = [f"{usage.peak_memory_bytes / 2**30:.2f} GiB"]
    if usage.peak_gpu_memory_bytes:
        memory.append(f"{usage.peak_gpu_memory_bytes / 2**30:.2f} GiB on its GPU")
    pace = f"Speed: {', '.join(speed)}. " if usage.examples_per_second else ""
    time = f"Time: {_duration(total)}; {', '.join(phases)}."
    return [time, f"{pace}A worker's peak memory: {', and '.join(memory)}."]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
