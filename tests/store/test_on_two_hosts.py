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
GATED = """
import os, time
from toys import Sentences

class Gated(Sentences):
    def after_step(self, model, step):
        while step == 12 and os.path.exists({gate!r}):
            open({gate!r} + ".met", "w").close()
            time.sleep(0.05)
        time.sleep(0.1 * (step > 12 and os.path.exists({gate!r} + ".met")))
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


def test_they_train_stop_and_resume_to_a_plain_loops_weights_and_refuse_a_folder(hosts, command, tmp_path):
    (second, s3, cluster), gate = hosts, tmp_path / "gate"
    start = partial(command, "run", environment=cluster.environment | s3.environment)
    shutil.copy(TOYS, tmp_path)
    (tmp_path / "gated.py").write_text(GATED.format(gate=str(gate)))
    config = toy(
        "Gated",
        output := s3.new_prefix(),
        training={"duration": f"{STEPS} steps"},
        optimizer={"name": "adam", "lr": 0.01},
        resources={"workers": 2, "address": cluster.address},
    )
    config["task"]["name"] = "gated.py:Gated"
    path = written(config, tmp_path / "config.yaml")
    assert second.run("test", "-e", path) == 1

    gate.touch()
    first = start(path)
    first.wait_until((tmp_path / "gate.met").exists)
    first.wait_until(lambda: all(s3.files(output).get(name) for name in ("metrics.jsonl", "train.log")))
    first.press_ctrl_c()
    first.wait_until(lambda: "Stopping" in first.stdout)
    gate.unlink()
    first.finish(128 + signal.SIGINT)
    assert f"host {NAME}," in first.stdout and f"host {socket.gethostname()}," in first.stdout
    stopped = json.loads(s3.read(f"{output}/result.json"))["steps"]
    assert 12 <= stopped < STEPS

    again = start(path).finish(0)
    assert resumed_at(again.stdout) == [stopped]
    run = s3.download(output, tmp_path / "downloaded")
    expected, losses = plain.train_sentences(37, 8, STEPS, partial(torch.optim.Adam, lr=0.01))
    assert plain.largest_difference(weights(run), expected) < 1e-12
    assert column(run, "train_loss") == pytest.approx(losses, abs=1e-12)
    assert (result(run)["output"], (run / "train.log").read_text().count("Training on 2 devices")) == (output, 2)
    rays_logs = [file.read_bytes() for file in cluster.scratch.glob("session_latest/logs/**/*") if file.is_file()]
    assert rays_logs and not any(SECRET.encode() in data for data in (*s3.files(output).values(), *rays_logs))

    folder = tmp_path / "same-name"
    assert second.run("mkdir", "-p", folder) == 0
    refused = start(path, f"output={folder}").finish(2)
    assert all(part in refused.stderr for part in ("output:", NAME, str(folder), socket.gethostname()))
    assert "Training on" not in refused.stdout
