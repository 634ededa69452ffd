import csv
import json
import math
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

import orchestrator
from orchestrator.cli import main
from orchestrator.commands.init import commented_yaml
from orchestrator.config.loading import load_config
from orchestrator.config.yaml_io import parse_yaml
from orchestrator.tasks.starter import Starter


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments, status=0):
    done = CliRunner().invoke(main, ["init", *arguments], prog_name="orchestrator", catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def table(name, target="churned", values=("yes", "no"), **dialect):
    with Path(name).open("w", newline="", encoding=dialect.pop("encoding", "utf-8")) as file:
        rows = [(n % 7, "café" if n % 3 else "tea", values[n % len(values)]) for n in range(100)]
        csv.writer(file, **dialect).writerows([("visits", "drink", target), *rows])


def trained(task, duration):
    init("new", "--task", task)
    text = Path("new/config.yaml").read_text()
    schema = Path("new", text.splitlines()[0].removeprefix("# yaml-language-server: $schema="))
    validate(parse_yaml(text), json.loads(schema.read_text()))
    overrides = {"training.duration": duration, "resources.gpus": "none"}
    return orchestrator.run("new/config.yaml", overrides, in_process=True).best


@pytest.mark.parametrize(
    ("task", "duration"),
    [("tabular", "2 epochs"), ("images", "2 epochs"), ("huggingface", "3 epochs"), ("own", "3 epochs")],
)
def test_each_starter_learns_its_classes(task, duration):
    assert trained(task, duration)["val_accuracy"] > 0.85  # the commonest class is under 0.65 in each


def test_the_language_model_learns_more_than_the_letters_frequencies():
    loss = trained("language-model", "50 steps")["val_loss"]
    counts = Counter(text := Path("new/log.txt").read_bytes())
    assert loss < -sum(count / len(text) * math.log(count / len(text)) for count in counts.values())


@pytest.mark.parametrize(("values", "monitor"), [(("yes", "no"), "val_loss"), ((0.5, 1.25, 7.5), "val_rmse")])
def test_a_table_is_left_where_it_is_and_decides_the_batch_and_the_monitor(values, monitor):
    table("mine.csv", values=values, delimiter=";")
    init("projects/churn", "--data", "mine.csv", "--target", "churned")
    written = parse_yaml(Path("projects/churn/config.yaml").read_text())
    assert (written["data"]["train"], written["evaluation"]["monitor"]) == ("../../mine.csv", monitor)
    assert written["training"]["global_batch_size"] == 8
    assert sorted(os.listdir("projects/churn")) == ["config.schema.json", "config.yaml", "data-summary.txt"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("examples", "batch", "duration", "every"),
    [
        (3, 3, "30 epochs", "1 epoch"),
        (16_384, 128, "8 epochs", "1 epoch"),
        (10**7, 1024, "1 epoch", "10%"),
        (10**9, 1024, "20000 steps", "10%"),
    ],
)
def test_the_batch_and_the_duration_follow_the_data(examples, batch, duration, every):
    sized = Starter({}, steps=1000, max_epochs=30, max_batch_size=1024).sized(examples)
    assert [value for value, _ in sized.values()] == [duration, batch, every]


@pytest.mark.parametrize("name", ["a: b # c", "$(touch x) `y` 'z\"", "007", "null", "~", "[a]*", "{{ x }}"])
def test_names_stay_text_in_the_config_and_in_the_commands(name, tmp_path):
    table(file := f"{name}.csv", target=name)
    printed = init(f"in {name}", "--data", f"./{file}", "--target", name)
    data = load_config(f"in {name}/config.yaml")[0].data
    assert (data.train, data.target) == (str(tmp_path / file), name)
    predict = next(line for line in printed.splitlines() if "orchestrator predict" in line)
    shell = subprocess.run(
        ["sh", "-c", f'python() {{ shift 2; printf "%s\\n" "$@"; }}\n{predict}'], capture_output=True
    )
    run, rows = shell.stdout.decode().splitlines()[1:3]
    assert (run, Path(rows).absolute()) == (f"in {name}/runs/first", tmp_path / file)


@given(
    st.text("aé :#-[,&*!\\\t\r\n\x00\x85\xa0\u2028\ufeff'\"0.e")
    | st.sampled_from(["=", "<<", "no", "2026-01-02", "1_0"])
)
def test_any_text_comes_back_from_the_yaml(text):
    values = {"data": {"target": text, "missing": [text]}, "output": text}
    assert parse_yaml(commented_yaml(values, {"data.target": "a comment", "output": "another"})) == values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "mine.csv", "--target", "churnd"], "Did you mean churned?"),
        (["--data", "mine.csv"], "--target: "),
        (["--data", "absent.csv", "--target", "churned"], "absent.csv"),
        (["--target", "churned"], "needs --data"),
        (["--task", "own", "--data", "mine.csv"], "reads its data itself"),
        (["optimizer.learning_rate=1"], "Did you mean optimizer.lr?"),
        (["--task", "language-model", "--data", "mine.csv", "--target", "drink"], "task.options.text"),
        (["--lr", "1"], "There is no option --lr"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(arguments, message):
    table("mine.csv")
    assert message in init("new", *arguments, status=2)
    assert not Path("new").exists()


def test_settings_follow_as_overrides_whose_paths_start_from_here(tmp_path):
    table("old.csv", encoding="cp1252")
    overrides = ["data.encoding=cp1252", "data.test=old.csv", "output=out", "training.per_worker_batch_size=4"]
    init("new", "--data", "old.csv", "--target", "churned", *overrides)
    config = load_config("new/config.yaml")[0]
    assert (config.data.encoding, config.training.per_worker_batch_size) == ("cp1252", 4)
    assert (config.data.test, config.output) == (str(tmp_path / "old.csv"), str(tmp_path / "out"))


@pytest.mark.parametrize("taken", ["config.yaml", "customers.csv", "config.schema.json"])
@pytest.mark.parametrize("make", [lambda path: path.write_text("mine"), lambda path: path.symlink_to("elsewhere")])
def test_nothing_is_overwritten(taken, make, tmp_path):
    make(Path(taken))
    assert f"{taken} is there already" in init(".", status=2)
    assert list(tmp_path.iterdir()) == [tmp_path / taken]
    assert Path(taken).is_symlink() or Path(taken).read_text() == "mine"


def test_a_deleted_config_can_be_made_again():
    init("new")
    first = Path("new/config.yaml").read_text()
    Path("new/config.yaml").unlink()
    init("new")
    assert Path("new/config.yaml").read_text() == first


def test_without_validation_data_nothing_waits_for_it():
    init("new", "data.validation=null")
    assert orchestrator.plan("new/config.yaml").validation_examples == 0


def run_and_predict(data):
    overrides = {"training.duration": "2 steps", "resources.gpus": "none"}
    orchestrator.run("new/config.yaml", overrides, in_process=True)
    done = CliRunner().invoke(main, ["predict", "new/runs/first", data, "--out", "p.csv"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return list(csv.DictReader(Path("p.csv").read_text().splitlines()))


def test_ids_and_names_go_into_ignore_so_that_no_run_warns_of_them_and_years_and_postcodes_stay():
    rows = [f"{n + 1},{f'name {n}' if n % 3 else ''},{1900 + n},{n % 7 * 5003:05},{'ab'[n % 2]}" for n in range(90)]
    Path("t.csv").write_text("\n".join(["PassengerId,name,year,zip,y", *rows]))
    init("new", "--data", "t.csv", "--target", "y")
    assert load_config("new/config.yaml")[0].task.options["ignore"] == ["PassengerId", "name"]
    years, postcodes = orchestrator.plan("new/config.yaml").warnings
    assert years.startswith("'year' looks like a row number")
    assert postcodes.startswith("'zip' is read as numbers, but has leading zeros")
    assert "such as 'name " in str(orchestrator.plan("new/config.yaml", ["task.options.ignore=[]"]))


def test_unusable_columns_and_unlabelled_rows_do_not_stop_init():
    rows = [
        f"{n % 9},{f'PC {n}' if n % 4 == 0 else n * n},{'oops' if n == 5 else n / 7},{('2', '4', 'more')[n % 3]},"
        + ("" if n == 7 else "ab"[n % 2])
        for n in range(60)
    ]
    Path("t.csv").write_text("\n".join(["age,ticket,fare,doors,y", *rows]))
    output = init("new", "--data", "t.csv", "--target", "y", "task.options.ignore=[]")
    config = load_config("new/config.yaml")[0]
    assert (config.task.options["ignore"], config.task.options["categorical"]) == (["fare", "ticket"], ["doors"])
    assert config.data.unlabelled == "skip"
    assert all(words in output for words in ("free text: ticket", "t.csv:7", "'oops'", "t.csv:9"))
    assert len(run_and_predict("t.csv")) == 60
    assert "t.csv:9" in init("strict", "--data", "t.csv", "--target", "y", "data.unlabelled=refuse", status=2)


def test_a_table_without_a_header_is_numbered_and_keeps_its_first_row():
    rows = [
        f"{30 + n % 7}, {('?', 'Private')[n % 2]}, {n * 37 % 11}, {('<=50K', '>50K')[n % 3 == 0]}" for n in range(40)
    ]
    Path("a.data").write_text("\n".join(rows))
    Path("a.test").write_text("|1x3 Cross validator\n" + "".join(f"{row}.\n" for row in rows))
    Path("new.data").write_text("30, Private, 1\n")
    assert "--target column_4" in init("new", "--data", "a.data", "--target", "income", status=2)
    output = init("new", "--data", "a.data", "--target", "column_4", "data.test=a.test")
    assert load_config("new/config.yaml")[0].data.columns == ["column_1", "column_2", "column_3", "column_4"]
    assert "has no header" in output
    assert [row["column_1"] for row in run_and_predict("new.data")] == ["30"]
