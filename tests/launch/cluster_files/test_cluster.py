from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.launch.cluster_files.cluster import Cluster, NodeType, fit_on

HEAD = NodeType("head", "", {"CPU": 0}, 1, 1, is_head=True)
SMALL = NodeType("small", "", {"CPU": 8, "GPU": 1, "accelerator_type:L4": 1}, 0, 4)
LARGE = NodeType("large", "", {"CPU": 32, "GPU": 8, "accelerator_type:A100": 1}, 0, 2)
MIXED = Cluster("mixed", "aws", [HEAD, SMALL, LARGE], max_worker_nodes=4)


def placed(cluster=MIXED, **resources):
    fit = fit_on(cluster, ResourcesConfig(**resources), "file.yaml")
    return fit.devices.workers, {one.node_type.name: one.nodes for one in fit.used}


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({"workers": 1}, (1, {"small": 1})),
        ({"workers": 9}, (9, {"large": 1, "small": 1})),
        ({"workers": 18}, (18, {"large": 2, "small": 2})),
        ({"workers": 3, "accelerator": "L4"}, (3, {"small": 3})),
        ({"workers": 8, "cpus_per_worker": 8}, (8, {"large": 2})),
        ({"workers": 4, "placement": "strict_spread"}, (4, {"small": 4})),
        ({"workers": 2, "placement": "strict_pack"}, (2, {"large": 1})),
        ({"workers": {"min": 2, "max": 100}}, (18, {"large": 2, "small": 2})),
        ({"workers": 40, "gpus": "none"}, (40, {"large": 1, "small": 1})),
    ],
)
def test_the_workers_go_on_the_fewest_and_smallest_nodes_that_meet_their_needs(resources, expected):
    assert placed(**resources) == expected


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"workers": 19}, "19 workers .* file.yaml .* at most 18"),
        ({"workers": {"min": 5, "max": 8}, "accelerator": "L4"}, "5 workers .* at most 4"),
        ({"workers": 9, "placement": "strict_pack"}, "one node.* at most 8"),
        ({"workers": 5, "placement": "strict_spread"}, "at most 4"),
        ({"workers": 1, "cpus_per_worker": 33}, "at most 0"),
        ({"workers": 1, "accelerator": "H100"}, "no H100.* A100, L4"),
    ],
)
def test_what_can_never_fit_is_refused_with_both_numbers(resources, message):
    with pytest.raises(InputError, match=message):
        placed(**resources)


def test_nodes_that_are_up_anyway_are_used_first_and_all_of_them_to_spread():
    cluster = Cluster("own", "local", [HEAD, NodeType("four", "", {"CPU": 8, "GPU": 4}, 3, 3), SMALL])
    assert placed(cluster, workers=1) == (1, {"four": 1})
    assert placed(cluster, workers=4, placement="spread") == (4, {"four": 3})
    assert placed(cluster) == (12, {"four": 3})


@settings(max_examples=60)
@given(
    kinds=st.lists(st.tuples(st.integers(1, 8), st.integers(1, 3)), min_size=1, max_size=3),
    limit=st.integers(1, 6),
    workers=st.integers(1, 30),
)
def test_it_finds_as_few_nodes_as_trying_every_choice_does(kinds, limit, workers):
    types = [NodeType(str(n), "", {"CPU": 8, "GPU": gpus}, 0, maximum) for n, (gpus, maximum) in enumerate(kinds)]
    enough = [
        sum(counts)
        for counts in product(*(range(maximum + 1) for _, maximum in kinds))
        if sum(counts) <= limit and sum(count * gpus for count, (gpus, _) in zip(counts, kinds, strict=True)) >= workers
    ]
    cluster = Cluster("any", "aws", [HEAD, *types], limit)
    if enough:
        assert sum(placed(cluster, workers=workers)[1].values()) == min(enough)
    else:
        with pytest.raises(InputError, match="can hold at most"):
            placed(cluster, workers=workers)
