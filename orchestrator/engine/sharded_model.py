"""Building a model that no rank's device ever holds whole.

Rank 0 builds it in host memory, so it has the weights of an unsharded run. The others build it without weights, and
receive them a block at a time.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor, nn

from orchestrator import compat
from orchestrator.engine import task_state
from orchestrator.engine.distributed import Alone, World
from orchestrator.errors import cannot_shard
from orchestrator.formatting import abbreviated_list
from orchestrator.store.weights import aliases, check_storable
from orchestrator.task import Task
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.weightless import RandomValues, drop_weights, replace_parameters


def stays_whole(parameter: Tensor) -> bool:
    """Whether FSDP cannot shard it, so that every rank holds it."""
    return not (parameter.ndim and parameter.numel()) or parameter.is_complex()


def build_on_rank_zero(loaded: LoadedTask, world: World, alone: Alone) -> nn.Module:
    """The model, which has weights only on rank 0. Every rank calls this, and builds it `alone`."""
    model = None
    if world.is_rank_zero:
        with alone():
            check_storable(model := loaded.model(is_to_be_sharded=True))
        _check_can_shard(model)
    outline = world.broadcast_object(None if model is None else _outline(loaded.task, model))
    if not world.is_rank_zero:
        with suppress(Exception), alone(), (draws := RandomValues()):  # it may read a value that it has made
            model = loaded.weightless_model()
        if model is not None and (_outline(loaded.task, model) != outline or draws.outlive(model)):
            model = None
    for rank, lacks_values in enumerate(world.all_gather_object(model is None)):
        if lacks_values and rank == world.rank:
            with alone():
                drop_weights(model := loaded.model(is_to_be_sharded=True))
            gc.collect()
        if lacks_values:  # in turns, for the host's memory
            world.barrier()
    assert model is not None
    _detach_derived_weights(model)
    return model


def _detach_derived_weights(model: nn.Module) -> None:
    """torch's older weight norm and its pruning keep a weight that they recompute in each pass."""
    for layer in model.modules():
        for name in dict(layer.named_parameters(recurse=False)):
            derived, _, ending = name.rpartition("_")
            if ending in ("g", "orig") and isinstance(vars(layer).get(derived), Tensor):
                vars(layer)[derived] = vars(layer)[derived].detach().clone()


def _outline(task: Task, model: nn.Module) -> object:
    """All that must agree with rank 0's model, since it is not sent."""
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    shapes = {name: (one.shape, one.dtype, one.requires_grad) for name, one in tensors}
    has_values = not any(buffer.is_meta for buffer in model.buffers())
    found = task_state.fingerprints(task, model)
    others = {path: value for path, value in found.items() if path.removeprefix("model.") not in shapes}
    return shapes, has_values, [name for name, _ in model.named_parameters()], others


def _check_can_shard(model: nn.Module) -> None:
    state = model.state_dict(keep_vars=True)
    for key, first in aliases(model).items():
        if state[key] is not state[first] and any(isinstance(state[one], nn.Parameter) for one in (key, first)):
            cause = f"{key} and {first} share their memory, but are two tensors"
            raise cannot_shard(cause, "Tie them by assigning the parameter itself, not its .data")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise cannot_shard(f"{name or 'it'} is TorchScript", "Use the module that it was made from")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse and layer.weight.requires_grad:
            raise cannot_shard(f"the gradient of {name or 'the model'} is sparse", "Pass sparse=False")
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter:
            raise cannot_shard(f"{name} is a {type(parameter).__name__}, and no plain parameter")
    check_no_gradient_hooks(model)


def check_no_gradient_hooks(model: nn.Module) -> None:
    if names := [name for name, parameter in model.named_parameters() if compat.has_gradient_hooks(parameter)]:
        raise cannot_shard(f"a hook on the gradient of {abbreviated_list(names, 3)} would never be called")


def shard(model: nn.Module, units: list[nn.Module], world: World, shard_unit: Callable[[nn.Module], None]) -> None:
    """Send each unit's weights from rank 0 to all devices, and shard them before the next. The root comes last."""
    waiting = {id(parameter) for parameter in model.parameters()}
    originals = {name: _references(parameter) for name, parameter in model.named_parameters()}

    def receive(parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in waiting:
            return parameter
        waiting.remove(id(parameter))
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device=world.device)
        return nn.Parameter(
            world.broadcast(values.copy_(parameter) if world.is_rank_zero else values), parameter.requires_grad
        )

    _send_buffers(model, world)
    for unit in units:
        with torch.no_grad():
            replace_parameters(unit, receive)
        attributes = {name: vars(parameter) for name, parameter in unit.named_parameters()}
        shard_unit(unit)
        for name, parameter in unit.named_parameters():
            vars(parameter).update(attributes[name])

    def still_held() -> list[str]:
        return [name for name, references in originals.items() if any(one() is not None for one in references)]

    if still_held():
        gc.collect()
    if held := sorted(set(chain(*world.all_gather_object(still_held())))):
        cause = (
            f"something else holds {abbreviated_list(held, 3)}, such as a list or a view, and would never see it train"
        )
        raise cannot_shard(cause, "Read a weight from its module at each use")


def _references(parameter: Tensor) -> list[Callable[[], object]]:
    """Weak ones, to the parameter and to its memory. Frozen weights that are mapped from a file may share theirs."""
    has_own_memory = parameter.requires_grad and parameter.untyped_storage().nbytes() == parameter.nbytes
    return [weakref.ref(parameter), *([weakref.ref(parameter.untyped_storage())] if has_own_memory else [])]


def _send_buffers(model: nn.Module, world: World) -> None:
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer not in moved:
                moved[buffer] = own = buffer.to(world.device, copy=buffer.layout == torch.strided)
                if own.layout == torch.strided:
                    world.broadcast(own)
            setattr(module, name, moved[buffer])
