"""Keeping the buffers that training writes the same on every rank, after every step.

So a checkpoint holds what every rank has, and when a run saves or evaluates has no effect on it.
"""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain

import torch
from torch import Tensor, nn

from orchestrator import compat
from orchestrator.data.object_state import are_equal
from orchestrator.engine.distributed import World
from orchestrator.engine.strategy import Strategy
from orchestrator.tasks.casting import named_tensors

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def stored_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are saved with the weights, such as BatchNorm's running statistics. The others are caches."""
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def other_buffers(model: nn.Module) -> list[str]:
    """The stored buffers that are not BatchNorm's running statistics."""
    known = {id(buffer) for layer in _tracking_layers(model) for buffer in _statistics(layer)}
    return [name for name, buffer in stored_buffers(model).items() if id(buffer) not in known]


class Snapshot:
    """Copies of some of a model's parameters and buffers. A forward pass may write, replace or resize them."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        self._model, self._names = model, list(names)
        self._originals = {name: (tensor, compat.version_of(tensor)) for name, tensor in self._current().items()}
        self.copies = {name: tensor.detach().clone() for name, (tensor, _) in self._originals.items()}

    def written(self) -> list[str]:
        """The names of the tensors that were written since, even with the same values. This waits for the device."""
        return [
            name
            for name, tensor in self._current().items()
            if tensor is not self._originals[name][0]
            or compat.version_of(tensor) != self._originals[name][1]
            or not are_equal(tensor, self.copies[name])
        ]

    def changed(self) -> list[str]:
        return [name for name, tensor in self._current().items() if not are_equal(tensor, self.copies[name])]

    def forget(self, names: Iterable[str]) -> None:
        for name in self.copies.keys() & names:
            del self.copies[name]
        self._names = list(self.copies)

    def restore(self, only_if: Tensor | None = None) -> None:
        """Put the copies back. The device reads `only_if`, so the host need not wait for it."""
        for name, tensor in self._current().items():
            copy = self.copies[name]
            if only_if is None:
                put(self._model, name, tensor, copy)
            elif tensor.shape == copy.shape and tensor.layout == torch.strided:
                put(self._model, name, tensor, torch.where(only_if, copy, tensor))

    def _current(self) -> dict[str, Tensor]:
        tensors = named_tensors(self._model) if self._names else {}
        return {name: tensors[name] for name in self._names if name in tensors}


@torch.no_grad()
def put(model: nn.Module, name: str, tensor: Tensor, value: Tensor) -> None:
    """Give the model's `tensor` of this name a value, which for a buffer may have another shape."""
    is_expanded = tensor.layout == torch.strided and 0 in tensor.stride() and not isinstance(tensor, nn.Parameter)
    if (tensor.shape, tensor.dtype) == (value.shape, value.dtype) and not is_expanded:
        tensor.copy_(value)
    else:
        owner, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(owner), own_name, value.to(tensor.device, copy=True))


def put_all(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    tensors = named_tensors(model) if values else {}
    for name, value in values.items():
        put(model, name, tensors[name], value)


@torch.no_grad()
def average_buffers(model: nn.Module, names: Sequence[str], weight: float, world: World) -> None:
    """Give every rank the mean, in which this one has `weight`. Whole numbers take rank 0's value."""
    buffers, by_type = dict(model.named_buffers()) if names else {}, defaultdict(list)
    for name in names:
        by_type[buffers[name].dtype].append(buffers[name])
    for tensors in by_type.values():
        own = torch.cat([tensor.reshape(-1) for tensor in tensors])
        mean = world.broadcast(own.clone())
        if own.is_floating_point():
            # Averaging the differences leaves a constant exactly as it is, an infinite one too.
            mean += world.all_reduce(torch.where(own == mean, 0, own - mean) * weight)
        _unflatten_into(tensors, mean)


def _unflatten_into(tensors: list[Tensor], flat: Tensor) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    compat.copy_all(tensors, [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)])


class BufferSync:
    """Combines what the ranks' micro-batches have written to the buffers in one step.

    BatchNorm's running statistics become those of one worker. For other buffers there is no such rule, so those that
    the first step writes are averaged, and `on_written` is told their names.
    """

    def __init__(self, model: nn.Module, strategy: Strategy, on_written: Callable[[list[str]], None]) -> None:
        self._model, self._world, self._on_written = model, strategy.world, on_written
        self._statistics = RunningStatistics.of(model, strategy) if strategy.world.size > 1 else None
        self._written: list[str] | None = None
        self._resized: list[str] = []
        self._before_first_step: Snapshot | None = None

    def begin_step(self) -> None:
        if self._written is None:
            self._before_first_step = Snapshot(self._model, other_buffers(self._model))
        if self._statistics:
            self._statistics.begin_step()

    def end_micro_batch(self) -> None:
        if self._statistics:
            self._statistics.end_micro_batch()

    def leave_out(self, names: Iterable[str]) -> None:
        """Within the first step, name buffers that every rank writes alike."""
        if self._before_first_step is not None:
            self._before_first_step.forget(names)

    def end_step(self, own: Sequence[int], order: list[int]) -> None:
        """Combine the ranks' buffers. Every rank calls this.

        `own` has this rank's micro-batches as it took them, and `order` has all, as one worker would take them.
        """
        if self._before_first_step is not None:
            self._written = self._find_written(self._before_first_step, is_idle=not own)
            self._before_first_step = None
        if self._world.size > 1 and (self._statistics or self._written):
            if self._resized:
                self._match_shapes()
            if self._statistics:
                self._statistics.end_step([order.index(number) for number in own], len(order))
            average_buffers(self._model, self._written or [], len(own) / len(order), self._world)

    def _find_written(self, before: Snapshot, is_idle: bool) -> list[str]:
        if not before.copies:
            return []
        buffers, world = dict(self._model.named_buffers()), self._world
        own = [] if is_idle else before.written()  # an idle rank has just put all its buffers back
        written = set(chain(*world.all_gather_object(own)))
        names = [name for name in before.copies if name in written and buffers[name].layout == torch.strided]
        if names:
            self._on_written(names)
        resized = [name for name in names if buffers[name].shape != before.copies[name].shape]
        self._resized = sorted(set(chain(*world.all_gather_object(resized))))
        return names

    def _match_shapes(self) -> None:
        """Give rank 0's value to a buffer whose shape follows the batches, as an observer's or a memory bank's does."""
        world, buffers = self._world, [self._model.get_buffer(name) for name in self._resized]
        of_ranks = world.all_gather_object([buffer.shape for buffer in buffers])
        for name, buffer, shapes in zip(self._resized, buffers, zip(*of_ranks, strict=True), strict=True):
            if len(set(shapes)) > 1:
                value = buffer.contiguous() if world.is_rank_zero else buffer.new_empty(shapes[0])
                put(self._model, name, buffer, world.broadcast(value))


class OrderedBufferSync:
    """`BufferSync` for a reproducible run, in which every micro-batch starts from the step's buffers.

    Those other than BatchNorm's become the mean of what the micro-batches that changed them have left. A write may come
    at any step and leave no sign but the value, so all are compared after each micro-batch, which waits for the device.
    """

    def __init__(self, model: nn.Module, strategy: Strategy, on_written: Callable[[list[str]], None]) -> None:
        self._model, self._world, self._on_written = model, strategy.world, on_written
        self._statistics, self._names = RunningStatistics.of(model, strategy), other_buffers(model)

    def begin_step(self) -> None:
        self._at_start = Snapshot(self._model, self._names)
        self._left: list[dict[str, Tensor]] = []
        if self._statistics:
            self._statistics.begin_step()

    def end_micro_batch(self) -> None:
        if self._statistics:
            self._statistics.end_micro_batch(rewinds=True)
        changed = self._at_start.changed()
        self._left.append({name: self._model.get_buffer(name).detach().to("cpu", copy=True) for name in changed})
        if changed:
            self._at_start.restore()

    def leave_out(self, names: Iterable[str]) -> None:
        """Only changed values count here, and these have been put back."""

    def end_step(self, own: Sequence[int], order: list[int]) -> None:
        if not (self._statistics or self._names):
            return
        world, places = self._world, [order.index(number) for number in own]
        if self._statistics:
            self._statistics.end_step(places, len(order))
        left = dict(zip(places, self._left, strict=False))  # an idle rank has no place
        if not (self._names and world.any(any(left.values()))):
            return
        by_place, values = dict(ChainMap(*world.all_gather_object(left))), defaultdict(list)
        for place in sorted(by_place):
            for name, value in by_place[place].items():
                values[name].append(value.to(world.device))
        for name, written in values.items():
            put(self._model, name, self._model.get_buffer(name), _mean(written))
        self._on_written(sorted(values))


def _mean(values: list[Tensor]) -> Tensor:
    """The mean of the tensors. Where there is none, as for whole numbers or unequal shapes, the first of them."""
    first, *others = values
    is_dense = first.layout == torch.strided and (first.is_floating_point() or first.is_complex())
    if not (others and is_dense and all(other.shape == first.shape for other in others)):
        return first
    # Averaging the differences leaves a constant exactly as it is. An infinity, such as an observer's start, stays too.
    shift = reduce(torch.add, (other - first for other in others)) / len(values)
    return torch.where(first.isinf(), first, first + shift)


class RunningStatistics:
    """Folds the ranks' updates of BatchNorm's running statistics in the order of the micro-batches.

    An update is `keep * running + (1 - keep) * batch`, which is linear. So what a micro-batch added can be told from
    the values before and after it, and counts `keep` times less for every later update, on whichever rank. With no
    momentum the statistics are a plain mean, whose sum is folded with a `keep` of 1.
    """

    def __init__(self, layers: list[nn.BatchNorm1d], strategy: Strategy) -> None:
        self._layers, self._strategy, self._world = layers, strategy, strategy.world
        widths = torch.tensor([2 * layer.num_features for layer in layers])
        self._layer_of_value = torch.arange(len(layers)).repeat_interleave(widths).to(self._world.device)
        self._momenta: list[float | None] = []
        self._readings: list[tuple[Tensor, Tensor]] = []
        self._starts: list[int] = []
        """The reading that each of this rank's micro-batches has started from."""

    @classmethod
    def of(cls, model: nn.Module, strategy: Strategy) -> "RunningStatistics | None":
        return cls(layers, strategy) if (layers := _tracking_layers(model)) else None

    def begin_step(self) -> None:
        self._readings, self._starts = [self._read()] if any(layer.training for layer in self._layers) else [], [0]

    def end_micro_batch(self, rewinds: bool = False) -> None:
        """Record the statistics that a micro-batch has left.

        With `rewinds`, the next starts from the step's values too, so that no rounding shows which came before.
        """
        if self._readings:
            self._starts.append(0 if rewinds else len(self._readings))
            self._readings.append(self._read())
            if rewinds:
                self._write(*self._readings[0])

    @torch.no_grad()
    def end_step(self, places: list[int], micro_batches: int) -> None:
        """Combine the ranks' updates. `places` says where this rank's micro-batches stand among the step's."""
        if not self._readings:
            return
        self._note_momenta()
        values, counts = (torch.stack(part).double() for part in zip(*self._readings, strict=True))
        updates = counts.new_zeros(micro_batches + 1, len(self._layers))
        for own, place in enumerate(places):
            updates[place] = counts[own + 1] - counts[self._starts[own]]
        from_here_on = self._world.all_reduce(updates).long().flip(0).cumsum(0).flip(0)

        def faded(reading: int, place: int) -> Tensor:
            weight = torch.where(self._is_plain_mean, counts[reading], self._keep ** from_here_on[place])
            return values[reading] * weight[self._layer_of_value]

        added = [faded(own + 1, place + 1) - faded(self._starts[own], place) for own, place in enumerate(places)]
        total_counts = counts[0] + from_here_on[0]
        divisor = torch.where(self._is_plain_mean, total_counts, 1)[self._layer_of_value]
        folded = (faded(0, 0) + self._strategy.sum_micro_batches(added, torch.zeros_like(values[0]))) / divisor
        folded = torch.where((from_here_on[0] > 0)[self._layer_of_value], folded, values[self._starts[-1]])
        self._write(folded.to(self._readings[0][0].dtype), total_counts.long())

    def _note_momenta(self) -> None:
        if (momenta := [layer.momentum for layer in self._layers]) != self._momenta:
            self._momenta, device = momenta, self._world.device
            self._is_plain_mean = torch.tensor([momentum is None for momentum in momenta], device=device)
            self._keep = torch.tensor([1 - (momentum or 0) for momentum in momenta], dtype=torch.float64, device=device)

    def _read(self) -> tuple[Tensor, Tensor]:
        means_and_variances, counters = self._buffers()
        return torch.cat(means_and_variances), torch.stack(counters)

    @torch.no_grad()
    def _write(self, values: Tensor, counts: Tensor) -> None:
        for tensors, flat in zip(self._buffers(), (values, counts), strict=True):
            _unflatten_into(tensors, flat)

    def _buffers(self) -> tuple[list[Tensor], list[Tensor]]:
        statistics = list(map(_statistics, self._layers))
        return [tensor for three in statistics for tensor in three[:2]], [three[2] for three in statistics]


def _tracking_layers(model: nn.Module) -> list[nn.BatchNorm1d]:
    layers = [layer for layer in model.modules() if isinstance(layer, BATCH_NORMS)]
    return [layer for layer in layers if len(_statistics(layer)) == 3]  # type: ignore[misc]


def _statistics(layer: nn.Module) -> list[Tensor]:
    tensors = (layer.running_mean, layer.running_var, layer.num_batches_tracked)
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]
