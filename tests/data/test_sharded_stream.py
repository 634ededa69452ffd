import errno
import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from orchestrator import InputError, ShardedStream
from orchestrator.data import shard_reader
from orchestrator.data.shard_reader import ShardReader, count_rows, unpack
from orchestrator.data.shard_source import ShardSource
from tests.support.streamed import interleaved


def numbered(sizes, **options):
    return ShardedStream(range(len(sizes)), lambda shard: [(shard, row) for row in range(sizes[shard])], **options)


def test_plain_iteration_takes_the_shards_in_order_or_in_turn():
    assert list(ShardedStream(["ab", "", "cde"], iter)) == list("abcde")
    assert list(ShardedStream(["ab", "cdef", "", "gh"], iter, lanes=2)) == list("acbdefgh")
    assert [batch.tolist() for batch in DataLoader(ShardedStream([2, 3], range), 4)] == [[0, 1, 0, 1], [2]]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=9), st.integers(1, 11))
def test_a_pass_interleaves_its_order_of_shards_and_has_each_example_once(sizes, lanes):
    order = [shard for shard, _ in numbered([1] * len(sizes)).as_trained(seed=3, epoch=1)]
    assert sorted(order) == list(range(len(sizes)))
    expected = interleaved([[(shard, row) for row in range(sizes[shard])] for shard in order], lanes)
    assert list(numbered(sizes, lanes=lanes).as_trained(seed=3, epoch=1)) == list(expected)


def test_each_seed_and_pass_has_an_order_of_its_own_that_never_changes():
    orders = {key: [shard for shard, _ in numbered([1] * 8).as_trained(*key)] for key in [(0, 0), (0, 1), (1, 0)]}
    # A stored place in a stream depends on these.
    assert orders == {
        (0, 0): [2, 6, 4, 0, 1, 5, 3, 7],
        (0, 1): [3, 2, 7, 6, 1, 5, 0, 4],
        (1, 0): [3, 6, 7, 4, 1, 5, 0, 2],
    }


@pytest.mark.parametrize(("shards", "lanes"), [(31, 1), (64, 4), (2000, 64)])
def test_there_is_a_lane_for_each_16_shards_up_to_64(shards, lanes):
    rows = (row for _, row in numbered([2] * shards).as_trained())
    assert next(place for place, row in enumerate(rows) if row) == lanes


def test_each_shard_has_generators_of_its_own():
    def read(shard):
        if shard == "seeded":
            torch.manual_seed(5)
        for _ in range(3):
            yield shard, torch.rand(1).item(), np.random.rand(), random.random()

    def drawn(lanes, epoch=0):
        return sorted(ShardedStream(["a", "b", "seeded"], read, lanes=lanes).as_trained(0, epoch))

    assert drawn(1) == drawn(3)
    assert len({value for row in drawn(1) + drawn(1, epoch=1) for value in row[2:]}) == 36
    torch.manual_seed(5)
    assert [row[1] for row in drawn(3)[6:]] == sorted(torch.rand(1).item() for _ in range(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_row_of_a_large_tensor_is_packed_without_the_rest(dtype):
    table = torch.arange(200_000).reshape(-1, 4).to(dtype)
    (packed,) = ShardReader(ShardSource(ShardedStream([table], iter)), 0, 0).read(7, 1).rows
    assert len(packed) < 1000
    torch.testing.assert_close(unpack(packed), table[7], rtol=0, atol=0)


@pytest.mark.parametrize(("code", "openings"), [(errno.ECONNRESET, 3), (errno.EACCES, 1)])
def test_a_shard_whose_connection_drops_is_opened_again_while_that_gets_further(code, openings):
    failures, calls = [0, 4, 4], []

    def read(shard):
        calls.append(shard)
        yield from range(failures[len(calls) - 1])
        raise OSError(code, "lost")

    rows = []
    with pytest.raises(InputError, match=rf"row {failures[openings - 1]} .*shard a .*test_sharded_stream.py:\d+.*lost"):
        rows.extend(ShardedStream(["a"], read).as_trained())
    assert (rows, len(calls)) == (list(range(failures[openings - 1])), openings)


@pytest.mark.parametrize(
    ("shards", "read", "options", "words"),
    [
        ("data/*.tar", iter, {}, "pattern is not expanded"),
        ({"a", "b"}, iter, {}, "sorted"),
        ([], iter, {}, "no shards"),
        (["a"], iter("a"), {}, "needs a function"),
        (["a"], iter, {"lanes": 0}, "lanes must be"),
        (["a"], iter, {"lengths": 1}, "each of the 1 shards"),
        (["ab"], iter, {"lengths": [3]}, "shard ab does not have the 3 .* but 2"),
        (["ab"], iter, {"lengths": np.array([1])}, "but more"),
        (["ab"], iter, {"lengths": [0]}, "but more"),
        (["a"], print, {}, "must yield"),
        (["a"], lambda _: {"x": [1]}, {}, "must yield"),
        (["a"], lambda _: [1, memoryview(b"")], {}, "row 1 .* cannot be sent"),
        (["https://host/a.tar?signature=1"], int, {}, "shard https://host/a.tar of"),
    ],
)
def test_what_would_be_misread_is_refused(shards, read, options, words):
    with pytest.raises(InputError, match=words):
        list(ShardedStream(shards, read, **options).as_trained())


def test_a_subclass_whose_iteration_would_be_passed_over_is_refused():
    class Filtered(ShardedStream):
        def __iter__(self):
            return filter(None, super().__iter__())

    with pytest.raises(InputError, match="Filtered has its own __iter__"):
        Filtered([3], range)


def test_shards_are_known_by_their_names_within_their_folder():
    def digests(*shards):
        return ShardSource(ShardedStream(shards, iter)).digests()

    here, moved = digests(Path("/a/1"), Path("/a/2")), digests("s3://b/1", "s3://b/2")
    assert (here["names"] == moved["names"], here["folder"] == moved["folder"]) == (True, False)
    assert here["names"] != digests("/a/2", "/a/1")["names"]
    one, other = io.BytesIO(), io.BytesIO()
    assert digests(one) == digests(other)


def test_a_stream_that_is_too_long_to_count_is_refused(monkeypatch):
    monkeypatch.setattr(shard_reader, "MAX_COUNTED", 200)
    assert count_rows(ShardSource(numbered([64, 0, 136]))) == [64, 0, 136]
    with pytest.raises(InputError, match=r"past 200 .*lengths.*in steps"):
        count_rows(ShardSource(numbered([64, 137])))
