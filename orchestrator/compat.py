"""Every private name of torch that we use. Where a version lacks one, what only speeds up or diagnoses is off."""

import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only, tree_map_with_path

COMPILER = "torch._dynamo"
"""The module that torch's first optimizer spends seconds importing."""

COMPILER_FILES = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/async_compile.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/compiler.py",
    "triton/runtime/autotuner.py",
)
"""Files that are on a stack only while something compiles, which can happen at any step, and in backward's thread."""

_MEAN = 1  # how autograd records reduction="mean"


def import_compiler() -> None:
    """Import now what the first optimizer would, so that forks share it or no trial's clock counts it."""
    with suppress(ImportError):
        importlib.import_module(COMPILER)


def cuda_architectures() -> list[tuple[int, int]]:
    """The compute capabilities that torch has kernels for. The public `get_arch_list` would start the driver."""
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    return [(int(major), int(minor)) for major, minor in re.findall(r"sm_(\d+)(\d)", flags)]


def keeping_graphs_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a compiled function's graphs from being cut at DDP's buckets, which lets communication start early."""
    config = importlib.import_module(COMPILER).config
    return config.patch(optimize_ddp=False)(function) if hasattr(config, "optimize_ddp") else function


def compiling_for_each_shape() -> AbstractContextManager[object]:
    """Compile a graph for each shape, and raise at the limit of those, where torch would go on uncompiled."""
    patched: AbstractContextManager[object] = importlib.import_module(COMPILER).config.patch(
        automatic_dynamic_shapes=False, fail_on_recompile_limit_hit=True, suppress_errors=False
    )
    return patched


def is_recompile_limit(error: BaseException) -> bool:
    return type(error).__name__ == "FailOnRecompileLimitHit"


def is_compiler_frame(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith(COMPILER_FILES)


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested dicts, lists and tuples, and in the classes that are registered with torch."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def tensors_by_path(tree: Any) -> dict[Any, Tensor]:
    return {path: leaf for path, leaf in tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)}


def on_cpu(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, tree)


def map_leaves(kind: type | tuple[type, ...], function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map_only(kind, function, tree)


def map_with_path(function: Callable[[Any, Any], Any], tree: Any) -> Any:
    return tree_map_with_path(function, tree)


def placed_like(loaded: Any, live: Any, device: torch.device) -> Any:
    """Put loaded host tensors where `live` has its own. Those that only training makes go to `device`."""
    places = {path: tensor.device for path, tensor in tensors_by_path(live).items()}

    def place(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        # torch keeps a generator's state and an optimizer's step count on the host.
        is_for_the_host = leaf.dtype == torch.uint8 or keystr(path[-1:]) == "['step']"
        return leaf.to(places.get(path, "cpu" if is_for_the_host else device), copy=True)

    return tree_map_with_path(place, loaded)


def leave_out_of_ddp(module: torch.nn.Module, names: list[str]) -> None:
    """Keep DDP from broadcasting these buffers and frozen parameters."""
    if ignore := getattr(DistributedDataParallel, "_set_params_and_buffers_to_ignore_for_model", None):
        ignore(module, names)


def set_parameter(module: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """Put any tensor in a parameter's place, as `torch.func.functional_call` does."""
    owner, _, own_name = name.rpartition(".")
    cast(Any, module.get_submodule(owner))._parameters[own_name] = tensor


def has_gradient_hooks(parameter: Tensor) -> bool:
    return any(getattr(parameter, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))


def written_by(operation: Any, arguments: Sequence[Any], options: dict[str, Any]) -> list[Tensor]:
    """The tensors that a dispatched operation writes to."""
    given = zip(operation._schema.arguments, [*arguments, *[None] * len(operation._schema.arguments)], strict=False)
    return tensors_in(
        [options.get(one.name, value) for one, value in given if one.alias_info and one.alias_info.is_write]
    )


def returns_an_input(operation: Any) -> bool:
    """Whether a dispatched operation gives back a view of an argument, or that argument."""
    return any(one.alias_info for one in operation._schema.returns)


def without_function_modes() -> AbstractContextManager[object]:
    return cast(AbstractContextManager[object], torch._C.DisableTorchFunction())


def fake_tensor_mode() -> Any:
    """A mode whose tensors have a device, a type and a shape, and no values."""
    return importlib.import_module("torch._subclasses").FakeTensorMode(allow_non_fake_inputs=True)


def without_values(tree: Any) -> Any:
    """The same nesting, with an empty tensor for each tensor."""
    return tree_map_only(Tensor, lambda _: torch.empty(0), tree)


def leaves_by_path(tree: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def version_of(tensor: Tensor) -> int:
    """The tensor's version counter, which most in-place operations increase."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, with few kernel launches."""
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def divide_all(tensors: list[Tensor], divisor: Tensor) -> None:
    """Divide each tensor in place, with few kernel launches."""
    if hasattr(torch, "_foreach_div_"):
        torch._foreach_div_(tensors, divisor)
    else:
        for tensor in tensors:
            tensor.div_(divisor)


def norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Each tensor's 2-norm. The public `get_total_norm` sorts them by type first, which reorders the sum."""
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(tensors)
    return [torch.linalg.vector_norm(tensor) for tensor in tensors]


def is_reduction_finished(ddp: DistributedDataParallel) -> bool:
    """Whether DDP has all its gradients. If torch cannot say, DDP itself raises at the next step."""
    try:
        if hasattr(ddp, "_check_reducer_finalized"):
            ddp._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def mark_ready(ddp: DistributedDataParallel, index: int) -> None:
    """Tell DDP to await no gradient of its parameter with this index. It shares what is in `.grad`, or zeros."""
    cast(Any, ddp.reducer)._autograd_hook(index)


def all_gather_in_place(whole: Tensor, own: Tensor, group: Any = None, async_op: bool = True) -> torch.distributed.Work:
    """Fill `whole` with the ranks' slices of it. torch 2.13 has renamed the function."""
    gather = getattr(torch.distributed, "all_gather_single", None) or torch.distributed.all_gather_into_tensor
    work: torch.distributed.Work = gather(whole, own, group=group, async_op=async_op)
    return work


def reduce_scatter(own: Tensor, whole: Tensor, group: Any) -> None:
    """Give each rank the sum of one slice. torch 2.13 has renamed this one too."""
    reduce = getattr(torch.distributed, "reduce_scatter_single", None) or torch.distributed.reduce_scatter_tensor
    reduce(own, whole, group=group)


def call_when_backward_ends(callback: Callable[[], None]) -> None:
    """From inside a backward pass, queue a call for its end. It runs before those that are queued later."""
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    if engine is not None and hasattr(engine, "queue_callback"):
        engine.queue_callback(callback)


def backward_pass_id() -> int:
    """From inside a backward pass, a number that no other has, and outside one -1. Always 0 where that is not known."""
    return int(getattr(torch._C, "_current_graph_task_id", int)())


@contextmanager
def as_default_group(group: Any) -> Iterator[None]:
    """Have torch.distributed take this process group for the whole world."""
    default, torch.distributed.group.WORLD = torch.distributed.group.WORLD, group
    try:
        yield
    finally:
        torch.distributed.group.WORLD = default


def reduces_by_mean(operation: object) -> bool:
    """Whether an autograd node is that of a loss function with reduction="mean"."""
    return getattr(operation, "_saved_reduction", None) == _MEAN


def collectives_entered() -> int:
    """How many collectives this rank has begun in the default process group, or 0 where that is not known."""
    count = getattr(torch.distributed.group.WORLD, "_get_sequence_number_for_group", None)
    return int(count()) if count else 0
