"""Every YAML file in cluster/, against Ray's own reading of it."""

import json
import re
import socket

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from orchestrator.commands.cluster import check
from tests.launch.cluster_files.editing import CLUSTER
from tests.support.runs import ROOT

FILES = sorted(str(path.relative_to(CLUSTER)) for path in CLUSTER.rglob("*.y*ml"))
MAX_NODES_AND_GPUS = {
    "aws.yaml": (3, 8),
    "aws-spot.yaml": (5, 16),
    "gcp.yaml": (3, 8),
    "on-premises.yaml": (3, 12),
    "kuberay/ray-cluster.yaml": (3, 8),
    "kuberay/ray-job.yaml": (3, 8),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_valid_offline_with_no_warning_and_is_in_the_manual(name, monkeypatch, capfd):
    monkeypatch.setattr(socket.socket, "__init__", lambda *_, **__: pytest.fail("It opened a socket."))
    _, found = check(CLUSTER / name)
    assert (found["max_nodes"], found["max_gpus"]) == MAX_NODES_AND_GPUS[name]
    assert found["warnings"] == []
    assert capfd.readouterr() == ("", "")
    assert f"cluster/{name}" in (ROOT / "docs/clusters.md").read_text()


@pytest.mark.parametrize("name", FILES)
def test_ray_accepts_it_and_it_asks_for_a_token(name):
    values = yaml.safe_load((CLUSTER / name).read_text())
    if "kind" in values:
        spec = values["spec"].get("rayClusterSpec", values["spec"])
        config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "x", "namespace": "y"}, "spec": spec})
        assert config["available_node_types"]["gpu"]["resources"]["GPU"] == 4
        assert spec["authOptions"] == {"mode": "token"}
    else:
        validate_config(config := prepare_config(values))
        assert config["auth_mode"] == "token"
        assert not re.search(r"0\.0\.0\.0|ray stop|ray-wheels", json.dumps(config))


@pytest.mark.parametrize("name", [*FILES, "kuberay/Dockerfile"])
def test_it_installs_this_checkout_with_the_versions_that_are_tested(name):
    text = (CLUSTER / name).read_text()
    [tested] = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert set(re.findall(r'(?:rayproject/ray:|rayVersion: ")([^-"\n]*)', text)) <= {tested}
    for install in re.findall(r"^[^#\n]*pip install (.*)", text, re.MULTILINE):
        assert re.search(r'--constraint \S+/constraints\.txt "\S+/source\[|^[\w-]+==[\d.]+$', install)
