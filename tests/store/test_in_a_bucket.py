"""Runs and searches whose output is a prefix on a real S3 server."""

import io
import json
import pickle
import re
import shutil
import socket
import threading
import time
from unittest.mock import DEFAULT, Mock

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from click.testing import CliRunner

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.cli import main
from orchestrator.storage import locks, retry
from orchestrator.storage.locks import Superseded
from orchestrator.storage.paths import StoragePath
from orchestrator.store.run_folder import RunFolder, WriteFence, lock_output
from tests.support.command import wait_until
from tests.support.object_store import KEY, SECRET
from tests.support.plain import largest_difference
from tests.support.runs import DIGITS, ROOT, TOYS, resumed_at, rows, toy, weights
from tests.support.sharded import gap, plain_stack, stack

STORED = ROOT / "tests/store/formats/1"


def run(config, *overrides, **options):
    return orchestrator.run(config, overrides, in_process=True, **options)


def cli(*arguments, status=0):
    outcome = CliRunner().invoke(main, list(map(str, arguments)))
    assert outcome.exit_code == status, (outcome.output, outcome.exception)
    return outcome


def stopping(output, **sections):
    return toy("Signalled", output, {"signals": [2]}, training={"duration": "5 steps"}, **sections)


def names(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def test_a_run_stops_resumes_and_ends_as_the_same_files_as_in_a_folder(s3, tmp_path, capsys):
    for output in (uri := s3.new_prefix(), tmp_path / "local"):
        with pytest.raises(KeyboardInterrupt):
            run(stopping(output, checkpoints={"every": "1 step"}))
        assert run(stopping(output)).output == str(output)
    assert f"The model is {uri}/model.safetensors" in capsys.readouterr().out
    copy = s3.download(uri, tmp_path / "copy")
    assert (names(copy), rows(copy)) == (names(tmp_path / "local"), rows(tmp_path / "local"))
    assert (copy / "train.log").read_text().count("Training on 1 device") == 2
    for place in (uri, f"{uri}/", f"{uri}/model.safetensors", copy):
        assert largest_difference(orchestrator.load_model(place).state_dict(), weights(tmp_path / "local")) == 0


def test_each_rank_writes_and_reads_its_own_rows_in_a_bucket(s3, ranks, tmp_path):
    config = stack(uri := s3.new_prefix(), "full", options={"width": 300}, evaluation={"keep": "best"})
    config["task"]["freeze"] = ["embedding", "blocks.0"]
    result = ranks.train_in_parts(config, 2, 3, steps=3)
    expected = plain_stack(
        prepare=lambda m: [one.requires_grad_(False) for one in (m.embedding, m.blocks[0])], width=300
    )
    assert gap(s3.download(uri, tmp_path / "copy"), expected[result.best["step"] - 1]) < 1e-10


def test_a_finished_run_is_left_alone_and_a_restart_moves_it_aside_whole(s3):
    first = run(config := toy("Points", uri := s3.new_prefix()))
    before = s3.files(uri)
    assert run(config) == first
    assert "has finished" in str(orchestrator.plan(config))
    with pytest.raises(InputError, match=r"optimizer\.lr: 0\.1 there, 0\.2 here"):
        run(config, "optimizer.lr=0.2")
    assert s3.files(uri) == before
    assert run(config, "optimizer.lr=0.2", restart=True).final != first.final
    aside = {name.split("/", 2)[2]: data for name, data in s3.files(uri).items() if name.startswith("earlier/")}
    assert aside == before


def test_a_copy_goes_on_where_it_lies_and_a_finished_run_warns_of_other_data_in_a_bucket(s3, tmp_path, capsys):
    s3.write(data := f"{(uri := s3.new_prefix())}/table.csv", table := (STORED / "table.csv").read_bytes())
    run(STORED / "tabular.yaml", f"data.train={data}", f"output={uri}/a", "training.duration=1 step")
    before = s3.files(f"{uri}/a")
    s3.upload(copy := s3.download(f"{uri}/a", tmp_path / "copy"), f"{uri}/b")
    for place in (str(copy), f"{uri}/b"):
        assert run(f"{place}/config.yaml", "training.duration=2 steps", extend=True).output == place
    assert s3.files(f"{uri}/a") == before
    s3.write(data, table.replace(b"red", b"blue", 1))
    run(f"{uri}/a/config.yaml")
    assert "table.csv was edited" in capsys.readouterr().out


def test_other_files_under_the_prefix_are_not_written_over(s3):
    s3.write(f"{(uri := s3.new_prefix())}/model.safetensors", b"mine")
    with pytest.raises(InputError, match=r"would replace its model\.safetensors"):
        run(toy("Points", uri))
    assert s3.files(uri) == {"model.safetensors": b"mine"}


def test_an_uploaded_run_resumes_from_a_checkout_elsewhere_and_past_a_damaged_checkpoint(s3, tmp_path, capsys):
    (tmp_path / "here").mkdir()
    config = stopping(tmp_path / "run", checkpoints={"every": "1 step"})
    with pytest.raises(KeyboardInterrupt):
        run(config, f"task.name={shutil.copy(TOYS, tmp_path / 'here')}:Signalled")
    uri = s3.upload(tmp_path / "run", s3.new_prefix())
    s3.write(f"{uri}/checkpoints/step-000000003/optimizer.pt", b"cut")
    shutil.rmtree(tmp_path / "here")
    assert run(config, f"output={uri}").status == "completed"
    said = capsys.readouterr().out
    assert re.search(r"optimizer\.pt .*damaged", said) and resumed_at(said) == [2]
    run(toy("Points", tmp_path / "unbroken", training={"duration": "5 steps"}))
    assert rows(s3.download(uri, tmp_path / "copy")) == rows(tmp_path / "unbroken")


def test_the_endpoint_may_stand_in_the_uri(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    uri = s3.new_prefix()
    output = f"{uri}/a b?endpoint_override={s3.endpoint.removeprefix('http://')}&scheme=http"
    assert run(toy("Points", output)).output == output
    assert "a b/checkpoints/step-000000006/manifest.json" in s3.files(uri)


def test_a_run_starts_from_the_weights_in_a_bucket(s3, tmp_path, capsys):
    run(toy("Points", uri := s3.new_prefix()))
    run(toy("Points", tmp_path / "next", optimizer={"lr": 0}), f"task.init_from={uri}")
    assert f"Starting from {uri}/model.safetensors" in capsys.readouterr().out
    assert largest_difference(weights(tmp_path / "next"), weights(s3.download(uri, tmp_path / "first"))) == 0
    with pytest.raises(InputError, match="nothing does not exist"):
        run(toy("Points", tmp_path / "third"), f"task.init_from={uri}/nothing")


def test_a_table_in_a_bucket_trains_evaluates_and_predicts_as_on_disk(s3, tmp_path):
    table, uri = DIGITS.with_name("digits.csv"), s3.new_prefix()
    s3.write(f"{uri}/data/digits [1].csv", table.read_bytes())
    answers = []
    for data, output in ((f"{uri}/data/*.csv", f"{uri}/run"), (table, tmp_path / "run")):
        run(DIGITS, f"data.train={data}", f"output={output}", "training.duration=3 steps", "resources.gpus=none")
        cli("predict", output, data, "--out", out := tmp_path / f"{len(answers)}.csv")
        answers.append((json.loads(cli("evaluate", output, "--json").stdout), out.read_text()))
    assert answers[0] == answers[1]
    assert "not a URI" in cli("predict", f"{uri}/run", table, "--out", f"{uri}/out.csv", status=2).stderr


def trained_both_ways(name, tmp_path, s3):
    """Train one of the stored projects in a bucket and on disk, see that they agree, and return the first."""
    project, uri = shutil.copytree(STORED, tmp_path / "project"), s3.new_prefix()
    data = project / {"language-model": "corpus.txt", "huggingface": "reviews.jsonl", "images": "images.parquet"}[name]
    if name == "images":
        files = sorted((project / "pictures").glob("*/*.png"))
        columns = {"image": [file.read_bytes() for file in files], "label": [file.parent.name for file in files]}
        pyarrow.parquet.write_table(pa.table(columns), data)
    s3.write(f"{uri}/{data.name}", data.read_bytes())
    places = [(f"{uri}/{data.name}", f"{uri}/run"), (data, tmp_path / "run")]
    for train, output in places:
        run(project / f"{name}.yaml", f"data.train={train}", f"output={output}", "training.duration=2 steps")
    assert largest_difference(weights(s3.download(f"{uri}/run", tmp_path / "copy")), weights(tmp_path / "run")) == 0
    return f"{uri}/run"


@pytest.mark.parametrize("name", ["images", "huggingface"])
def test_data_in_a_bucket_gives_the_weights_that_it_gives_on_disk(s3, tmp_path, name):
    trained_both_ways(name, tmp_path, s3)


def test_a_language_model_in_a_bucket_generates_and_exports(s3, tmp_path):
    uri = trained_both_ways("language-model", tmp_path, s3)
    texts = [cli("generate", place, "--prompt=the", "--max-tokens=5").stdout for place in (uri, tmp_path / "run")]
    assert texts[0] == texts[1]
    cli("export", uri, "--out", tmp_path / "exported")
    assert (tmp_path / "exported/model.safetensors").exists()


def test_a_search_over_settings_keeps_its_trials_there_and_its_best_config_runs(s3, tmp_path):
    tune = {"space": {"optimizer.lr": {"grid": [0.001, 0.1]}}, "budget": "2 trials"}
    uri = s3.new_prefix()
    found, local = (
        orchestrator.tune(toy("Points", output, tune=tune), in_process=True) for output in (uri, tmp_path / "local")
    )
    assert (found.best_config, found.best.value) == (f"{uri}/best.yaml", local.best.value)
    assert names(s3.download(uri, tmp_path / "copy")) == names(tmp_path / "local")
    assert run(found.best_config).best["val_loss"] == found.best.value
    orchestrator.tune(toy("Points", uri, tune=tune), in_process=True, restart=True)
    assert any(name.endswith("-search/search/search.json") for name in s3.files(uri))


def test_a_search_for_the_batch_size_starts_from_a_checkpoint_there(s3, tmp_path):
    answers = []
    for root in (s3.new_prefix(), tmp_path):
        run(toy("Points", f"{root}/first"))
        tune = {"batch_sizes": [4, 8], "start_from": f"{root}/first", "budget": "4 trials"}
        config = toy("Points", f"{root}/search", training={"duration": "60 steps"}, tune=tune)
        orchestrator.tune(config, in_process=True)
        state = json.loads((StoragePath.of(str(root)) / "search/search/search.json").read_bytes())
        answers.append([trial["ending"]["curve"] for trial in state["trials"]])
    assert answers[0] == answers[1] and answers[0][0]


def test_each_way_of_not_reaching_a_bucket_is_named(s3, monkeypatch):
    def refusals(root):
        for key in ("output", "data.train", "task.init_from"):
            with pytest.raises(InputError) as refusal:
                orchestrator.plan(DIGITS, [f"{key}={root}/x.csv", "resources.gpus=none"])
            yield str(refusal.value)
        yield cli("evaluate", f"{root}/run", status=2).stderr

    assert all("there is no bucket s3://absent" in text for text in refusals("s3://absent"))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert all(f"s3://bucket at {s3.endpoint} refused the credentials" in text for text in refusals("s3://bucket"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert all(f"at {endpoint} cannot be reached" in text for text in refusals("s3://bucket"))


@pytest.mark.parametrize("form", [f"s3://{KEY}:x/{SECRET}@bucket/run", f"s3://bucket/run?secret_key={SECRET}"])
def test_credentials_in_a_uri_are_refused_without_being_repeated(s3, tmp_path, form):
    run(DIGITS, f"output={tmp_path}", "training.duration=1 step", "resources.gpus=none")
    keys = ("output", "data.validation", "task.init_from", "task.options.anything", "training.seed")
    commands = [("plan", DIGITS, f"{key}={form}") for key in keys]
    for arguments in (*commands, ("run", form), ("evaluate", form), ("evaluate", tmp_path, "--data", form)):
        said = cli(*arguments, status=2).output
        assert "must not hold credentials" in said and SECRET not in said


def test_a_live_owner_keeps_a_second_run_out_and_a_dead_one_does_not(s3, monkeypatch, capsys):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.2)
    config = toy("Points", uri := s3.new_prefix())
    with (
        lock_output(StoragePath.of(uri), print),
        pytest.raises(InputError, match=rf"Another run is using {uri} \(process \d+ on"),
    ):
        run(config)
    assert s3.files(uri) == {}

    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 3600)
    with lock_output(StoragePath.of(uri), print) as frozen:
        monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.2)
        monkeypatch.setattr(locks, "EXPIRY_SECONDS", 1)
        assert run(config).status == "completed"
        (owner := WriteFence(StoragePath.of(uri))).claim()
        before, folder = s3.files(uri), RunFolder(pickle.loads(pickle.dumps(frozen.folder)))
        for write in (
            lambda: WriteFence(folder.path).claim(),
            lambda: folder.record(folder.read_config(), folder.read_plan(), None, {}),
            lambda: folder.write_restarts([]),
            lambda: folder.remove_result(print),
            folder.archive,
        ):
            with pytest.raises(Superseded):
                write()
        owner.folder.path.check_fence()
        assert s3.files(uri) == before


def test_an_upload_that_is_called_off_leaves_the_old_object_and_holds_no_memory(s3):
    s3.write(uri := f"{s3.new_prefix()}/file", b"old")
    for size in (3, 11 << 20):  # in one request, and in parts
        file, held = io.BytesIO(bytes(size)), pa.total_allocated_bytes()
        with pytest.raises(ZeroDivisionError):
            StoragePath.of(uri).with_fence(lambda file=file, size=size: 1 / (size > 3 and not file.tell())).write_from(
                file
            )
        wait_until(lambda held=held: pa.total_allocated_bytes() < held + (1 << 16), 5)
        assert s3.read(uri) == b"old"
    StoragePath.of(uri).write_from(io.BytesIO(data := bytes(range(251)) * 45_000))
    assert s3.read(uri) == data


def test_a_failed_request_costs_a_download_one_block(s3, monkeypatch):
    s3.write(uri := f"{s3.new_prefix()}/file", data := bytes(range(251)) * 4)
    monkeypatch.setattr(retry, "backoff_seconds", lambda _: 0)
    with StoragePath.of(uri).open() as download:
        first, download.file = download.read(500), Mock(wraps=download.file)
        download.file.read_at.side_effect = [OSError("NETWORK_CONNECTION"), DEFAULT]
        assert first + download.read(5000) + download.read(5000) == data


def test_an_outage_costs_nothing_whether_it_ends_in_time_or_not(s3, tmp_path, monkeypatch, capsys):
    def train(output):
        sections = {"checkpoints": {"every": "2 steps"}, "evaluation": {"every": "2 steps"}}
        return run(toy("Points", output, training={"duration": "8 steps"}, **sections))

    def log(console, text):
        said.append(text)
        if threading.current_thread() is threading.main_thread() and text.startswith("step 3/8") and is_due:
            is_due.clear()
            while "checkpoints/step-000000002/manifest.json" not in s3.files(uri):
                time.sleep(0.05)
            s3.stop()
        if "Trying again" in text and retry.RETRY_SECONDS:
            s3.start()

    train(tmp_path / "unbroken")
    monkeypatch.setattr("orchestrator.reporting.console.Console.log", log)
    for patience in (120, 0):
        monkeypatch.setattr(retry, "RETRY_SECONDS", patience)
        said, is_due, uri = [], [True], s3.new_prefix()
        if not patience:
            with pytest.raises(TrainingError, match=r"save .* cannot be reached .* resumes"):
                train(uri)
            s3.start()
            monkeypatch.setattr(locks, "EXPIRY_SECONDS", 1)
            monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.2)
        assert train(uri).status == "completed"
        assert any(text.startswith("Warning") and "checkpoint of step 4" in text for text in said)
        assert resumed_at("\n".join(said)) == ([] if patience else [2])
        assert any("works again" in text for text in said) == bool(patience)
        copy = s3.download(uri, tmp_path / str(patience))
        assert rows(copy) == rows(tmp_path / "unbroken")
        assert largest_difference(weights(copy), weights(tmp_path / "unbroken")) == 0


def test_a_folder_of_arrow_files_in_a_bucket_gives_the_splits_that_its_readme_declares(s3, tmp_path):
    (folder := tmp_path / "data").mkdir()
    card = "---\nconfigs:\n- {config_name: default, data_files: {train: a.arrow, validation: b.arrow}}\n---\n"
    (folder / "README.md").write_text(card)
    rows = pa.csv.read_csv(DIGITS.with_name("digits.csv"))
    for name, part, new in [("a", rows[:300], pa.ipc.new_stream), ("b", rows[300:350], pa.ipc.new_file)]:
        with new(str(folder / f"{name}.arrow"), part.schema) as writer:
            writer.write_table(part)
    uri = s3.upload(folder, s3.new_prefix())
    plan = orchestrator.plan(DIGITS, [f"data.train={uri}", f"data.validation={uri}", "data.test=null"])
    assert (plan.train_examples, plan.validation_examples) == (300, 50)
