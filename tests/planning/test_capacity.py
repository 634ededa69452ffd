import pytest

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.planning.devices import Capacity, Devices, Nodes, choose_on_cluster

HEAD = {"CPU": 4}
A100S, T4S = {"CPU": 16, "GPU": 4, "accelerator_type:A100": 1}, {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1}
CLUSTER = Capacity(now=[Nodes(HEAD), Nodes(A100S)], at_most=[Nodes(HEAD), Nodes(A100S, 2), Nodes(T4S, 3)])


def choose(**resources):
    return choose_on_cluster(ResourcesConfig(**resources), CLUSTER, "the cluster")


def test_automatic_workers_are_the_gpus_that_it_has_now():
    assert choose() == Devices(4, "cuda")


@pytest.mark.parametrize(
    ("resources", "most"),
    [
        ({}, 11),
        ({"gpus": "none"}, 48),
        ({"accelerator": "T4"}, 3),
        ({"cpus_per_worker": 8}, 4),
        ({"placement": "strict_pack"}, 4),
        ({"placement": "strict_spread"}, 5),
    ],
)
def test_a_cluster_is_judged_by_what_its_autoscaler_may_add(resources, most):
    assert choose(workers=most, **resources).workers == most
    with pytest.raises(InputError, match=f"{most + 1} workers need .* at most {most}"):
        choose(workers=most + 1, **resources)


def test_a_range_is_planned_for_all_that_the_cluster_can_hold_and_must_fit_at_its_smallest():
    assert choose(workers={"min": 1, "max": 99}).workers == 11
    with pytest.raises(InputError, match=r"12 workers need .* at most 11"):
        choose(workers={"min": 12, "max": 99})


def test_a_type_of_gpu_that_it_lacks_is_refused_with_those_it_has():
    with pytest.raises(InputError, match=r"has no a100, only A100, T4. Did you mean A100\?"):
        choose(accelerator="a100")
