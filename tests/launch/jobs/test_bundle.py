"""A bundle's digest, and unpacking one over an earlier submission's files."""

import io
import shutil
from contextlib import chdir

import pytest

from orchestrator.errors import InputError
from orchestrator.launch.jobs.bundle import unpack, unpack_here, write_bundle
from tests.support.submissions import Simulation


@pytest.fixture
def sim(tmp_path):
    return Simulation(tmp_path)


def test_a_later_submission_removes_what_is_gone_and_keeps_times_and_what_the_task_wrote(sim):
    sim.write({"pictures/cats/1.png": "a", "pictures/dogs/1.png": "b"})
    with sim.arrived("own.yaml") as bundle:
        unpack(bundle)
    sim.there("notes.txt").touch()
    shutil.rmtree(sim.project / "pictures/dogs")
    with sim.arrived("own.yaml") as bundle:
        unpack(bundle)
    assert [folder.name for folder in sim.there("pictures").iterdir()] == ["cats"]
    assert sim.there("notes.txt").exists()
    assert sim.there("rows.csv").stat().st_mtime_ns == (sim.project / "rows.csv").stat().st_mtime_ns


def test_a_later_submission_rewrites_only_what_changed_here(sim):
    with sim.arrived("own.yaml") as bundle:
        unpack(bundle)
    sim.there("rows.csv").write_text("the task's")
    sim.write({"numbers.txt": "4"})
    (sim.project / "rows.csv").touch()
    with sim.arrived("own.yaml") as bundle:
        unpack(bundle)
    assert (sim.there("rows.csv").read_text(), sim.there("numbers.txt").read_text()) == ("the task's", "4")


def test_a_submission_is_the_same_only_with_the_same_inputs_and_context(sim):
    def digest(context=None):
        upload = sim.pack("own.yaml", include=["extra.yaml"])
        return write_bundle(io.BytesIO(), sim.spec, upload.values, upload.files, context)

    sim.write({"extra.yaml": ""})
    digests = [digest(), digest(["HF_TOKEN"])]
    for name in ("numbers.txt", "extra.yaml", "nohup.out"):
        sim.write({name: "4"})
        digests.append(digest())
    assert len(set(digests)) == 4
    assert digests[-1] == digests[-2]


def test_a_worker_that_cannot_make_the_heads_folder_says_what_is_needed(sim, capsys):
    sim.home.write_text("a file")
    with sim.arrived("own.yaml", "output=s3://b/run") as bundle, chdir(bundle), pytest.raises(InputError):
        unpack_here()
    assert "every node" in capsys.readouterr().err
