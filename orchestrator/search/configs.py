"""The configs of a search's trials, and the one that it recommends."""

from typing import Any

from orchestrator.config.loading import changed, flatten
from orchestrator.config.schema import Config
from orchestrator.maths.batching import auto_micro_batch_size
from orchestrator.search.design import Design
from orchestrator.store.records import Plan
from orchestrator.store.search import SearchFolder

_LENGTHS = ("training.duration", "optimizer.warmup", "optimizer.decay", "evaluation.every")


def probe_config(config: Config, plan: Plan, design: Design, size: int, lr: float, steps: int, workers: int) -> Config:
    """At a constant rate, since a decay would favour whichever trial happens to reach the target near its end."""
    changes = _batch(config, plan, size, workers) | {
        "training.duration": f"{first_step(design, size) + steps} steps",
        "training.noise_scale": None,
        "optimizer.lr": lr,
        "optimizer.scale_lr": None,
        "optimizer.warmup": f"{design.warmup_examples} examples",
        "optimizer.schedule": "constant",
        "optimizer.decay": None,
        "evaluation.early_stopping": None,
        "checkpoints.every": "100%",
        "output": str(SearchFolder(config.output).path),
    }
    if config.evaluation.batch_size == "auto":  # or a small batch would spend its time evaluating
        has_room = plan.device == "cpu" and not plan.tokens_per_example
        changes["evaluation.batch_size"] = plan.evaluation_batch_size * (8 if has_room else 1)
    if design.start_examples:
        changes["task.init_from"] = None
    return changed(config, changes)


def first_step(design: Design, size: int) -> int:
    """A trial from a checkpoint goes on with the examples that come next."""
    return design.batching(size).first_step_reaching(design.start_examples)


def recommended_config(config: Config, plan: Plan, size: int, lr: float) -> Config:
    changes = _batch(config, plan, size, plan.workers) | lengths_in_examples(config, plan)
    if config.optimizer.scale_lr and config.optimizer.scale_lr.from_batch_size:
        changes["optimizer.scale_lr.from_batch_size"] = size
    return changed(config, changes | {"optimizer.lr": lr, "output": str(SearchFolder(config.output).best_run)})


def lengths_in_examples(config: Config, plan: Plan) -> dict[str, Any]:
    """What is given in steps, as the examples that it means at the config's own batch size."""
    given = flatten(config.model_dump())
    steps = {key: given[key].split()[0] for key in _LENGTHS if "step" in str(given[key])}
    return {key: f"{plan.batching.examples_after(int(count))} examples" for key, count in steps.items()}


def _batch(config: Config, plan: Plan, size: int, workers: int) -> dict[str, Any]:
    changes: dict[str, Any] = {"training.global_batch_size": size, "training.per_worker_batch_size": None}
    # The config's own micro-batch is the only one known to fit a GPU.
    is_larger = auto_micro_batch_size(size, workers) > plan.micro_batch_size
    if config.training.micro_batch_size == "auto" and plan.device == "cuda" and is_larger:
        changes["training.micro_batch_size"] = plan.micro_batch_size
    return changes
