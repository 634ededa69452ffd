from fractions import Fraction

import pytest

from orchestrator import InputError
from orchestrator.config.differences import differences
from orchestrator.config.durations import PERCENT, SECONDS_IN, WORK_UNITS, Duration, parse_duration
from orchestrator.config.loading import load_config
from orchestrator.config.yaml_io import dump_yaml

ANY = (*WORK_UNITS, *SECONDS_IN, PERCENT)


@pytest.mark.parametrize(
    ("text", "amount", "unit"),
    [
        ("15e9 tokens", 15 * 10**9, "tokens"),
        ("15B tokens", 15 * 10**9, "tokens"),
        ("1.1b Tokens", 1_100_000_000, "tokens"),
        ("300 M tokens", 300 * 10**6, "tokens"),
        ("1_000 steps", 1000, "steps"),
        ("1,000 steps", 1000, "steps"),
        ("1 000 000 examples", 10**6, "examples"),
        ("10k steps", 10_000, "steps"),
        ("100steps", 100, "steps"),
        ("1 Epoch", 1, "epochs"),
        ("5epochs", 5, "epochs"),
        ("5tokens", 5, "tokens"),
        ("0.1 epochs", Fraction(1, 10), "epochs"),
        ("10min", 10, "minutes"),
        ("1.5h", Fraction(3, 2), "hours"),
        ("2.5 %", Fraction(5, 2), PERCENT),
    ],
)
def test_a_duration_is_the_number_meant_and_survives_being_stored(text, amount, unit):
    duration = parse_duration(text, ANY)
    assert duration == Duration(Fraction(amount), unit) == parse_duration(str(duration), ANY)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (100, "100 what?.*epochs.*tokens"),
        ("10m", "10m what?"),
        ("1.000 steps", "two ways"),
        ("1,5 epochs", "a point"),
        ("0,500 epochs", "a point"),
        ("1.5 steps", "not a whole number"),
        ("5 epohcs", "Did you mean epochs?"),
        ("2 hours", "in hours"),
        ("0 steps", "more than 0"),
        ("-1 steps", "negative"),
        ("epochs", "expected a number"),
        (None, "expected a number"),
    ],
)
def test_a_doubtful_duration_is_refused_with_the_reason(value, words):
    with pytest.raises(ValueError, match=words.replace("?", r"\?")):
        parse_duration(value, WORK_UNITS)


@pytest.fixture
def load(tmp_path):
    def load(stages, *overrides):
        text = f"task: {{name: a.py:A}}\ntraining:\n  duration: 1 epoch\n  global_batch_size: {stages}\n"
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml", overrides)[0]

    return load


def test_stages_are_stored_as_they_will_be_read_again(load, tmp_path):
    config = load("[{size: 128k tokens, until: 1B tokens}, {size: 1e3, until: 20%}, {size: 2k examples}]")
    assert config.model_dump()["training"]["global_batch_size"] == [
        {"size": "128000 tokens", "until": "1000000000 tokens"},
        {"size": 1000, "until": "20%"},
        {"size": 2000},
    ]
    (tmp_path / "stored.yaml").write_text(dump_yaml(config.model_dump()))
    assert load_config(tmp_path / "stored.yaml")[0] == config


def test_a_changed_stage_makes_another_run(load):
    first, second = (load(f"[{{size: 8, until: {percent}%}}, {{size: 16}}]") for percent in (10, 20))
    assert list(differences(first, second)) == ["training.global_batch_size"]


def test_one_stage_alone_is_its_size(load):
    assert load("[{size: 8}]") == load("8")


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ("[]", "expected .*stages"),
        ("[8, 16]", "expected .*stages"),
        ("{size: 8}", "expected .*stages"),
        ("[{size: 8, until: 100 steps}, {size: 16}]", "stage 1: until .*in steps"),
        ("[{size: 8, until: 2 hours}, {size: 16}]", "stage 1: until: .*in hours"),
        ("[{size: 8, until: 100}, {size: 16}]", "stage 1: until: 100 what"),
        ("[{size: 8, until: 0%}, {size: 16}]", "stage 1: until: .*than 0"),
        ("[{size: 8}, {size: 16}]", "stage 1: until is missing"),
        ("[{size: 8, until: 5%}, {size: 16, until: 9%}]", "stage 2: .*last stage"),
        ("[{until: 5%}, {size: 16}]", "stage 1: size is missing"),
        ("[{size: 8, until: 5%}, {size: 0}]", "stage 2: size .*not 0"),
        ("[{size: 8, until: 5%}, {size: 2.000}]", "stage 2: .*a point"),
        ("[{size: 8, until: 5%}, {size: 1,024}]", "stage 2: .*comma"),
        ("[{size: 8, untill: 5%}, {size: 16}]", "stage 1: untill .*mean until"),
    ],
)
def test_a_mistake_in_a_stage_is_refused_with_its_place(load, stages, words):
    with pytest.raises(InputError, match=rf"config\.yaml:4: training\.global_batch_size: {words}"):
        load(stages)


def test_a_batch_per_worker_has_no_stages(load):
    with pytest.raises(InputError, match=r"per_worker_batch_size: .*training\.global_batch_size"):
        load("null", "training.per_worker_batch_size=[{size: 8, until: 5%}, {size: 16}]")


@pytest.mark.parametrize("scale_lr", ["{rule: sqrt}", "{rule: sqrt, from_batch_size: null}"])
def test_only_the_rule_none_does_without_the_tuned_batch_size(load, scale_lr):
    assert load("8", "optimizer.scale_lr.rule=none").lr_scaling_rule == "none"
    with pytest.raises(InputError, match=r"from_batch_size.*optimizer\.lr"):
        load("8", f"optimizer.scale_lr={scale_lr}")
