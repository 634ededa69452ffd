"""Drawing from several sources by their weights."""

from collections import Counter

import numpy as np
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.mixture import Mixture, sources_of
from orchestrator.data.splits import locations_of
from orchestrator.errors import InputError


def mixture(sizes, weights=None):
    names = "abcd"[: len(sizes)]
    sources = [{"path": name, "weight": weights and weights[number]} for number, name in enumerate(names)]
    parts = {name: [(name, row) for row in range(size)] for name, size in zip(names, sizes, strict=True)}
    return Mixture(parts, DataConfig(train=sources))


def drawn(mixed, epochs, seed=0, shuffle=True):
    sampler = mixed.sampler(seed, shuffle)
    return [mixed[index] for epoch in range(epochs) for index in sampler.indices(epoch, 0, len(mixed))]


def test_each_source_is_the_section_with_its_one_location():
    data = DataConfig(train=[{"path": "x/web.jsonl", "weight": 7}, {"path": "b", "weight": 3}], test="t", target="y")
    assert sources_of(data) == {
        "web": DataConfig(train="x/web.jsonl", test="t", target="y"),
        "b": DataConfig(train="b", test="t", target="y"),
    }
    assert locations_of(data) == {"train:web": "x/web.jsonl", "train:b": "b", "test": "t"}
    assert sources_of(DataConfig(train="a")) == sources_of(DataConfig()) == {}


def test_a_mixture_is_its_parts_one_after_another_and_says_how_often_each_is_gone_through():
    mixed = mixture([2, 8], [3, 1])
    assert list(mixed) == [*mixed.parts["a"], *mixed.parts["b"]]
    assert mixed.fractions == {"a": 0.75, "b": 0.25}
    assert "75% from a (3.75 times through its 2 examples), 25% from b (0.312 times" in mixed.describe()
    with pytest.raises(InputError, match="b has no examples"):
        mixture([2, 0])


@pytest.mark.parametrize("weights", [[0.7, 0.2, 0.1], [1 / 3, 1e-2, 12.5]])
def test_every_stretch_has_the_shares_and_no_example_comes_again_before_all_of_its_source(weights):
    sizes = {"a": 5, "b": 40, "c": 13}
    examples = drawn(mixture(list(sizes.values()), weights), epochs=30)
    for (name, size), weight in zip(sizes.items(), weights, strict=True):
        so_far = np.cumsum([source == name for source, _ in examples])
        assert abs(so_far - np.arange(1, len(examples) + 1) * weight / sum(weights)).max() < 2
        rows = [row for source, row in examples if source == name]
        passes = [rows[start : start + size] for start in range(0, len(rows), size)]
        assert all(len(set(one)) == len(one) for one in passes)
        assert len(passes) < 2 or len(set(map(tuple, passes[:-1]))) > 1


def test_without_weights_each_epoch_has_every_example_once():
    mixed = mixture([5, 40, 13])
    examples = drawn(mixed, epochs=3)
    assert [Counter(examples[start : start + 58]) for start in (0, 58, 116)] == [Counter(mixed)] * 3
    assert examples != drawn(mixed, epochs=3, seed=1)


def test_without_shuffling_each_source_keeps_its_order():
    examples = drawn(mixture([2, 4], [1, 1]), epochs=2, shuffle=False)
    assert "".join(f"{name}{row}" for name, row in examples) == "b0a0b1a1b2a0b3a1b0a0b1a1"


def test_any_position_of_huge_sources_is_found_by_itself():
    data = DataConfig(train=[{"path": "a", "weight": 1 / 3}, {"path": "b", "weight": 2 / 3}])
    mixed = Mixture({"a": range(10**12), "b": range(10**11)}, data)
    start = len(mixed) - 300
    indices = mixed.sampler(0, shuffle=True).indices(5, start, start + 300)
    assert len(set(indices)) == 300 and indices.max() < len(mixed)
    assert abs((indices < 10**12).sum() - 100) <= 1
    chosen = np.array([299, 7, 100])
    assert list(mixed.sampler(0, shuffle=True).indices_at(5, start + chosen)) == list(indices[chosen])
