import re

import pytest
from jsonschema import Draft7Validator
from pydantic import ValidationError

from docs import reference
from orchestrator.config.fields import settings_of
from orchestrator.config.json_schema import json_schema
from orchestrator.config.loading import load_config, with_override
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import parse_yaml
from orchestrator.registry import task_options
from tests.support.runs import ROOT

EDITOR = Draft7Validator(json_schema())
KEYS = [("tabular", key) for key, _ in settings_of(Config)] + [
    (task, key) for task, options in task_options().items() for key, _ in settings_of(options, "task.options.")
]
SPELLINGS = parse_yaml(r"""[
    null, None, none, NONE, auto, " Auto", true, "yes", "Off", 0, 1, 7, 0.5, 0.0, 15e9, "0", "64", "1,024", "1 024",
    1_000, 2k, 1.5M, "-1", "1e-3", "0,2", 20%, 20 percent, 15B tokens, 15e9 tokens, "2,000 Steps", 1.5 epochs, 1epoch,
    1M samples, 90s, 2 h, 10 mins, 30 trials, BF16, Cosine, SGD, Tabular, gpt2-medium, gray, ",", ";", "\t", '\t', " ",
    "|", ".", "6,4", "[6, 4]", cp1252, "a.py:B", "10.0.0.5:6379", val_f1, 2024, [], [6, 4], ["32", 64], [a, 2024],
    [null, -999], [1k tokens], {}, {min: 1, max: 2k}, {patience: 3}, {rule: null}, {from_batch_size: 32 examples},
    {flip: "yes"}, [{size: 64, until: 20%}, {size: 128k tokens, until: null}],
    {optimizer: {lr: {loguniform: [1e-4, 1]}}, x: null}, "64, 32"
]""")


def config_with(task, key, value):
    options = {"model": "m", "method": "lora"} if task == "huggingface" else {}
    values = {
        "task": {"name": task, "options": options},
        "data": {"train": "a.csv"},
        "training": {"duration": "1 step"},
    }
    return with_override(values | {"output": "run"}, key, value)


def faults(values):
    return [f"{error.json_path}: {error.message}" for error in EDITOR.iter_errors(values)]


def test_the_schema_is_valid_and_describes_every_setting():
    Draft7Validator.check_schema(EDITOR.schema)
    lr = EDITOR.schema["definitions"]["OptimizerConfig"]["properties"]["lr"]
    assert (lr["description"], lr["default"]) == ("the peak learning rate", 0.001)
    assert ".md" not in str(EDITOR.schema)


def test_an_editor_accepts_whatever_the_config_reader_does():
    accepted, refused = 0, []
    for task, key in KEYS:
        for value in SPELLINGS:
            try:
                Config.model_validate(config_with(task, key, value))
            except ValidationError:
                continue
            refused += faults(with_override({"task": {"name": task}} if "task." in key else {}, key, value))
            accepted += 1
    assert refused == []
    assert accepted > 5 * len(KEYS)


def test_an_editor_accepts_the_examples_the_manual_and_a_stored_config():
    pages = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    blocks = [parse_yaml(block) for page in pages for block in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]
    configs = [block for block in blocks if block.keys() & Config.model_fields.keys()]
    for path in ROOT.glob("examples/*/config.yaml"):
        configs += [parse_yaml(path.read_text()), load_config(path)[0].model_dump(mode="json")]
    assert len(configs) > 20
    assert [fault for config in [*configs, {"optimizer": None}] for fault in faults(config)] == []


@pytest.mark.parametrize(
    ("task", "key", "value"),
    [
        ("tabular", "optimiser", {}),
        ("tabular", "optimizer.learning_rate", 0.1),
        ("tabular", "optimizer.lr", "fast"),
        ("tabular", "optimizer.lr", -1),
        ("tabular", "optimizer.schedule", "cosin"),
        ("tabular", "evaluation.early_stopping.patient", 3),
        ("tabular", "training.duration", 100),
        ("tabular", "training.duration", "10 minutes"),
        ("tabular", "training.global_batch_size", 0),
        ("tabular", "training.global_batch_size", [{"size": 8, "till": "1 epoch"}]),
        ("tabular", "task.name", "tabluar"),
        ("tabular", "task.options.layers", 2),
        ("Images", "task.options.augment.rotate", 2),
    ],
)
def test_an_editor_flags_a_mistake(task, key, value):
    assert not faults(config_with(task, "training.seed", 1))
    assert faults(config_with(task, key, value))


def test_an_own_task_takes_any_options():
    assert not faults(config_with("task.py:Mine", "task.options.anything", [1]))


def test_the_reference_is_that_of_the_schema():
    page = reference.PAGE.read_text()
    assert page == reference.rewritten(page), "Run `make docs`."
    listed = re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)
    assert {key.removeprefix("task.options.") for _, key in KEYS if "." in key} <= set(listed)
    assert "| `training.global_batch_size` | `64` |" in page
