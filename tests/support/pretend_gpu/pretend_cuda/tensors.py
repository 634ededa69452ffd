"""The rules for tensors on a card. A torch function mode sees each call, and a tensor's storage says where it is."""

import threading
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._pytree import tree_leaves

from pretend_cuda import nccl
from pretend_cuda.runtime import ARCHITECTURES, capability, runtime, unseen

_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__", "__contains__"}
_READS |= {"equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "bincount", "coalesce"}
_READS |= {"unique", "unique_consecutive"}
_MAY_MIX = {"__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "is_set_to"}
_TAKE_HOST_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_TAKE_NO_HOST_SCALARS = ("cat", "concat", "stack", "_fused_", "_amp_")
_DRAW = ("rand", "dropout", "normal", "bernoulli", "multinomial", "uniform_", "exponential_", "poisson", "gumbel")
_DRAW += ("attention", "lstm", "gru", "rnn_", "rrelu")
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_UNWATCHED = {"untyped_storage", "_parse_to", "device", "size", "dim", "numel", "stride", "data_ptr", "element_size"}
_UNWATCHED |= {"is_floating_point", "is_complex", "is_contiguous", "__len__", "_set_grad_enabled", "register_hook"}


def _storage(tensor):
    with unseen():
        tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
        if tensor.layout != torch.strided:
            tensor = tensor._values() if tensor.is_sparse else tensor.values()
        return tensor.untyped_storage()


def card_of(tensor):
    """The card that a tensor is on, or None. What autograd makes is first seen by a hook, and is on its card."""
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        return None
    storage = _storage(tensor)
    if not hasattr(storage, "card"):
        _put(tensor, runtime.thread.in_backward_on)
    return storage.card


def _put(tensor, card, pinned=False):
    """Say where a new tensor is. A view stays where its storage is."""
    storage = _storage(tensor)
    if hasattr(storage, "card"):
        return tensor
    if card and storage.device.type != "meta":
        card.allocate(storage)
    else:
        storage.card, storage.is_page_locked = None, pinned
    return tensor


def _is_pinned(tensor, *_):
    return getattr(_storage(tensor), "is_page_locked", False)


def _named_card(device):
    return runtime.card(device) if isinstance(device, int) or torch.device(device).type == "cuda" else None


def _transfer(target, source, non_blocking):
    """Make a copy between the host and a card, which has just been made at once, look as it would on a real one."""
    to_card, from_card = card_of(target), card_of(source)
    if bool(to_card) == bool(from_card):
        return target
    if not non_blocking or (from_card and not _is_pinned(target)):
        (to_card or from_card).wait("a blocking copy")
    elif from_card:
        with torch.inference_mode():
            arriving = target.clone()
            target.fill_(torch.nan if target.is_floating_point() else 1)
        from_card.enqueue(lambda: target.copy_(arriving))
    elif _is_pinned(source) and not source.is_inference():
        version = source._version

        def check_untouched():
            assert source._version == version, "A pinned tensor was written while a card was still to read it."

        to_card.enqueue(check_untouched)
    return target


def _to(tensor, *arguments, copy=False, **options):
    if arguments and isinstance(like := arguments[0], Tensor):
        arguments = (card.device if (card := card_of(like)) else like.device, like.dtype, *arguments[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*arguments, **options)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    was_on = card_of(tensor)
    card = was_on if device is None else _named_card(device)
    layout = {"memory_format": memory_format} if memory_format else {}
    moved = tensor.to(dtype=dtype or tensor.dtype, copy=copy or card is not was_on, **layout)
    return _transfer(_put(moved, card, pinned=bool(non_blocking and was_on)), tensor, non_blocking)


def _pin(tensor, *_):
    if card_of(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    runtime.initialize()
    return tensor if _is_pinned(tensor) else _put(tensor.clone(), None, pinned=True)


def _numpy(tensor, *, force=False):
    if card_of(tensor) and not force:
        raise TypeError("can't convert a cuda tensor to numpy. Use Tensor.cpu() first.")
    return _to(tensor, "cpu").numpy(force=force)


def _pickled(tensor, protocol):
    """It is unpickled on the card of the same index, whichever process does that."""
    if not (card := card_of(tensor)):
        return tensor.__reduce_ex__(protocol)
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (_to(tensor.detach(), "cpu"), tensor.dtype, str(card.device), tensor.requires_grad)


def _copy(target, source, non_blocking=False):
    target.copy_(source)
    return _transfer(target, source, non_blocking) if isinstance(source, Tensor) else target


_METHODS = {
    "to": _to,
    "type_as": _to,
    "cpu": lambda tensor, **options: _to(tensor, "cpu", **options),
    "cuda": lambda tensor, device=None, **options: _to(tensor, runtime.card(device).device, **options),
    "copy_": _copy,
    "pin_memory": _pin,
    "is_pinned": _is_pinned,
    "numpy": _numpy,
    "__array__": lambda tensor, dtype=None: _numpy(tensor).astype(dtype or _numpy(tensor).dtype, copy=False),
    "__reduce_ex__": _pickled,
    "get_device": lambda tensor: card.device.index if (card := card_of(tensor)) else -1,
}


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name in ("device", "is_cuda", "is_cpu") and (card := card_of(tensor)):
        return card.device if name == "device" else name == "is_cuda"
    value = getter(tensor)
    return _put(value, card_of(tensor)) if isinstance(value, Tensor) else value


def _check_same_device(name, tensors, cards):
    """Raise as torch does on a mixture of devices. It allows host scalars, and host indices into a card's tensor."""
    on_host = [tensor for tensor in tensors if not card_of(tensor) and not tensor.is_meta]
    is_written = name == "__setitem__" or name.startswith("__i") or (name[-1] == "_" and name[:2] != "__")
    if name in ("__getitem__", "__setitem__") and card_of(tensors[0]):
        if any(tensor.dim() for tensor in on_host):
            cards[0].wait("a blocking copy")
        on_host = []
    elif name in ("__getitem__", "__setitem__") and not any(card_of(one) and one.dim() for one in tensors[1:]):
        cards[0].wait("a scalar is read")
        on_host = []
    elif name in _TAKE_HOST_LENGTHS:
        on_host = [tensor for tensor in on_host if tensor.is_floating_point()]
    elif not (name.startswith(_TAKE_NO_HOST_SCALARS) or (is_written and not card_of(tensors[0]))):
        on_host = [tensor for tensor in on_host if tensor.dim()]
    if on_host or len(cards) > 1:
        devices = " and ".join([*(str(card.device) for card in cards), *["cpu"] * bool(on_host)])
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {devices}")


def _reads_on_the_host(name, args, kwargs, tensors):
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else args[1:2]
        is_masked = any(isinstance(part, Tensor) and part.dtype == torch.bool for part in index)
        is_filled = name == "__setitem__" and not (isinstance(args[2], Tensor) and args[2].dim())
        return (is_masked and not is_filled) or any(map(_is_needed_on_the_host, index))
    is_sized_by_values = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
    return name in _READS or is_sized_by_values or (name == "where" and len(args) == 1)


def _is_needed_on_the_host(index):
    bounds = (index.start, index.stop) if isinstance(index, slice) else (index,)
    return isinstance(index, list) or any(isinstance(one, Tensor) and not one.dim() and card_of(one) for one in bounds)


@contextmanager
def _autocasting_as_on_a_card():
    """Let CUDA's autocast decide the types, and not the CPU's."""
    was = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", torch.is_autocast_enabled("cuda"))
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", was[0])
        torch.set_autocast_dtype("cpu", was[1])


class _Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", "?"), dict(kwargs or {})
        if name in _UNWATCHED:
            return function(*args, **kwargs)
        if name == "__get__":
            return _attribute(function, args[0])
        if name in _METHODS:
            return _METHODS[name](*args, **kwargs)
        tensors = _tensors_in([*args, *kwargs.values()] if name != "__deepcopy__" else args[:1])
        cards = [*dict.fromkeys(filter(None, map(card_of, tensors)))]
        if name in nccl.COLLECTIVES and function is getattr(torch.distributed, name, None):  # torch has a gather too
            nccl.check(tensors, cards, kwargs.get("group"))
        elif cards and name not in _MAY_MIX and name not in _FROM_DATA and name != "backward":
            _check_same_device(name, tensors, cards)
        card, pins = cards[0] if cards else None, kwargs.pop("pin_memory", False)
        if name in _FROM_DATA and isinstance(args[0], Tensor) and name != "new_tensor":
            return _to(args[0], kwargs.get("device"), kwargs.get("dtype"), copy=name == "tensor")
        if kwargs.get("device") is not None and (card := _named_card(kwargs["device"])):
            kwargs["device"] = "cpu"
        if not card:
            return _placed(function(*args, **kwargs), None, pins)
        if name in _FROM_DATA or _reads_on_the_host(name, args, kwargs, tensors):
            card.wait(name)
        if kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with ExitStack() as stack:
            _launch_on(card, name, stack)
            returned = function(*args, **kwargs)
        if name in _TAKE_HOST_LENGTHS and name.endswith("sequence"):
            _put(returned[1], None)
        return _placed(returned, card)


def _launch_on(card, name, stack):
    runtime.initialize()
    if capability()[0] * 10 + capability()[1] < ARCHITECTURES[0]:
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
    if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
        stack.enter_context(_autocasting_as_on_a_card())
    if any(word in name for word in _DRAW):
        stack.enter_context(card.drawing())
    if name in ("backward", "grad"):
        stack.callback(setattr, runtime.thread, "in_backward_on", runtime.thread.in_backward_on)
        runtime.thread.in_backward_on = card


def _tensors_in(values):
    flat = (tree_leaves(value) if isinstance(value, list | tuple | dict) else (value,) for value in values)
    return [leaf for leaves in flat for leaf in leaves if isinstance(leaf, Tensor)]


def _placed(returned, card, pinned=False):
    for tensor in _tensors_in([returned]):
        if not isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            _put(tensor, card, pinned)
    return returned


def watch_this_thread():
    """Put the rules under this thread's other modes, unless they are there."""
    if not getattr(runtime.thread, "is_watched", False):
        runtime.thread.is_watched = True
        others = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in (_Rules(), *reversed(others)):
            torch._C._push_on_torch_function_stack(mode)


def install():
    start_thread, run_backward = threading.Thread._bootstrap_inner, torch.autograd._engine_run_backward
    group_tensors = torch._C._group_tensors_by_device_and_dtype

    def start_watched(thread):
        watch_this_thread()
        try:
            start_thread(thread)
        finally:
            # torch would release the mode after Python has left the thread, which aborts a process that is exiting.
            torch._C._pop_torch_function_stack()

    def run_watched_backward(*arguments, **options):
        with _Rules():  # for hooks and recomputation, since a mode is off inside a call that it handles
            return run_backward(*arguments, **options)

    def group_by_card(lists, with_indices=False):
        groups = group_tensors(lists, with_indices).items()
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups}

    # Checkpointing compares what was saved inside a call, where a tensor is on the CPU, with what a hook sees.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {"shape": tensor.shape}
    threading.Thread._bootstrap_inner = start_watched
    torch.autograd._engine_run_backward = run_watched_backward
    torch._C._group_tensors_by_device_and_dtype = group_by_card
    runtime.on_initialize = watch_this_thread
    watch_this_thread()
