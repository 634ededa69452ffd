"""The command. What the page shows is tested in a browser, in tests/reporting/page."""

import json
import os
import re
import shutil

import pytest
from click.testing import CliRunner

import orchestrator
from orchestrator.cli.results import report
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath
from tests.support.runs import ROOT


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/store/formats/1", tmp_path / "project"))
    return tmp_path / "project"


def invoke(*arguments, status=0):
    done = CliRunner().invoke(report, arguments)
    assert done.exit_code == status, (done.output, done.exception)
    return done


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_it_writes_one_file_in_the_first_folder_without_torch_ray_or_matplotlib(command, project):
    before = files(project)
    done = command("report", "project/own", "project/space", "--json", environment={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.finish().stdout) == {"format_version": 1, "report": str(project / "own/report.html")}
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "jinja2" in imported and not imported & {"torch", "ray", "matplotlib"}
    after = files(project)
    assert after.pop(project / "own/report.html").startswith(b"<!doctype html>")
    assert after == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["own", "nowhere"], "nowhere does not exist."),
        (["."], "{project}/huggingface?"),
        (["own/metrics.jsonl"], "Did you mean {project}/own?"),
        (["own", "--out", "own/metrics.jsonl"], "--out: {project}/own/metrics.jsonl"),
        (["own", "--out", "own.yaml/page.html"], "Cannot write {project}/own.yaml/page.html"),
        (["s3://me:my-password@bucket/run"], "credentials"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(project, arguments, message):
    before = files(project)
    assert message.format(project=project) in invoke(*arguments, status=2).stderr
    assert files(project) == before


def test_only_its_own_page_is_replaced_unasked(project):
    invoke("own")
    invoke("own", "tabular")
    assert "<h1>2 runs</h1>" in (project / "own/report.html").read_text()
    (project / "own/report.html").write_text("what the task wrote")
    assert "--out" in invoke("own", status=2).stderr
    invoke("own", "--out", "pages/new/own.html")
    assert (project / "own/report.html").read_text() == "what the task wrote"
    assert "<h1>own</h1>" in (project / "pages/new/own.html").read_text()


def test_a_run_that_is_not_yet_recorded_is_told_from_a_wrong_folder(project):
    with lock_folder(StoragePath.of(project / "new"), print):
        assert "is still being prepared" in invoke("new", status=2).stderr


def test_a_folder_whose_name_is_not_utf_8_has_a_page(project):
    (project / "own").rename(name := os.fsdecode(b"caf\xe9"))
    invoke(name)
    assert "<h1>caf?</h1>" in (project / name / "report.html").read_text()


def test_a_page_is_in_the_way_of_no_run(project, capsys):
    invoke("own")
    invoke("sizes")
    assert orchestrator.run("own.yaml", in_process=True).is_finished
    assert "at step 5." in capsys.readouterr().out
    assert orchestrator.run("own.yaml", in_process=True, restart=True).is_finished
    assert orchestrator.run("own.yaml", ["output=sizes"], in_process=True).is_finished
    invoke("sizes")
    page = (project / "sizes/report.html").read_text()
    assert '<section class="search">' in page and "<h2>Run sizes</h2>" in page
