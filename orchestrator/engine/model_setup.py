"""Building a rank's model, finding out how it behaves, and refusing what cannot be trained."""

from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.engine.distributed import Alone
from orchestrator.engine.micro_batches import check_same_stream
from orchestrator.engine.model_init import start_training
from orchestrator.engine.notices import Notices
from orchestrator.engine.probe import Behaviour, behaviour_of, read_layers
from orchestrator.engine.strategy import Strategy
from orchestrator.engine.unfreezing import FrozenParts
from orchestrator.errors import InputError, cannot_shard, not_reproducible
from orchestrator.formatting import abbreviated_list
from orchestrator.planning.plan import resize_plan
from orchestrator.store.records import Plan
from orchestrator.tasks.loading import LoadedTask


@dataclass(frozen=True)
class ModelSetup:
    model: nn.Module
    examples: Examples
    """Those for training."""
    plan: Plan
    """With a larger micro-batch, if the model cannot take the planned one."""
    behaviour: Behaviour
    frozen: FrozenParts
    notices: Notices


def set_up_model(loaded: LoadedTask, config: Config, strategy: Strategy, alone: Alone) -> ModelSetup:
    plan, world = strategy.plan, strategy.world
    if strategy.is_sharded and plan.joint_batch_size:
        raise cannot_shard("a GlobalBatchTask runs it in two passes")
    probed = partial(behaviour_of, loaded, config, plan, world, alone)
    # First, so that the probe's model and data are gone before the real ones come.
    behaviour = None if config.task.is_built_in else probed()
    examples = whole_split(loaded, "train", plan.train_examples)
    if examples.is_stream and not examples.sharded and world.size > 1:
        check_same_stream(loaded, world)
    model, notices = strategy.build_model(loaded, alone), Notices(config, plan)
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise InputError(
            "The model has SyncBatchNorm, which hangs when workers have unequal numbers of micro-batches. "
            "Use BatchNorm, and set training.micro_batch_size to the batch that it should see."
        )
    if parts := start_training(model):
        notices.note(f"These parts stay in evaluation mode, as the task left them: {abbreviated_list(parts)}")
    frozen = FrozenParts(model, config, plan)
    notices.note(*frozen.notes)
    if behaviour and behaviour.is_unknown and strategy.is_sharded:
        behaviour = None
        notices.warn(
            "The model is too large to be tried whole, so what its loss does has not been checked. Try a smaller one "
            "of its kind with the verify command."
        )
    if behaviour is None:
        behaviour = read_layers(model, frozen.layers_to_be_unfrozen)
        if behaviour.batch_norms and _leaves_one_example(plan):
            behaviour = replace(behaviour, needs_pairs=probed().needs_pairs)
    if behaviour.needs_pairs and plan.micro_batch_size == 1 and config.training.micro_batch_size == "auto":
        plan = resize_plan(config, plan, micro_batch_size=2)
        notices.note("A micro-batch has 2 examples, since BatchNorm cannot take one.")
    if carried := behaviour.remembered_state:
        cause = f"a micro-batch leaves state to the next one, in {abbreviated_list(carried)}"
        raise not_reproducible(cause, "Keep such state in a buffer of the model")
    notices.tell_of(behaviour)
    if strategy.is_sharded and config.training.compile and behaviour.random_parts:
        notices.warn(
            "Sharding cuts the compiled graph at each block, so dropout masks are other than without it, as with "
            "another seed."
        )
    return ModelSetup(model, examples, plan, behaviour, frozen, notices)


def whole_split(loaded: LoadedTask, split: str, expected: int) -> Examples:
    examples = loaded.examples(split)
    if examples is None or (len(examples) != expected and not examples.is_endless):
        raise InputError(
            f"The {split} split has {len(examples or ()):,} examples on a worker and {expected:,} on the driver. "
            "dataset() must return the whole split in every process; it is shared out for you."
        )
    return examples


def _leaves_one_example(plan: Plan) -> bool:
    return any((size - 1) % plan.micro_batch_size == 0 for size in plan.batching.step_sizes(plan.total_steps))
