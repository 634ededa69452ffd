"""Adding a worker's memory to a plan, with the sharding that it needs, before any worker starts."""

from dataclasses import replace

from orchestrator.config.schema import Config
from orchestrator.engine.footprint import Unmeasured, measure
from orchestrator.engine.memory import may_be_large
from orchestrator.errors import InputError
from orchestrator.formatting import byte_size, labelled
from orchestrator.planning import memory
from orchestrator.planning.devices import Devices
from orchestrator.store.records import Plan
from orchestrator.tasks.builtin import traits_of
from orchestrator.tasks.loading import LoadedTask

_MIN_BYTES_TO_MENTION = 1 << 28
_S3_BYTES = 10_000 * (10 << 20)  # S3's maximum number of parts, times pyarrow's part size
_SHARDED = {"optimizer": "the optimizer's state", "full": "the weights, their gradients and the optimizer's state"}


def with_memory(loaded: LoadedTask, config: Config, plan: Plan, devices: Devices, only_if_large: bool = False) -> Plan:
    """Refuse a plan that cannot fit. With `only_if_large`, a user's own task is left to its workers."""
    room = memory.room_of(config, devices)
    if only_if_large and not (room and loaded.is_built_in and may_be_large(loaded, room)):
        return _with_explanation(plan, _sharding(config, plan))
    try:
        footprint, no_activations = measure(loaded, config, plan)
    except Unmeasured as error:
        return _with_explanation(plan, [f"Not known, since model() fails without its weights' values ({error})."])
    if config.output.lower().startswith("s3://") and footprint.trained + footprint.frozen > _S3_BYTES:
        size = byte_size(footprint.trained + footprint.frozen)
        message = f"output: the model's file would have {size}, and one on S3 can have 100 GB. Use a shared folder."
        raise InputError(message, key="output")
    advice = traits_of(loaded.task).memory_advice() if loaded.is_built_in else []
    plan = memory.fit_to_room(config, replace(plan, footprint=footprint), room, advice)
    expected = memory.fitted(config, plan, room)
    sentences = [f"A worker needs about {memory.describe(memory.worker_memory(footprint, expected), expected)}."]
    if no_activations:
        sentences.append(f"Activations come on top, since loss() fails without values ({no_activations}).")
    if room:
        sentences.append(f"{room.name[0].upper()}{room.name[1:]} has {byte_size(room.size)}.")
    elif devices.kind == "cuda":
        sentences.append("Name a card in resources.accelerator to see whether that fits.")
    if (copies := memory.saving_bytes(footprint, plan)) > _MIN_BYTES_TO_MENTION:
        sentences.append(f"Saving in the background takes up to {byte_size(copies)} of a worker's host memory.")
    if room and memory.is_tight(config, plan, room):
        plan = replace(plan, warnings=[*plan.warnings, memory.too_large(config, plan, room, advice)])
    return _with_explanation(plan, sentences + _sharding(config, plan))


def _sharding(config: Config, plan: Plan) -> list[str]:
    if plan.sharding == "none":
        return []
    why = ", since that is the least sharding that fits" if config.training.sharding == "auto" else ""
    return [f"The workers divide {_SHARDED[plan.sharding]} among them{why}."]


def _with_explanation(plan: Plan, sentences: list[str]) -> Plan:
    return replace(plan, explanation=[*plan.explanation, *labelled({"Memory": sentences})])
