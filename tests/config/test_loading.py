import re
from pathlib import Path

import numpy as np
import pytest

from orchestrator import InputError
from orchestrator.config.differences import differences
from orchestrator.config.fields import settings_of
from orchestrator.config.loading import flatten, load_config
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import dump_yaml
from tests.support.runs import DIGITS, ROOT

MINIMAL = "task:\n  name: task.py:Mine\ntraining:\n  duration: 1 epoch\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads project/config.yaml from the folder above it."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        Path("project/config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config("project/config.yaml", overrides)[0]

    return load


def refusal(load, text, *overrides):
    with pytest.raises(InputError) as caught:
        load(text, *overrides)
    return str(caught.value).replace("project/", "")


def test_the_defaults_that_decide_the_weights_never_change(load):
    settings = flatten(load(MINIMAL).model_dump())
    expected = {
        "training.global_batch_size": 64,
        "training.micro_batch_size": "auto",
        "training.shuffle": True,
        "training.seed": 0,
        "training.precision": "float32",
        "training.clip_grad_norm": None,
        "optimizer.name": "adamw",
        "optimizer.lr": 0.001,
        "optimizer.scale_lr": None,
        "optimizer.warmup": None,
        "optimizer.schedule": "constant",
        "optimizer.final_lr_ratio": 0,
        "evaluation.every": "1 epoch",
        "evaluation.monitor": "val_loss",
        "evaluation.early_stopping": None,
        "data.validation": 0.2,
    }
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("lines", "key", "value"),
    [
        ("optimizer:\n  lr: 1e-4", "optimizer.lr", 0.0001),
        ("optimizer:\n  lr: '3E-4'", "optimizer.lr", 0.0003),
        ("optimizer:\n  name: AdamW", "optimizer.name", "adamw"),
        ("optimizer:\n  schedule: Cosine", "optimizer.schedule", "cosine"),
        ("optimizer:\n  warmup: 0", "optimizer.warmup", "0 steps"),
        ("optimizer:\n  options: {eps: 1e-8}", "optimizer.options.eps", 1e-8),
        ("optimizer:\n  options:", "optimizer.lr", 0.001),
        ("optimizer:", "optimizer.lr", 0.001),
        ("  global_batch_size: 1,024", "training.global_batch_size", 1024),
        ("  global_batch_size: 1e3", "training.global_batch_size", 1000),
        ("  shuffle: no", "training.shuffle", False),
        ("  precision: BF16", "training.precision", "bfloat16"),
        ("  clip_grad_norm: None", "training.clip_grad_norm", None),
        ("data:\n  target: no", "data.target", "no"),
        ("data:\n  target: 2024", "data.target", "2024"),
        ("resources:\n  gpus: 6,4", "resources.gpus", [6, 4]),
        ("resources:\n  gpus: None", "resources.gpus", "none"),
    ],
)
def test_values_are_read_as_meant(load, lines, key, value):
    assert flatten(load(MINIMAL + lines).model_dump())[key] == value


def test_a_file_saved_on_windows_is_the_same_config(load):
    assert load(b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode()) == load(MINIMAL)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("optimizer:\n  learning_rate: 1", r":6: optimizer.learning_rate .*mean optimizer.lr\?$"),
        ("  lr: 1", r":5: training.lr .*mean optimizer.lr\?$"),
        ("  Seed: 1", r":5: training.Seed .*mean training.seed\?$"),
        ("optimiser:\n  lr: 1", r":5: optimiser .*mean optimizer\?$"),
        ("optimizer.lr: 1", ":5: optimizer.lr .*indented"),
        ("evaluation:\n  early_stopping:\n    patiense: 1", ":7: evaluation.early_stopping.patiense .*patience"),
        ("  duration: 2 epochs", ":5: training.duration .*twice.*line 4"),
        ("\tseed: 1", ":5: .*tab at seed"),
        ("  seed:1\n  shuffle: true", ":5: .*space after `seed:`"),
        ("optimizer: {lr: 1", ":5: .*not valid YAML"),
        ("optimizer: adamw", ":5: optimizer .*name, lr, options.*'adamw'"),
        ("optimizer:\n  lr: 0,001", ":6: optimizer.lr: 0,001 .*comma"),
        ("optimizer:\n  lr: .nan", ":6: optimizer.lr"),
        ("optimizer:\n  lr: fast", ":6: optimizer.lr .*number.*'fast'"),
        ("optimizer:\n  options: {lr: 1}", r":6: optimizer.options: .*optimizer\.lr"),
        ("optimizer:\n  decay: 10%", ":6: optimizer.decay: .*wsd"),
        ("optimizer:\n  scale_lr: {rule: linear}", ":6: optimizer.scale_lr.from_batch_size is missing"),
        ("  global_batch_size: 0", ":5: training.global_batch_size .*than 0"),
        ("  global_batch_size: true", ":5: training.global_batch_size: .*whole number"),
        ("  global_batch_size: 1.000", ":5: training.global_batch_size: 1.000 .*two ways"),
        ("  global_batch_size: 8\n  per_worker_batch_size: 4", ":6: training.per_worker_batch_size: .*not both"),
        ("evaluation:\n  monitor: val_bleu", ":5: evaluation.mode: .*val_bleu"),
        ("evaluation:\n  monitor: accuracy", ":6: evaluation.monitor: .*val_accuracy"),
        ("evaluation:\n  every: 5 minutes", ":6: evaluation.every: .*in minutes"),
        ("resources:\n  gpus: 2", r":6: resources.gpus: 2 .*\[2\]"),
        ("resources:\n  gpus: [1, 1]", ":6: resources.gpus: .*twice"),
        ("resources:\n  address: http://head:8265", ":6: resources.address: .*host:port"),
        ("output: https://host/run", ":5: output: .*s3:// or gs://"),
        ("output: s3://localhost:9000/bucket", ":5: output: s3://localhost:9000/bucket .*bucket's"),
        ("output: s3://bucket/run?regoin=eu", ":5: output: regoin .*mean region"),
        ("data:\n  cache: s3://bucket/cache", ":6: data.cache .*URI"),
        ("output: !!python/object/apply:os.getcwd []", ":5: .*not valid YAML"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_the_fix(load, lines, message):
    assert re.search(message, refusal(load, MINIMAL + lines))


def test_all_problems_come_at_once_in_the_order_of_their_lines(load):
    text = "task:\n  name: tabluar\ntraining:\n  duration: 100\n  seed: 1\n  seed: 2\noptimizer:\n  learning_rate: 1\n"
    lines = refusal(load, text).splitlines()
    assert [line.split(": ")[0] for line in lines] == [f"config.yaml:{number}" for number in (2, 4, 6, 8)]
    assert "Did you mean tabular?" in lines[0]
    assert "100 what?" in lines[1]


def test_a_misspelt_key_is_not_also_reported_as_missing(load):
    (line,) = refusal(load, MINIMAL.replace("duration", "epochs")).splitlines()
    assert re.match(r"config.yaml:4: training.epochs .*mean training.duration", line)


def test_a_built_in_tasks_options_are_checked_with_the_rest(load):
    text = "task:\n  name: tabular\n  options:\n    droput: 0.1\ntraining: {duration: 1 epoch}\ndata: {train: a.csv}"
    assert re.fullmatch(r"config.yaml:4: task.options.droput .*mean task.options.dropout\?", refusal(load, text))


@pytest.mark.parametrize(
    ("text", "words"), [("", "expected sections"), ("- a", "expected sections"), (b"\xff\xfe", "UTF-8")]
)
def test_a_file_that_is_no_config_is_named(load, text, words):
    assert re.match(f"config.yaml: .*{words}", refusal(load, text))


def test_paths_start_from_the_file_and_in_overrides_from_the_current_folder(load, tmp_path):
    config = load(MINIMAL + "data: {train: a.csv, validation: b.csv}", "data.validation=c#1.csv")
    assert config.task.name == f"{tmp_path}/project/task.py:Mine"
    assert (config.data.train, config.data.validation) == (f"{tmp_path}/project/a.csv", f"{tmp_path}/c#1.csv")
    assert config.output == f"{tmp_path}/project/runs/config"


@pytest.mark.parametrize("name", ["1e-3", "007", "1.10", "2026-12-25", "true"])
def test_an_output_named_like_a_number_keeps_its_name(load, tmp_path, name):
    assert load(MINIMAL, f"output={name}").output == f"{tmp_path}/{name}"
    assert load(f"{MINIMAL}output: {name}").output == f"{tmp_path}/project/{name}"


def test_overrides_are_yaml_and_the_last_wins(load):
    config = load(MINIMAL, "optimizer.lr=1", "optimizer.lr=3e-4", "resources.gpus=[6,4]", "task.options.a.b=x: y")
    assert (config.optimizer.lr, config.resources.gpus, config.task.options) == (3e-4, [6, 4], {"a": {"b": "x: y"}})


def test_a_bad_override_is_not_blamed_on_the_file(load):
    assert refusal(load, MINIMAL, "training.sed=1").startswith("override: training.sed ")
    assert "quote a value" in refusal(load, MINIMAL, "training.duration=5", "epochs")


def test_a_dict_may_hold_paths_tuples_and_numpy_numbers_and_is_not_changed(tmp_path):
    given = {"task": {"name": "a.py:A"}, "training": {"duration": "1 step"}, "output": tmp_path}
    config, _ = load_config(given, {"optimizer.options.betas": (0.9, 0.99), "optimizer.lr": np.float32(0.5)})
    assert (config.output, config.optimizer.options, config.optimizer.lr) == (
        str(tmp_path),
        {"betas": [0.9, 0.99]},
        0.5,
    )
    assert "optimizer" not in given


def test_a_stored_config_loads_as_the_same_config(load):
    options = "task.options={text: 'no', code: '1e3', day: 2026-12-25, empty: {}, word: None}"
    config = load(MINIMAL + "  per_worker_batch_size: 4", options, "optimizer.warmup=0.1 epochs")
    assert load(dump_yaml(config.model_dump())) == config


def test_only_settings_that_decide_the_result_make_it_another_run(load):
    free = ("resources.workers=3", "checkpoints.keep=9", "training.log_every=1 step", "training.duration=1.0 Epochs")
    assert differences(load(MINIMAL), load(MINIMAL, *free, "optimizer.lr=0.5")) == {"optimizer.lr": ("0.001", "0.5")}
    assert differences(load(MINIMAL), load(MINIMAL, "task.options.n=null")) == {"task.options.n": ("not set", "null")}


def test_in_a_bucket_a_glob_may_move_only_once_the_old_files_are_gone(tmp_path):
    for folder in "xy":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.csv").touch()
    was, now = (
        load_config(DIGITS, [f"data.train={tmp_path}/{folder}/*.csv", "output=s3://bucket/run"])[0] for folder in "xy"
    )
    assert list(differences(was, now)) == ["data.train"]
    (tmp_path / "x/a.csv").unlink()
    assert differences(was, now) == {}


def test_every_setting_is_documented():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    keys = list(dict(settings_of(Config)))
    settings = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in settings if f"`{key}`" not in manual] == []


def test_a_tasks_options_reach_it_unchanged_also_from_a_stored_config(load):
    config = load(MINIMAL, "task.options={limit: .inf, weights: {0: 1.0, 1: 5.0}, word: None}")
    expected = {"limit": float("inf"), "weights": {0: 1.0, 1: 5.0}, "word": "None"}
    assert config.task.options == load(dump_yaml(config.model_dump())).task.options == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL.replace("name: ", "name:\xa0"), ":2: .*no-break"),
        (MINIMAL.replace("  duration", "\xa0\xa0duration"), ":4: .*no-break"),
        (MINIMAL + "  seed:\xa01\n  shuffle: true\n", ":5: .*no-break"),
        (MINIMAL + "  seed\u200b: 1\n", ":5: .*no-break"),
        (f"```yaml\n{MINIMAL}```\n", ":1: .*Markdown"),
        (MINIMAL + "  seed = 1\n  shuffle: true\n", ":5: .*`seed: value`"),
    ],
)
def test_a_config_pasted_from_elsewhere_is_refused_with_the_cause(load, text, message):
    assert re.match(f"config.yaml{message}", refusal(load, text))


def test_a_no_break_space_inside_a_value_is_kept(load):
    config = load(MINIMAL, "task.options.prompt=question:\xa0why")
    assert load(dump_yaml(config.model_dump())).task.options == {"prompt": "question:\xa0why"}


def test_a_marker_at_the_end_starts_no_second_document(load):
    assert load(MINIMAL + "---\n") == load(MINIMAL)


def test_a_run_to_start_from_keeps_its_name(load):
    assert load(MINIMAL, "task.init_from=1.10").task.init_from.endswith("/1.10")
