"""Counting the memory of the tensors that operations make, for as long as each exists. They may be fake ones."""

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import compat
from orchestrator.store.records import Activations


class LiveBytes(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.now = self.peak = 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        returned = operation(*arguments, **options or {})
        if not compat.returns_an_input(operation):
            for tensor in [returned] if isinstance(returned, Tensor) else compat.tensors_in(returned):
                if tensor.layout == torch.strided and id(storage := tensor.untyped_storage()) not in self._known:
                    self._known.add(id(storage))
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
                    self.now += storage.nbytes()
            self._note(operation.overloadpacket.__name__, arguments, returned)
        return returned

    def _note(self, operation: str, arguments: Any, returned: Any) -> None:
        self.peak = max(self.peak, self.now)

    def _free(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.now -= size


class PassBytes(LiveBytes):
    """The peaks of a forward and backward pass, with autocast's cache off. The model is left with its hooks."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        super().__init__()
        self._with_gradients = self._with_casts = self._gradients = self._root_gradients = self._blocks_entered = 0
        self._by_place = {True: 0, False: 0}
        self._casts: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._of_blocks, self._arrived = set(chain(*(block.parameters() for block in blocks))), set[Tensor]()
        for parameter in filter(lambda one: one.requires_grad, model.parameters()):
            parameter.grad = torch.empty_like(parameter)  # so that each is added to one that is not counted
            parameter.register_post_accumulate_grad_hook(self._on_gradient)
        for block in blocks:
            block.register_forward_pre_hook(partial(self._cross, 1))
            block.register_forward_hook(partial(self._cross, -1))

    def of(self, micro_batch_size: int) -> Activations:
        unsharded = (max(peak, self._with_casts) for peak in (self._with_gradients, self.peak))
        return Activations(micro_batch_size, *unsharded, *self._by_place.values())

    def end_forward(self) -> None:
        """Count the 16-bit copies of weights that autocast's cache would still hold."""
        dropped = sum(size for size, storage in self._casts.values() if storage() is None)
        self._with_casts = max(self._with_casts, self.now + dropped)
        self._casts.clear()

    def _note(self, operation: str, arguments: Any, returned: Any) -> None:
        super()._note(operation, arguments, returned)
        self._with_gradients = max(self._with_gradients, self.now + self._gradients)
        is_within = self._blocks_entered > 0
        self._by_place[is_within] = max(self._by_place[is_within], self.now + self._root_gradients)
        if operation == "_to_copy" and arguments[0].is_leaf and arguments[0].requires_grad:
            self._casts[id(arguments[0])] = returned.nbytes, weakref.ref(returned.untyped_storage())

    def _on_gradient(self, parameter: Tensor) -> None:
        if parameter not in self._arrived:
            self._arrived.add(parameter)
            self._gradients += parameter.nbytes
            self._root_gradients += 0 if parameter in self._of_blocks else parameter.nbytes

    def _cross(self, inwards: int, _: nn.Module, *inputs_and_output: Any) -> None:
        """Enter or leave a block. The backward pass does the opposite, where this tensor gets its gradient."""
        if compat.backward_pass_id() <= 0:  # and not in activation checkpointing's second forward pass
            self._count(inwards)
            for tensor in [one for one in compat.tensors_in(inputs_and_output[-1]) if one.requires_grad][:1]:
                tensor.register_hook(lambda _: self._count(-inwards))

    def _count(self, blocks: int) -> None:
        self._blocks_entered += blocks
