import orchestrator
from orchestrator.commands.report import report
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath
from tests.support.events import in_tensorboard, near
from tests.support.object_store import SECRET
from tests.support.runs import ROOT, column, toy


def test_a_run_in_a_bucket_gets_its_page_there_also_while_it_runs(s3, tmp_path):
    run = s3.upload(ROOT / "tests/store/formats/1/own", f"{s3.new_prefix()}/first")
    assert str(report([run])) == f"{run}/report.html"
    page = s3.read(f"{run}/report.html").decode()
    assert "<h1>first</h1>" in page and 'class="badge interrupted"' in page and SECRET not in page
    s3.client.delete_file(f"{run}/result.json".removeprefix("s3://"))
    with lock_folder(StoragePath.of(run), print):
        assert 'class="badge running"' in report([run], tmp_path / "live.html").read_text()
    report([run])
    assert b'class="badge unfinished"' in s3.read(f"{run}/report.html")


def test_a_run_in_a_bucket_has_its_events_there_and_sends_them_once(tmp_path, s3, capsys):
    config = toy("Points", uri := s3.new_prefix(), tracking={"trackers": "tensorboard", "wait_seconds": 200})
    for _ in range(2):
        orchestrator.run(config, in_process=True)
    s3.download(uri, copy := tmp_path / "copy")
    expected = zip(range(1, 7), column(copy, "train_loss"), strict=True)
    assert in_tensorboard(copy / "tracking/tensorboard", "train_loss") == near(expected)
    assert (copy / "environment.json").exists() and "Sending" not in capsys.readouterr().out
