"""Undoing what a probe or a trial did to modules that outlive it, such as a notebook's global or a cached backbone."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_MAX_BYTES = 1 << 30  # of the parameters that are copied for a probe, which is not meant to move them


@dataclass(frozen=True)
class _State:
    """One module's own state. It must not refer to the module, which is freed unless the user holds it."""

    tensors: dict[str, Tensor]
    requires_grad: dict[str, bool]
    plain: dict[str, object]


class ModelStates:
    """The states in which `model()` returned modules, for as long as those modules exist."""

    def __init__(self) -> None:
        self._states = WeakIdKeyDictionary()

    def remember(self, model: nn.Module, will_train: bool, is_to_be_sharded: bool = False) -> None:
        size = sum(p.numel() * p.element_size() for p in model.parameters() if _has_values(p))
        keeps_parameters = (will_train or size <= _MAX_BYTES) and not is_to_be_sharded
        for module in model.modules():
            parameters = dict(module.named_parameters(recurse=False))
            tensors = dict(module.named_buffers(recurse=False)) | (parameters if keeps_parameters else {})
            self._states[module] = _State(
                {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items() if _has_values(tensor)},
                {name: parameter.requires_grad for name, parameter in parameters.items()},
                {name: value for name, value in vars(module).items() if isinstance(value, int | float | None)},
            )

    def restore(self, model: nn.Module) -> None:
        """Put back those of the model's modules that an earlier call of `model()` returned too."""
        for module in model.modules():
            if (state := self._states.pop(module, None)) is None:
                continue
            vars(module).update(state.plain)
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if name in state.tensors:
                    tensor.data = state.tensors[name].to(tensor.device)
                if name in state.requires_grad:
                    tensor.requires_grad_(state.requires_grad[name]).grad = None


def _has_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter)  # a lazy layer's are of other classes
    return is_plain and tensor.layout == torch.strided and not tensor.is_meta
