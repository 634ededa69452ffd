"""Configs that were written for OmegaConf, Hydra or a shell."""

from collections import UserDict, UserList, deque
from types import MappingProxyType

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.config.loading import load_config
from orchestrator.store.run_folder import RunFolder
from tests.support.runs import toy

MINIMAL = {"task": {"name": "a.py:A"}, "training": {"duration": "1 step"}}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("output", "runs/seed-${training.seed}"),
        ("output", "runs/${now:%Y}"),
        ("output", "$SCRATCH/runs"),
        ("output", "runs/$(date)"),
        ("output", "runs/{{ name }}"),
        ("output", "???"),
        ("data.cache", "${HOME}/cache"),
        ("optimizer.lr", "${lr}"),
        ("tracking", {"trackers": "tensorboard", "tags": ["a", "${USER}"]}),
        ("task.options.seed", "${training.seed}"),
        ("task.options.files", ["${oc.env:DATA}/a.csv"]),
        ("task.options.samples", "${output}/samples"),
        ("task.options.width", "${.depth}"),
        ("tune.space", {"task.options.name": {"grid": ["${task.name}"]}}),
    ],
)
def test_a_placeholder_is_refused_by_its_key(key, value):
    with pytest.raises(InputError, match=rf"^override: {key}\S*: .* is not filled in[^\n]*$"):
        load_config(MINIMAL, {key: value})


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("task.options.prompt", "Q: ${question} ${data.context} {{ hint }} A: ${output} for $PRICE ???"),
        ("task.options.folder", "${HOME}/data"),
        ("data.target", "${price}"),
        ("output", "/runs/in-$-or-US$2"),
    ],
)
def test_a_dollar_sign_that_may_be_meant_is_kept(key, text):
    value = load_config(MINIMAL, {key: text})[0].model_dump()
    for name in key.split("."):
        value = value[name]
    assert value == text


def test_a_run_that_was_stored_with_placeholders_still_opens(tmp_path):
    given = MINIMAL | {"output": f"{tmp_path}/seed-${{training.seed}}"}
    changes = {"task.options.seed": "${training.seed}", "task.options.name": "${task.name}"}
    config = load_config(given, changes, as_written=True)[0]
    (folder := RunFolder(config.output)).code.mkdir()
    folder.write_config(config)
    assert load_config(given, changes)[0] == load_config(str(folder.config))[0] == folder.read_config() == config


def test_any_mapping_or_sequence_is_taken_and_an_override_keeps_the_rest_of_its_section(tmp_path):
    values = toy("Points", tmp_path, optimizer={"name": "adam", "options": UserDict(betas=UserList([0.9, 0.95]))})
    given = UserDict(values | {"training": MappingProxyType(values["training"])})
    config = load_config(given, MappingProxyType({"training.seed": 3, "task.freeze": deque(["0"])}))[0]
    assert (config.training.global_batch_size, config.training.seed, config.task.freeze) == (8, 3, ["0"])
    assert config.optimizer.options == {"betas": [0.9, 0.95]}
    assert orchestrator.plan(given).total_steps == 6


def test_a_value_that_its_mapping_cannot_compute_is_refused():
    class Unresolved(UserDict):
        def __getitem__(self, key):
            raise LookupError(f"no value for {key}")

    with pytest.raises(InputError, match="no value for seed"):
        orchestrator.plan(MINIMAL | {"training": Unresolved(seed=None)})
