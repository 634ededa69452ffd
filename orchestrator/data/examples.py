"""Fetching the examples of one split by position, as collated batches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from orchestrator.data.forking import in_loader_process
from orchestrator.data.sampler import Indices
from orchestrator.data.seeding import preserve_rng_state, rng_positions, seed_from
from orchestrator.data.shard_reader import count_rows
from orchestrator.data.shard_source import ShardSource
from orchestrator.data.sharded_stream import ShardedStream
from orchestrator.data.sharded_stream_reader import ShardedStreamReader
from orchestrator.data.stream_reader import ENDLESS as ENDLESS
from orchestrator.data.stream_reader import StreamReader
from orchestrator.errors import InputError
from orchestrator.run_context import FOR_A_SAMPLE, Context, Scope
from orchestrator.task import Task, defines, hook

GIVEN = "given"
"""The split name of data that was given to a command, such as `evaluate --data`."""

_MAX_COLUMNS = 5  # a longer tuple of tensors is taken for examples, as `unbind` gives them


class NeedsLargerBatch(InputError):
    """`collate` fails on a part of a batch that it would take whole."""


class Examples:
    """One split's examples. Their randomness depends on the seed, epoch and example, never on who fetches them."""

    sharded: ShardedStreamReader | None = None
    """The reader, if they are a `ShardedStream`."""

    def __init__(
        self,
        task: Task,
        dataset: Any,
        split: str,
        seed: int,
        *,
        global_batch_size: int = 0,
        forks: bool = False,
        reopen: Callable[[], Any] | None = None,
        name: str | None = None,
        measure: Callable[[ShardSource], Sequence[int] | None] = count_rows,
    ) -> None:
        """With `forks`, each batch is fetched by a process of its own. `reopen` replaces a stream that is used up.

        `measure` gives the shards' lengths of a `ShardedStream`, or None for training that can do without them.
        """
        call = f"{type(task).__name__}.dataset({split!r})" if split != GIVEN else f"{type(task).__name__}.dataset_at"
        call += f"[{name!r}]" if name else ""
        collates = defines(task, "collate") or "collate" in vars(task)
        is_stream = isinstance(dataset, IterableDataset)
        if not is_stream:
            _check_indexable(dataset, call, collates)
        self._stream: StreamReader | ShardedStreamReader | None = None
        if isinstance(dataset, ShardedStream):
            source = ShardSource(dataset, call, split, seed, dataset.lengths)
            self.sharded = self._stream = ShardedStreamReader(replace(source, lengths=measure(source)), forks)
            forks = False  # only its reading is for loader processes
        elif is_stream:
            self._stream = StreamReader(dataset, call, split, seed, reopen)
        self._task, self._split, self._seed, self._name = task, split, seed, name
        self._global_batch_size, self._forks = global_batch_size, forks
        self._size = self._stream.size if self._stream else len(dataset)
        self._rows: Indices | None = None
        self.dataset = dataset
        # A subset is looked through, to keep the fast path and per-example seeds.
        while type(dataset) is Subset and (rows := _whole_numbers(dataset.indices)) is not None:
            self._rows = rows if self._rows is None else rows[self._rows]
            dataset = dataset.dataset
        self._source = dataset
        self._takes_lists = self._fetches_whole = not is_stream and bool(getattr(dataset, "__getitems__", None))
        self._is_plain_tensors = not (collates or self._takes_lists) and _is_plain_tensors(dataset)
        if self._is_plain_tensors and self._rows is not None:  # index_select does not count from the end
            self._rows = np.where(self._rows < 0, self._rows + len(dataset.tensors[0]), self._rows)

    def __len__(self) -> int:
        return self._size

    @property
    def is_stream(self) -> bool:
        return self._stream is not None

    @property
    def is_endless(self) -> bool:
        return self._size == ENDLESS

    @cached_property
    def lengths(self) -> Indices | None:
        given = None if self._stream else type(self._task).example_lengths(self._task, self.dataset)
        if given is None:
            return None
        lengths = np.asarray(given)
        if lengths.shape != (self._size,) or lengths.dtype.kind not in "iu":
            raise InputError(
                f"{type(self._task).__name__}.example_lengths must return one whole number for each of the "
                f"{self._size:,} examples, not {lengths.dtype} of shape {list(lengths.shape)}."
            )
        return lengths

    @cached_property
    def weights(self) -> NDArray[np.float64] | None:
        """The task's weights for drawing these examples."""
        if (example_weights := hook(self._task, "example_weights")) is None:
            return None
        seed_from(self._seed, "weights")
        with Scope(None):
            given = example_weights(self.dataset)
        if given is None:
            return None
        call = f"{type(self._task).__name__}.example_weights"
        if self._stream:
            raise InputError(f"{call} cannot draw from a stream. Return a dataset with __getitem__, or no weights.")
        weights = np.asarray(given.detach().double().cpu() if torch.is_tensor(given) else given)
        if weights.shape != (self._size,) or weights.dtype.kind not in "biuf":
            raise InputError(
                f"{call} must return one number for each of the {self._size:,} examples, not {weights.dtype} of shape "
                f"{list(weights.shape)}."
            )
        if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))) or not weights.any():
            found = f"that of example {bad[0]:,} is {weights[bad[0]]}" if len(bad) else "all are 0"
            raise InputError(f"{call} must return finite weights of 0 or more, with one above 0, but {found}.")
        return weights.astype(np.float64)

    def context(self, now: Context | None = None) -> Context:
        """What `orchestrator.context()` gives for these examples, at this point of the run or else at the present."""
        now = now or Scope.active.context or FOR_A_SAMPLE
        return now._replace(split="test" if self._split == GIVEN else self._split, dataset=self._name)

    def augments_lists(self) -> bool:
        """Whether the dataset's `__getitems__` draws random numbers."""
        if self._fetches_whole:
            with Scope(self.context()):
                self._fetch(np.arange(1), epoch=0)
        return self._takes_lists and not self._fetches_whole

    def subset(self, size: int) -> "Examples":
        """A subset of `size` examples: spread evenly over the split, or the first of a stream."""
        cut = copy.copy(self)
        cut._size, rows = size, np.arange(size, dtype=np.int64) * self._size // size
        cut._rows = rows if self._rows is None else self._rows[rows]
        return cut

    def batch(self, indices: Indices, epoch: int, now: Context | None = None, draws: Indices | None = None) -> Any:
        """Fetch and collate the examples at these indices.

        `draws` number the examples for their seeds, where an epoch may have one several times.
        """
        if self._is_plain_tensors:
            chosen = torch.from_numpy(indices if self._rows is None else self._rows[indices])
            return [
                tensor.index_select(0, chosen) if tensor.is_cpu else tensor[chosen] for tensor in self._source.tensors
            ]
        with Scope(self.context(now), Scope.active.recorder):
            if self._forks:
                return in_loader_process(partial(self._collated, indices, epoch, draws))
            return self._collated(indices, epoch, draws)

    def batch_of(self, examples: list[Any], indices: Indices, epoch: int, now: Context) -> Any:
        """As `batch`, for examples of a stream that have been read already."""
        with Scope(self.context(now), Scope.active.recorder):
            seed_from(self._seed, self._split, epoch, int(indices[-1]))
            return self._collate(examples, indices, epoch)

    def _collated(self, indices: Indices, epoch: int, draws: Indices | None) -> Any:
        return self._collate(self._fetch(indices, epoch, draws), indices, epoch)

    def _collate(self, examples: Any, indices: Indices, epoch: int) -> Any:
        try:
            return self._task.collate(examples)
        except Exception as error:
            if not self._collates_among_more(examples, indices, epoch):
                raise
            key = "training.micro_batch_size" if self._split == "train" else "evaluation.batch_size"
            raise NeedsLargerBatch(
                f"{type(self._task).__name__}.collate is called for each micro-batch, and fails on one of "
                f"{len(indices):,} ({type(error).__name__}: {error}) whose examples it takes in a global batch of "
                f"{self._global_batch_size:,}: make it accept any examples, or raise {key}.",
                key=key,
            ) from error

    def _collates_among_more(self, examples: Any, indices: Indices, epoch: int) -> bool:
        if (missing := min(self._global_batch_size, self._size) - len(indices)) <= 0:
            return False
        others = np.arange(missing) * (1 if self._stream else self._size // missing)
        with suppress(Exception):
            if self.sharded:  # in training, a position does not say where in the shards an example is
                self._task.collate(examples + self._fetch(others, epoch))
            else:
                more = (int(indices.max()) + 1 + others) % self._size
                self._task.collate(self._fetch(np.concatenate([indices, more]), epoch))
            return True
        return False

    def _fetch(self, indices: Indices, epoch: int, draws: Indices | None = None) -> Any:
        """What `collate` is given. The generators are left as the last example leaves them."""
        if self._stream:
            with Scope(None):  # in which step an example is read depends on the workers
                streamed = self._stream.examples(indices, epoch)
            seed_from(self._seed, self._split, epoch, int(indices[-1]))
            return streamed
        rows = indices if self._rows is None else self._rows[indices]
        draws = indices if draws is None else draws
        if self._fetches_whole:
            seed_from(self._seed, self._split, epoch, int(draws[-1]))
            before = rng_positions()
            fetched = self._source.__getitems__(rows.tolist())
            is_rows = isinstance(fetched, list) and len(fetched) == len(rows)
            # A list of columns may by chance be as long as the batch.
            if not is_rows or rng_positions() == before or not self._gives_one_row(int(rows[0])):
                return fetched
            self._fetches_whole = False  # it augments, so each example needs its own seed
        examples: list[Any] = []
        for draw, row in zip(draws.tolist(), rows.tolist(), strict=True):
            seed_from(self._seed, self._split, epoch, draw)
            examples += self._source.__getitems__([row]) if self._takes_lists else [self._source[row]]
        return examples

    def _gives_one_row(self, row: int) -> bool:
        with preserve_rng_state(), suppress(Exception):
            return len(self._source.__getitems__([row])) == 1
        return False


class NamedExamples(Examples):
    """A split of several named datasets. They are evaluated apart, and elsewhere pass for one after another."""

    def __init__(self, sets: Mapping[str, Examples]) -> None:
        self.sets, self.dataset = sets, {name: one.dataset for name, one in sets.items()}
        self._size = sum(map(len, sets.values()))

    @property
    def is_stream(self) -> bool:
        return any(one.is_stream for one in self.sets.values())

    def context(self, now: Context | None = None) -> Context:
        return next(iter(self.sets.values())).context(now)

    def augments_lists(self) -> bool:
        return any(one.augments_lists() for one in self.sets.values())

    def subset(self, size: int) -> "NamedExamples":
        """Each set gives its share, but at least one example, so the whole may have a few more."""
        sizes = {name: max(size * len(one) // self._size, 1) for name, one in self.sets.items()}
        cut = NamedExamples({name: one.subset(sizes[name]) for name, one in self.sets.items()})
        cut._size = size
        return cut

    def batch(self, indices: Indices, epoch: int, now: Context | None = None, draws: Indices | None = None) -> Any:
        """Collate those examples that are in the same set as the first, since two sets' examples may not collate."""
        for one in self.sets.values():
            if indices[0] < len(one):
                return one.batch(indices[indices < len(one)], epoch, now)
            indices = indices - len(one)
        raise IndexError(indices)


def are_named_sets(dataset: Any) -> bool:
    """Whether this is a dict of datasets, and neither a dataset itself nor one's columns."""
    if not (isinstance(dataset, dict) and type(dataset).__getitem__ is dict.__getitem__ and dataset):
        return False
    return all(isinstance(name, str) for name in dataset) and not all(map(_is_an_array, dataset.values()))


def _is_an_array(part: Any) -> bool:
    return isinstance(part, torch.Tensor | np.ndarray)


def _whole_numbers(keys: Any) -> Indices | None:
    """A subset's keys as positions, or None if they are anything else, such as names."""
    with suppress(TypeError, ValueError, RuntimeError):
        given = np.asarray(keys)
        if given.ndim == 1 and given.dtype.kind in "biuf" and (given.astype(np.int64) == given).all():
            return given.astype(np.int64)
    return None


def _is_plain_tensors(dataset: Any) -> bool:
    """Whether `index_select` gives what fetching and collating the rows would."""
    return getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__ and all(
        isinstance(tensor, torch.Tensor)
        and tensor.layout in (torch.strided, torch.sparse_coo)
        and not tensor.is_nested
        and not (tensor.ndim == 1 and tensor.dtype in (torch.uint16, torch.uint32, torch.uint64))  # it has no kernel
        for tensor in dataset.tensors
    )


def _check_indexable(dataset: Any, call: str, collates: bool) -> None:
    if isinstance(dataset, DataLoader):
        raise InputError(f"{call} returned a DataLoader. Return its dataset: the batches are made for you.")
    if not (hasattr(dataset, "__len__") and (hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__"))):
        raise InputError(
            f"{call} returned a {type(dataset).__name__}, which cannot be read by position. "
            "Return something with __len__ and __getitem__, or a torch.utils.data.IterableDataset."
        )
    is_by_name = isinstance(dataset, dict) and type(dataset).__getitem__ is dict.__getitem__ and 0 not in dataset
    if is_by_name and _are_columns(list(dataset.values())):
        raise InputError(f"{call} returned a dict. Return torch.utils.data.StackDataset(**it), or a list of examples.")
    is_sequence = type(dataset) in (list, tuple) and len(dataset) > 0
    if is_by_name or (is_sequence and not collates and all(isinstance(part, Dataset | DataLoader) for part in dataset)):
        raise InputError(
            f"{call} returned a {type(dataset).__name__} of datasets. Join them with torch.utils.data.ConcatDataset. "
            "To evaluate each by itself, return {name: dataset} for validation or test."
        )
    is_tensors = is_sequence and isinstance(dataset, tuple) and all(torch.is_tensor(part) for part in dataset)
    if is_tensors and len(dataset) <= _MAX_COLUMNS and _are_columns(dataset) and len(dataset[0]) > len(dataset):
        raise InputError(
            f"{call} returned a tuple of tensors, which would be {len(dataset)} examples. "
            "Return TensorDataset(*tensors), or a list of examples."
        )


def _are_columns(parts: Any) -> bool:
    """Whether these are equally long, and each holds one field of the examples, not whole examples."""
    with suppress(Exception):
        holds_examples = any(isinstance(part, Dataset) or isinstance(part[0], tuple | dict) for part in parts)
        return not holds_examples and len({len(part) for part in parts}) == 1
    return False
