"""Two hosts that share nothing but a real S3 server, for which only the driver has the keys."""

import json
import os
import shutil
import signal
import socket
from contextlib import ExitStack, closing
from functools import partial

import pytest
import torch

from tests.support import plain
from tests.support.clusters import Cluster
from tests.support.object_store import SECRET, ObjectStore
from tests.support.runs import TOYS, column, result, resumed_at, toy, weights, written
from tests.support.second_host import HERE, NAME, THERE, SecondHost

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]

STEPS = 40
STOPPING = """
import os, signal
from toys import Sentences

class Stopping(Sentences):
    def after_step(self, model, step):
        if step == 12:
            os.kill(os.getpid(), signal.SIGINT)
"""


@pytest.fixture
def hosts(tmp_path):
    with ExitStack() as stack:
        second = stack.enter_context(closing(SecondHost(hidden=tmp_path)))
        s3 = stack.enter_context(closing(ObjectStore(HERE)))
        unset = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", *(name for name in os.environ if name.startswith("AWS_"))]
        variables = dict.fromkeys(unset) | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        cluster = stack.enter_context(Cluster(variables))
        cluster.start_head(f"--node-ip-address={HERE}", cpus=1, host=HERE)
        cluster.add_node(f"--node-ip-address={THERE}", cpus=1, prefix=second.prefix)
        yield second, s3, cluster


def test_they_resume_a_run_to_a_plain_loops_weights_and_refuse_a_folder(hosts, command, tmp_path):
    second, s3, cluster = hosts
    start = partial(command, "run", environment=cluster.environment | s3.environment)
    shutil.copy(TOYS, tmp_path)
    (tmp_path / "stopping.py").write_text(STOPPING)
    config = toy(
        "Stopping",
        output := s3.new_prefix(),
        training={"duration": f"{STEPS} steps"},
        optimizer={"name": "adam", "lr": 0.01},
    )
    config["task"]["name"] = "stopping.py:Stopping"
    path = written(config, tmp_path / "config.yaml")
    on_both = ["resources.workers=2", f"resources.address={cluster.address}"]
    assert second.run("test", "-e", path) == 1

    start(path, "--in-process").finish(128 + signal.SIGINT)
    stopped = json.loads(s3.read(f"{output}/result.json"))["steps"]
    assert 12 <= stopped < STEPS

    again = start(path, *on_both, "--verbose").finish(0)
    assert resumed_at(again.stdout) == [stopped]
    assert f"host {NAME}," in again.stdout and f"host {socket.gethostname()}," in again.stdout
    run = s3.download(output, tmp_path / "downloaded")
    expected, losses = plain.train_sentences(37, 8, STEPS, partial(torch.optim.Adam, lr=0.01))
    assert plain.largest_difference(weights(run), expected) < 1e-12
    assert column(run, "train_loss") == pytest.approx(losses, abs=1e-12)
    assert (result(run)["output"], (run / "train.log").read_text().count("Training on ")) == (output, 2)
    rays_logs = [file.read_bytes() for file in cluster.scratch.glob("session_latest/logs/**/*") if file.is_file()]
    assert rays_logs and not any(SECRET.encode() in data for data in (*s3.files(output).values(), *rays_logs))

    folder = tmp_path / "same-name"
    assert second.run("mkdir", "-p", folder) == 0
    refused = start(path, *on_both, f"output={folder}").finish(2)
    assert all(part in refused.stderr for part in ("output:", NAME, str(folder), socket.gethostname()))
    assert "Training on" not in refused.stdout
