import json
import re
import shutil
from importlib.metadata import version
from types import SimpleNamespace

import psutil
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.commands.doctor import check_all_reduce, check_ray, check_shared_memory, check_storage, check_versions
from orchestrator.planning.devices import Devices
from orchestrator.planning.gpus import Gpu
from tests.support.runs import DIGITS


def doctor(*arguments):
    done = CliRunner().invoke(main, ["doctor", *map(str, arguments), "--json"], catch_exceptions=False)
    answer = json.loads(done.stdout)
    assert done.exit_code == (0 if answer["passed"] else 1)
    return answer["passed"], {check["check"]: check for check in answer["checks"]}


def test_a_sound_machine_passes_and_nothing_is_left(tmp_path):
    passed, checks = doctor(DIGITS, f"output={tmp_path}/runs/new", "resources.gpus=none")
    assert passed
    assert checks["all-reduce (gloo)"]["status"] == checks["output"]["status"] == "ok"
    assert f"torch {version('torch')}" in checks["versions"]["detail"]
    assert list(tmp_path.iterdir()) == []


def test_every_fault_is_named_with_its_fix(tmp_path, machine_with_gpus, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    machine_with_gpus(2)
    (tmp_path / "file").touch()
    before = psutil.Process().children()
    passed, checks = doctor(
        DIGITS, f"output={tmp_path}/file/run", "resources.gpus=[6]", "tracking=mlflow", "--timeout", 0.01
    )
    failed = {name: f"{one['detail']} {one['fix']}" for name, one in checks.items() if one["status"] == "failed"}
    assert (passed, set(failed)) == (False, {"Ray", "trackers", "devices", "output", "all-reduce (gloo)"})
    assert "0, 1" in failed["devices"]
    assert "Not a directory. Set output" in failed["output"]
    assert "0.01 seconds" in failed["all-reduce (gloo)"]
    assert set(psutil.Process().children()) <= set(before)


def test_a_part_of_ray_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    (tmp_path / "aiohttp.py").write_text("raise ImportError('aiohttp is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    finding = check_ray(seconds=300)
    assert (finding.status, finding.detail) == ("failed", "ImportError: aiohttp is broken")


def test_a_rank_that_fails_gives_its_reason():
    finding = check_all_reduce(Devices(1, "cuda", (Gpu("99", "GPU-absent", "absent"),)), seconds=300)
    assert (finding.status, finding.check) == ("failed", "all-reduce (nccl)")
    assert re.search("CUDA|NVIDIA", finding.detail.partition("status 1:\n")[2])


def test_a_missing_or_old_package_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("orchestrator.commands.doctor.ALWAYS", ("torch>=999", "no-such-package>=1", "click>=1"))
    finding = next(check_versions(None))
    assert (finding.status, finding.fix) == ("failed", "Run: pip install 'torch>=999' 'no-such-package>=1'")
    assert f"{version('torch')} is installed" in finding.detail


def test_a_package_that_cannot_be_imported_is_a_finding_and_no_traceback(command, tmp_path):
    (tmp_path / "psutil.py").write_text("raise ImportError('psutil is broken')")
    checks = json.loads(command("doctor", "--json").finish(1).stdout)["checks"]
    assert (checks[-1]["check"], checks[-1]["detail"]) == ("imports", "ImportError: psutil is broken")


def test_a_containers_small_shared_memory_fails_only_where_nccl_needs_it(tmp_path, monkeypatch):
    assert check_shared_memory(0, tmp_path / "absent").status == "failed"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert [check_shared_memory(gpus, tmp_path).status for gpus in (0, 1, 2)] == ["warning", "warning", "failed"]
    assert "--shm-size" in check_shared_memory(2, tmp_path).fix
    assert check_storage("output", str(tmp_path), "").status == "warning"
