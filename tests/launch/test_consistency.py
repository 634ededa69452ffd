import errno
import os
import shutil
import socket
from dataclasses import replace

import pytest

from orchestrator import InputError
from orchestrator.config.loading import load_config
from orchestrator.data import files
from orchestrator.launch import consistency
from orchestrator.launch.consistency import check_fingerprint, driver_fingerprint, write_marker
from orchestrator.launch.worker_setup import fetch_code, load_job_task
from orchestrator.planning.task_info import inspect_task, load_new_task
from orchestrator.storage import retry
from orchestrator.storage.buckets import borrow_credentials, credentials_to_lend
from orchestrator.store.run_folder import RunFolder
from orchestrator.tasks.loading import LoadedTask
from tests.support.runs import DIGITS, ROOT, TOYS, job_for, toy

FROM_A_FILE = """
from pathlib import Path
from torch.utils.data import TensorDataset
from tests.support.toys import Points, points

class FromAFile(Points):
    def dataset(self, split):
        return TensorDataset(*points(9, seed=int(Path(__file__).with_name("seed.txt").read_text())))
"""


@pytest.fixture
def seen(tmp_path):
    """A config, and the driver's view of it."""
    (tmp_path / "data").mkdir()
    for name in "ab":
        shutil.copy(DIGITS.with_name("digits.csv"), tmp_path / f"data/{name}.csv")
    config, _ = load_config(DIGITS, [f"data.train={tmp_path}/data", f"output={tmp_path}/run"])
    with write_marker(RunFolder(config.output)) as marker:
        yield config, driver_fingerprint(config, {}, marker)


def test_a_copy_of_the_data_passes_whatever_its_times_and_the_notes_beside_it(seen, tmp_path):
    os.utime(tmp_path / "data/a.csv", (1, 1))
    (tmp_path / "data/notes.md").write_text("only here")
    check_fingerprint(*seen)


def change_one_digit(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"0", len(data) // 2)] = ord("1")
    file.write_bytes(data)


@pytest.mark.parametrize("change", [change_one_digit, os.unlink, lambda file: shutil.rmtree(file.parent)])
def test_a_host_with_other_data_is_named(seen, tmp_path, change):
    change(tmp_path / "data/b.csv")
    with pytest.raises(InputError, match=f"data.train: {socket.gethostname()} does not see the {tmp_path}/data"):
        check_fingerprint(*seen)


def test_images_may_have_any_name_and_other_files_beside_them(tmp_path):
    project = shutil.copytree(ROOT / "tests/store/formats/1/pictures", tmp_path / "pictures")
    image = next(project.glob("*/*.png"))
    shutil.copy(image, image.with_name(os.fsdecode(b"caf\xe9.png")))
    config, _ = load_config(ROOT / "tests/store/formats/1/images.yaml", [f"data.train={project}"])
    (marker := tmp_path / "mark").touch()
    fingerprint = driver_fingerprint(config, {}, marker)
    (project / "download-log.txt").write_text("only here")
    check_fingerprint(config, fingerprint)
    consistency._found_same.clear()
    image.unlink()
    with pytest.raises(InputError, match="the files there differ"):
        check_fingerprint(config, fingerprint)


def test_an_outage_of_the_data_is_waited_out_and_not_blamed_on_the_host(seen, monkeypatch):
    def out(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(files, "parse_data_location", out)
    with monkeypatch.context() as patch, pytest.raises(retry.StorageFailure, match="same command resumes"):
        patch.setattr(retry, "RETRY_SECONDS", 0)
        check_fingerprint(*seen)
    monkeypatch.setattr(retry.time, "sleep", lambda _: monkeypatch.undo())
    check_fingerprint(*seen)


def test_another_folder_of_the_same_name_is_not_taken_for_the_output(seen, tmp_path, monkeypatch):
    monkeypatch.setattr(consistency, "MARKER_SECONDS", 0)
    (tmp_path / "run").rename(tmp_path / "the-drivers")
    (tmp_path / "run").mkdir()
    with pytest.raises(InputError, match=f"output: {socket.gethostname()} does not see the {tmp_path}/run"):
        check_fingerprint(*seen)


def test_a_host_with_an_older_checkout_runs_the_drivers_code_beside_its_own_files(tmp_path):
    values = toy("Points", tmp_path / "run")
    values["task"]["name"] = f"{shutil.copy(TOYS, tmp_path)}:Points"
    job = job_for(values, 1)
    code = inspect_task(load_new_task(job.config), job.config).code
    job = replace(job, fingerprint=driver_fingerprint(job.config, code, tmp_path))
    fetch_code(job)
    assert tmp_path in job.folders

    (tmp_path / "toys.py").write_text(TOYS.read_text().replace("Tanh", "ReLU"))
    (tmp_path / "vocabulary.txt").write_text("beside it")
    fetch_code(job)
    assert "Tanh" in repr(LoadedTask(job.config, job.folders).model())
    assert (job.folders[0] / "vocabulary.txt").read_text() == "beside it"


def test_a_host_on_which_an_own_task_reads_other_examples_is_named(tmp_path):
    (tmp_path / "task.py").write_text(FROM_A_FILE)
    (tmp_path / "seed.txt").write_text("1")
    job = job_for(toy("Points", tmp_path / "run") | {"task": {"name": f"{tmp_path}/task.py:FromAFile"}}, 1)
    job = replace(job, fingerprint=replace(driver_fingerprint(job.config, {}, tmp_path), host="the-driver"))
    load_job_task(job)
    (tmp_path / "seed.txt").write_text("2")
    with pytest.raises(InputError, match=f"train split is not on {socket.gethostname()} what it is on the-driver"):
        load_job_task(job)


def test_a_node_takes_the_drivers_endpoint_and_keys_only_where_it_has_none(tmp_path, monkeypatch):
    def on_a_node(**own):
        monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "node"), **own})
        borrow_credentials(lent)
        return {name: value for name, value in os.environ.items() if name != "HOME"}

    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "[lab]\naws_access_key_id=a\naws_secret_access_key=b%\naws_session_token=c"
    )
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "AWS_PROFILE": "lab", "AWS_ENDPOINT_URL_S3": "ours"})
    lent, keys = (
        credentials_to_lend(),
        {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b%", "AWS_SESSION_TOKEN": "c"},
    )
    assert on_a_node() == keys | {"AWS_ENDPOINT_URL_S3": "ours"}
    assert on_a_node(AWS_ENDPOINT_URL="its own") == keys | {"AWS_ENDPOINT_URL": "its own"}
    own = {"AWS_ACCESS_KEY_ID": "x", "AWS_SECRET_ACCESS_KEY": "y"}
    assert on_a_node(**own) == own | {"AWS_ENDPOINT_URL_S3": "ours"}
