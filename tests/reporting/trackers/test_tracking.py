"""Real runs, read back with each tracker's own reader."""

import io
import json
import math
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex

import numpy as np
import psutil
import pytest
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.reporting.trackers.follower import Assignment, TrackerSync
from orchestrator.store.media import MediaWriter, as_media
from orchestrator.store.run_folder import RunFolder
from tests.support.command import wait_until
from tests.support.events import in_tensorboard, near
from tests.support.runs import rows, toy

ALL = ["tensorboard", "mlflow", "wandb"]


def run(config, overrides=(), **options):
    return orchestrator.run(config, overrides, in_process=True, **options)


def logged(output, name):
    return [(row["step"], row[name]) for row in rows(output) if name in row]


def in_wandb(folder):
    """The records of each offline piece, oldest first."""
    core = Path(find_spec("wandb").origin).with_name("bin") / "wandb-core"

    def records(file):
        command = [core, "leet", "inspect", "--no-observability", "--json", "--run-file", file, file.parents[1]]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        return [(record["type"], record[record["type"]]) for record in map(json.loads, lines)]

    return [records(file) for file in sorted(folder.glob("tracking/wandb/*/*.wandb"), key=lambda f: f.stat().st_mtime)]


def of_kind(pieces, kind):
    return [record for piece in pieces for found, record in piece if found == kind]


def shade(png):
    return Image.open(io.BytesIO(png)).getpixel((0, 0))


def artifacts(there):
    return Path(there["artifact_uri"].removeprefix("file://"))


def images_in_mlflow(there, key):
    files = artifacts(there).glob(f"images/{key}+step+*.png")
    return sorted((int(file.name.split("+")[2]), shade(file.read_bytes())) for file in files)


def check_media(output, there, history):
    """The first command reached step 6, and the second went back to 4 and added 100 to each shade."""

    def shades(first_until):
        return [(step, step + 100 * (step > first_until)) for step in range(1, 9)]

    events = EventAccumulator(
        str(output / "tracking/tensorboard"), tensor_size_guidance={"images": 0, "text": 0}
    ).Reload()
    images = events.Tensors("train_image/image")
    assert [(one.step, shade(one.tensor_proto.string_val[2])) for one in images] == shades(4)
    texts = events.Tensors(f"train_../é@{'x' * 300}/text")
    assert [(one.step, markdown_to_safe_html(one.tensor_proto.string_val[0])) for one in texts] == [
        (step, f"<pre><code># {value}\n&lt;b&gt;(hidden)&lt;/b&gt;\n</code></pre>") for step, value in shades(4)
    ]

    assert (images_in_mlflow(there, "train_image"), images_in_mlflow(there, "test_late")) == (shades(6), [(2, 255)])
    texts = {int(file.stem): file.read_bytes() for file in artifacts(there).glob("text/*/*.txt")}
    assert (sorted(texts), texts[8]) == ([*range(1, 9)], b"# 108\r<b>(hidden)</b>")

    def in_history(prefix):
        paths = [(row["_step"], row[key]) for row in history for key in row if key.startswith(prefix) and "path" in key]
        return [(step, next(output.glob(f"tracking/wandb/*/files/{path}")).read_bytes()) for step, path in paths]

    assert [(step, shade(png)) for step, png in in_history("train_image")] == shades(5)  # its last row
    assert in_history("train_-")[-1][1].endswith(b"># 108\r&lt;b&gt;(hidden)&lt;/b&gt;</pre>")
    assert [row["test_late.caption"] for row in history if "test_late.caption" in row] == ["step 2"]


def followers():
    # As process 1 of a container, pytest inherits other tests' zombies, which have no command line.
    commands = [one.as_dict(["cmdline"])["cmdline"] or [] for one in psutil.Process().children()]
    return [words for words in commands if "trackers.follower" in " ".join(words)]


def test_a_run_that_fails_goes_back_and_is_extended_is_one_run_with_each_step_once(
    tmp_path, tracked, mlflow, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_API_KEY", wandb_key := token_hex(20))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.uri.replace("//", f"//me:{(password := token_hex(8))}@"))
    output = tmp_path / "line"
    config = tracked(ALL, {"api_key": "open-sesame", "media_in": str(output)}, checkpoints={"every": "2 steps"})
    (tmp_path / "at-6").write_text("raise")
    with pytest.raises(TrainingError):
        run(config)
    first = logged(output, "train_loss")
    assert [one["status"] for one in mlflow.runs(tmp_path.name)] == ["FAILED"]

    (tmp_path / "at-6").unlink()
    (tmp_path / "scale").write_text("2")
    result = run(config, {"training.duration": "8 steps", "tracking.tags": "baseline"}, extend=True)
    now = logged(output, "train_loss")
    assert len(first) == 5 and now[:4] == first[:4] and now[4] != first[4]

    assert in_tensorboard(output / "tracking/tensorboard", "train_loss") == near(now)
    assert in_tensorboard(output / "tracking/tensorboard", "val_loss") == near(logged(output, "val_loss"))

    (there,) = mlflow.runs(tmp_path.name)
    assert mlflow.curve(there, "train_loss") == first + now[5:]
    assert mlflow.curve(there, "val_loss") == logged(output, "val_loss")
    assert (there["status"], there["run_name"], there["tags"]["baseline"]) == ("FINISHED", "line", "")
    assert (there["params"]["training.duration"], there["tags"]["now.training.duration"]) == ("6 steps", "8 steps")
    assert there["metrics"]["best_val_loss"] == result.best["val_loss"]
    assert there["metrics"]["val_recall_5"] == 0.5 and math.isnan(float(there["metrics"]["val_undefined"]))
    assert {name[:8]: value for name, value in there["metrics"].items() if name.startswith(("val_a_b", "val_猫"))} == {
        "val_a_b": 2,
        "val_a_b-": 1,
        "val_猫猫猫猫": 3,
    }

    pieces = in_wandb(output)
    history = [record["item"] for record in of_kind(pieces, "history")]
    assert [(row["_step"], row["train_loss"]) for row in history] == first + now[5:]
    assert [(row["_step"], row["val_loss"]) for row in history if "val_loss" in row] == logged(output, "val_loss")
    assert len({(one["run_id"], one["project"]) for one in of_kind(pieces, "run")}) == 1
    assert [one["exit_code"] for one in of_kind(pieces, "exit")] == [1, 0]
    check_media(output, there, history)

    said = capsys.readouterr().out
    stored = b"".join(file.read_bytes() for file in output.rglob("*") if file.is_file())
    sent = b"".join(file.read_bytes() for file in output.glob("tracking/**/*") if file.is_file())
    assert "Warning" not in said and f"/runs/{there['run_id']}" in said and not followers()
    assert not [secret for secret in (password, wandb_key) if secret in said or secret.encode() in stored]
    assert b"open-sesame" not in sent and there["params"]["task.options.api_key"] == "(hidden)"

    run(config, {"training.duration": "8 steps"})
    assert "Sending" not in capsys.readouterr().out


def test_an_outage_is_told_once_and_made_up_for_while_the_run_goes_on(tmp_path, tracked, mlflow):
    output, pause = tmp_path / "line", tmp_path / "at-5"
    mlflow.set_gate("refusing")
    pause.write_text("wait")

    def log():
        return (output / "train.log").read_text() if (output / "train.log").exists() else ""

    with ThreadPoolExecutor() as thread:
        running = thread.submit(run, tracked("mlflow"))
        try:
            wait_until(lambda: running.done() or ("MLflow is not taking" in log() and "step 4/6  val" in log()))
            mlflow.set_gate("losing")
            wait_until(lambda: running.done() or "MLflow has caught up." in log())
            assert len(mlflow.curve(mlflow.runs(tmp_path.name)[0], "train_loss")) == 4
        finally:
            pause.write_text("go on")
    assert running.result().is_finished and mlflow.gate == "open" and log().count("Warning") == 1
    (there,) = mlflow.runs(tmp_path.name)
    assert mlflow.curve(there, "train_loss") == logged(output, "train_loss")


def test_artifacts_that_mlflow_cannot_store_hold_up_no_metrics_and_come_once_later(
    tmp_path, tracked, mlflow, monkeypatch
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    folder = RunFolder(run((config := tracked("mlflow")) | {"tracking": {}}).output)
    assignment = Assignment(tracker="mlflow", config=config["tracking"], output=str(folder.path), is_search=False)
    for step in (1, 2, 3):
        MediaWriter(folder, step).write(step, [as_media("a", np.full((1, 1), step, np.uint8))])
    MediaWriter(folder, 3).write(1, [as_media("b", "text")])
    from mlflow import MlflowClient  # only now, with its telemetry off

    location = tmp_path / "artifacts"
    MlflowClient().create_experiment(tmp_path.name, location.as_uri())
    location.touch()
    with pytest.raises(RuntimeError, match="image a of step 1"):
        TrackerSync(assignment).update("completed")
    (there,) = mlflow.runs(tmp_path.name)
    assert (there["status"], mlflow.curve(there, "train_loss")) == ("FINISHED", logged(tmp_path / "line", "train_loss"))
    assert not TrackerSync(assignment).is_complete

    location.unlink()
    ledger = (folder.tracking / "mlflow.json").read_text()
    for _ in range(2):  # as if killed before the ledger was written
        (folder.tracking / "mlflow.json").write_text(ledger)
        TrackerSync(assignment).update("completed")
    assert images_in_mlflow(there, "a") == [(1, 1), (2, 2), (3, 3)] and TrackerSync(assignment).is_complete


def test_a_server_that_never_answers_holds_nothing_up_and_the_next_command_sends_the_run(
    tmp_path, tracked, mlflow, monkeypatch, capsys
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as thread:
        (pause := tmp_path / "at-2").write_text("wait")
        changes = {"tracking.mlflow_uri": f"http://127.0.0.1:{silent.getsockname()[1]}", "tracking.wait_seconds": 0.1}
        running = thread.submit(run, tracked("mlflow"), changes)
        silent.settimeout(200)
        with silent.accept()[0]:
            pause.write_text("go on")
            assert running.result().steps == 6
    assert capsys.readouterr().out.count("tracking.wait_seconds") == 1 and not followers()

    run(tracked("mlflow"))
    (there,) = mlflow.runs(tmp_path.name)
    assert there["status"] == "FINISHED"
    assert mlflow.curve(there, "train_loss") == logged(tmp_path / "line", "train_loss")


def test_a_search_groups_its_trials(tmp_path, tracked, mlflow):
    config = tracked(ALL, tune={"space": {"optimizer.lr": {"grid": [0.01, 0.1]}}, "prune": False})
    result = orchestrator.tune(config, in_process=True)
    folder = tmp_path / "line/search"
    search, *trials = mlflow.runs(tmp_path.name)
    assert (search["status"], search["metrics"]["best_val_loss"]) == ("FINISHED", result.best.value)
    assert [trial["params"]["optimizer.lr"] for trial in trials] == ["0.01", "0.1"]
    for number, trial in enumerate(trials, 1):
        curve = logged(folder / f"trials/00{number}", "val_loss")
        assert trial["tags"]["mlflow.parentRunId"] == search["run_id"] and mlflow.curve(trial, "val_loss") == curve
        assert in_tensorboard(folder / f"tracking/tensorboard/trial-00{number}", "val_loss") == near(curve)
    runs = of_kind(in_wandb(folder), "run")
    assert len({one["run_group"] for one in runs}) == 1
    assert sorted(one["job_type"] for one in runs) == ["search", "trial", "trial"]


def test_a_search_of_batch_sizes_sends_each_curve_once_however_often_it_is_run(tmp_path):
    config = toy(
        "bowl.py:Bowl", tmp_path, training={"duration": "200 steps"}, tune={"batch_sizes": [16], "goal": "speed"}
    )
    config["tracking"] = {"trackers": "tensorboard", "wait_seconds": 200}
    for budget in (2, 3, 3):
        orchestrator.tune(config, {"tune.budget": f"{budget} trials"}, in_process=True)
    trials = json.loads((tmp_path / "search/search.json").read_text())["trials"]
    root = tmp_path / "search/tracking/tensorboard"
    assert [in_tensorboard(folder, "val_loss") for folder in sorted(root.glob("trial-*"))] == [
        near(trial["ending"]["curve"]) for trial in trials
    ]
    assert len(trials) == 3 and len([*root.glob("trial-*/events.*")]) == 3 and len([*root.glob("events.*")]) == 2


def test_a_restart_is_a_new_run_and_the_earlier_one_keeps_its_own(tmp_path, tracked):
    run(tracked("tensorboard"))
    first = logged(output := tmp_path / "line", "train_loss")
    run(tracked("tensorboard"), {"optimizer.lr": 0.01}, restart=True)
    (earlier,) = output.glob("earlier/*")
    assert in_tensorboard(earlier / "tracking/tensorboard", "train_loss") == near(first)
    assert in_tensorboard(output / "tracking/tensorboard", "train_loss") == near(logged(output, "train_loss"))
    assert len({json.loads((one / "tracking/tensorboard.json").read_text())["id"] for one in (earlier, output)}) == 2


def test_wandbs_own_switch_turns_it_off(tmp_path, tracked, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert run(tracked("wandb")).is_finished and not (tmp_path / "line/tracking").exists()


def test_a_missing_package_or_server_is_refused_before_anything_is_written(tmp_path, tracked, monkeypatch):
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI"):
        orchestrator.tune(tracked("mlflow"))
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InputError, match=r"pip install mlflow-skinny$"):
        orchestrator.run(tracked("mlflow"))
    assert not (tmp_path / "line").exists()
