"""Each private name of Ray is there, and the absence of one switches its feature off or is refused by name."""

import inspect
from pathlib import Path

import pytest
import ray
from ray.job_submission import JobSubmissionClient
from ray.train.torch import TorchTrainer

from orchestrator import InputError
from orchestrator.launch.ray_backend import compat


@pytest.mark.parametrize("name", compat.NAMES)
def test_the_installed_ray_has_the_name(name):
    assert compat.find(name) is not None


@pytest.mark.parametrize("option", compat.private_init_options(Path(), None, None))
def test_ray_init_reads_the_option(option):
    assert f'"{option}"' in inspect.getsource(ray.init)


def test_the_jobs_client_keeps_the_servers_version():
    assert any("self._server_ray_version" in inspect.getsource(kind) for kind in JobSubmissionClient.__mro__[:-1])


@pytest.mark.parametrize(
    ("name", "feature", "without"),
    [
        ("visible accelerators", compat.can_fork_workers, False),
        ("accelerators at import", compat.can_fork_workers, False),
        ("shared actor", compat.start_shared_actor, False),
        ("free resources", compat.free_resources, None),
        ("draining nodes", compat.draining_nodes, set()),
        ("startup timeout", lambda: compat.is_error(TimeoutError(), "startup timeout"), False),
    ],
)
def test_what_only_speeds_up_or_diagnoses_is_off_without_its_name(monkeypatch, name, feature, without):
    monkeypatch.setitem(compat.NAMES, name, "ray._renamed:name")
    assert feature() == without


def test_what_a_command_needs_is_refused_with_rays_version_and_the_name(monkeypatch):
    monkeypatch.setitem(compat.NAMES, "quantity", "ray:_renamed")
    with pytest.raises(InputError, match=f"{ray.__version__}.*ray:_renamed"):
        compat.parse_quantity("1Gi")


def test_a_trainer_leaves_out_the_cleaner_and_no_other_callback():
    trainer = TorchTrainer(lambda: None)
    before = [type(one).__name__ for one in trainer._create_default_callbacks()]
    compat.leave_out_cleaner(trainer)
    before.remove("PlacementGroupCleanerCallback")
    assert [type(one).__name__ for one in trainer._create_default_callbacks()] == before
