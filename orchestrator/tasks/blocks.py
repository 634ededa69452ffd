"""The blocks of a model: the parts whose weights FSDP gathers only while they run."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.task import Task, hook

_MIN_LAYER = 1 << 18  # numbers, from which a layer of a Sequential is worth gathering by itself
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def blocks_of(task: Task, model: nn.Module) -> list[nn.Module]:
    """The task's choice, or ours. All other weights are gathered for a whole pass."""
    given = chosen(model) if (chosen := hook(task, "sharding_blocks")) else default_blocks(model)
    blocks = list(dict.fromkeys(given))
    modules, inner = set(model.modules()) - {model}, {part for one in blocks for part in _parts(one)}
    if not all(block in modules and block not in inner and _is_callable(block) for block in blocks):
        raise InputError(
            f"{type(task).__name__}.sharding_blocks must return modules of the model that have a forward(), and none "
            "inside another."
        )
    # A block that shares a weight with any other part cannot be gathered by itself.
    uses = Counter(chain(*(block.parameters() for block in blocks), set(_parameters_outside(model, set(blocks)))))
    return [block for block in blocks if (own := list(block.parameters())) and all(uses[one] == 1 for one in own)]


def default_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, and the large layers of other containers."""
    for child in model.children():
        is_member = isinstance(model, _CONTAINERS) and _is_callable(child)
        is_large_layer = not isinstance(child, _CONTAINERS) and sum(map(Tensor.numel, child.parameters())) >= _MIN_LAYER
        has_list = any(isinstance(part, nn.ModuleList) for part in child.modules())
        if is_member and (isinstance(model, nn.ModuleList) or (is_large_layer and not has_list)):
            yield child
        else:
            yield from default_blocks(child)


def _parts(block: Any) -> list[nn.Module]:
    return list(block.modules())[1:] if isinstance(block, nn.Module) else []


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _parameters_outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Parameter]:
    if module not in blocks:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _parameters_outside(child, blocks)
