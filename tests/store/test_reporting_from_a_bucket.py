from orchestrator.commands.report import report
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath
from tests.support.object_store import SECRET
from tests.support.runs import ROOT


def test_a_run_in_a_bucket_gets_its_page_there_also_while_it_runs(s3, tmp_path):
    run = s3.upload(ROOT / "tests/store/formats/1/own", f"{s3.new_prefix()}/first")
    assert str(report([run])) == f"{run}/report.html"
    page = s3.read(f"{run}/report.html").decode()
    assert "<h1>first</h1>" in page and "a signal asked it to stop" in page and SECRET not in page
    s3.client.delete_file(f"{run}/result.json".removeprefix("s3://"))
    with lock_folder(StoragePath.of(run)):
        assert 'class="badge running"' in report([run], tmp_path / "live.html").read_text()
    report([run])
    assert b'class="badge unfinished"' in s3.read(f"{run}/report.html")
