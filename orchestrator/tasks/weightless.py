"""Building a model whose parameters have shapes and no values, and so take no memory.

Only parameters go to the meta device. Buffers and plain tensors, such as masks and rotary angles, keep their values.
"""

import gc
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from orchestrator import compat
from orchestrator.stand_in import stand_in

_READS = ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__")
_HUGE = 1 << 26  # numbers, from which even memory that is never written may be refused


@contextmanager
def without_weights(real_bytes: int = 0) -> Iterator[None]:
    """In here, modules get parameters on the meta device, once `real_bytes` have been given real ones."""
    replacements = WeakIdKeyDictionary()  # so that tied parameters stay tied

    def replace(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter | None:
        nonlocal real_bytes
        if parameter.is_meta or type(parameter) is not nn.Parameter:
            return None
        if parameter not in replacements:
            real_bytes -= parameter.numel() * parameter.itemsize
            replacements[parameter] = _on_meta(parameter) if real_bytes < 0 else None
        return replacements[parameter]  # type: ignore[no-any-return]

    hook = register_module_parameter_registration_hook(replace)  # type: ignore[arg-type]
    with hook, _HugeOnMeta(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        yield


class _HugeOnMeta(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shape = args[0] if args and isinstance(args[0], tuple | list) else args
        is_huge = function is torch.empty and math.prod(shape) >= _HUGE
        return function(*args, **(kwargs or {}) | ({"device": "meta"} if is_huge else {}))


class RandomValues(TorchFunctionMode):
    """Follows what is drawn at random in a build without weights.

    Drawing on the meta device leaves the generator where it is, so those values are not the ones of a whole build.
    """

    def __init__(self) -> None:
        super().__init__()
        self._storages, self._were_read = WeakIdKeyDictionary(), False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        returned = function(*args, **kwargs or {})
        takes_any = bool(self._storages) and any(one in self._storages for one in _storages_in((args, kwargs)))
        if takes_any or not torch.equal(before, torch.get_rng_state()):
            self._storages.update(dict.fromkeys(_storages_in(args[0] if function is Tensor.__setitem__ else returned)))
            self._were_read |= getattr(function, "__name__", "") in _READS
        return returned

    def outlive(self, model: nn.Module) -> bool:
        """Whether any is left, other than in the model's buffers."""
        buffers = set(map(id, _storages_in(list(model.buffers()))))
        if set(map(id, self._storages)) - buffers:
            gc.collect()
        return self._were_read or bool(set(map(id, self._storages)) - buffers)


def _storages_in(tree: Any) -> list[Any]:
    return [one.untyped_storage() for one in compat.tensors_in(tree) if one.layout == torch.strided and not one.is_meta]


def meta_copy(model: nn.Module) -> nn.Module:
    """A copy with all parameters on the meta device, which shares nothing that training writes."""
    return copy_with(model, lambda tensor: _on_meta(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach())


def copy_with(model: nn.Module, tensor_like: Callable[[Tensor], Tensor]) -> nn.Module:
    if (copied := stand_in(model, tensor_like)) is None:
        raise ValueError("the model cannot be copied")
    return copied


def _on_meta(parameter: Tensor) -> nn.Parameter:
    like = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
    vars(like).update(vars(parameter))
    return like


def replace_parameters(model: nn.Module, replacement: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Give the model other parameters, with the same ties and attributes. Each old one is let go before the next."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    for tied in places.values():
        if (new := replacement(old := getattr(*tied[0]))) is not old:
            vars(new).update(vars(old))
            for module, name in tied:
                setattr(module, name, new)


def drop_weights(model: nn.Module) -> None:
    replace_parameters(model, _on_meta)
