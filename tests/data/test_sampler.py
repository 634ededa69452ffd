from collections import Counter
from itertools import permutations

import numpy as np
import pytest
from scipy.stats import chisquare

from orchestrator.data.sampler import make_sampler


@pytest.mark.parametrize("size", [1, 2, 1000, 65_536, 65_537, 300_000])
def test_an_epoch_has_every_example_once_however_it_is_cut(size):
    order = make_sampler(size, seed=1, shuffle=True)
    whole = order.indices(0, 0, size)
    pieces = [order.indices(0, start, min(start + 9999, size)) for start in range(0, size, 9999)]
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(np.concatenate(pieces), whole)


def test_every_order_of_a_small_split_is_as_likely():
    seen = Counter(tuple(make_sampler(4, 0, True).indices(epoch, 0, 4).tolist()) for epoch in range(4800))
    assert chisquare([seen[order] for order in permutations(range(4))]).pvalue > 0.001


@pytest.mark.parametrize(("epoch", "seed"), [(0, 0), (1, 0), (0, 1)])
def test_a_trillion_examples_are_mixed_evenly_without_being_listed(epoch, seed):
    first = make_sampler(10**12, seed, True).indices(epoch, 0, 50_000)
    assert chisquare(np.bincount(first // 10**10, minlength=100)).pvalue > 0.001
    assert abs(np.corrcoef(first[:-1], first[1:])[0, 1]) < 0.02


def test_the_order_that_stored_runs_rely_on_never_changes():
    assert make_sampler(8, 0, True).indices(0, 0, 8).tolist() == [2, 0, 1, 4, 6, 3, 5, 7]
    assert make_sampler(8, 0, True).indices(1, 0, 8).tolist() == [7, 6, 2, 0, 1, 5, 3, 4]
    assert make_sampler(10**9, 7, True).indices(2, 10**8, 10**8 + 3).tolist() == [318508018, 672109244, 519410536]


def test_weighted_draws_follow_the_weights_and_never_change():
    weights = np.tile([0.0, 1, 2, 5], 10_000)
    first, second = (make_sampler(40_000, 0, False, weights).indices(epoch, 0, 40_000) for epoch in (0, 1))
    counts, expected = np.bincount(first % 4), np.array([0, 1, 2, 5]) * 5000
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all() and (first == second).mean() < 0.001
    assert first[:4].tolist() == [16419, 38851, 24179, 36543]
