import pytest

from orchestrator import InputError
from orchestrator.config.differences import differences
from orchestrator.config.loading import load_config
from orchestrator.config.yaml_io import dump_yaml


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
    first, second = (load(f"[{{size: 8, until: {share}%}}, {{size: 16}}]") for share in (10, 20))
    assert list(differences(first, second)) == ["training.global_batch_size"]


def test_one_stage_alone_is_its_size(load):
    assert load("[{size: 8}]") == load("8")


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ("[]", "expected one size or a list of stages"),
        ("[8, 16]", "expected one size or a list of stages"),
        ("{size: 8}", "expected one size or a list of stages"),
        ("[{size: 8, until: 100 steps}, {size: 16}]", "stage 1: until cannot be in steps"),
        ("[{size: 8, until: 2 hours}, {size: 16}]", "stage 1: until: this cannot be given in hours"),
        ("[{size: 8, until: 100}, {size: 16}]", "stage 1: until: 100 what?"),
        ("[{size: 8, until: 0%}, {size: 16}]", "stage 1: until: this must be more than 0"),
        ("[{size: 8}, {size: 16}]", "stage 1: until is missing"),
        ("[{size: 8, until: 5%}, {size: 16, until: 9%}]", "stage 2: the last stage lasts until the run ends"),
        ("[{until: 5%}, {size: 16}]", "stage 1: size is missing"),
        ("[{size: 8, until: 5%}, {size: 0}]", "stage 2: size must be a whole number from 1 up"),
        ("[{size: 8, until: 5%}, {size: 2.000}]", "stage 2: write its size as a whole number without a point"),
        ("[{size: 8, until: 5%}, {size: 1,024}]", "stage 2: between braces a comma ends the value"),
        ("[{size: 8, untill: 5%}, {size: 16}]", "stage 1: untill is not a setting of a stage"),
    ],
)
def test_a_mistake_in_a_stage_is_refused_with_its_place(load, stages, words):
    with pytest.raises(InputError) as caught:
        load(stages)
    assert f"config.yaml:4: training.global_batch_size: {words}" in str(caught.value)


def test_a_batch_per_worker_has_no_stages(load):
    with pytest.raises(InputError, match=r"Stages belong in training\.global_batch_size"):
        load("null", "training.per_worker_batch_size=[{size: 8, until: 5%}, {size: 16}]")


@pytest.mark.parametrize("scale_lr", ["{rule: sqrt}", "{rule: sqrt, from_batch_size: null}"])
def test_only_the_rule_none_does_without_the_tuned_batch_size(load, scale_lr):
    assert load("8", "optimizer.scale_lr.rule=none").rate_rule == "none"
    with pytest.raises(InputError, match=r"from_batch_size.* the global batch at which optimizer\.lr was tuned"):
        load("8", f"optimizer.scale_lr={scale_lr}")
