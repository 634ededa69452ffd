import json
import os
import platform
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray._private.utils import update_envs

from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.launch.jobs import head_probe, requirements
from orchestrator.launch.jobs.head_probe import HeadInfo
from orchestrator.launch.jobs.requirements import (
    RequirementsFile,
    job_variables,
    our_requirements,
    read_requirements,
    unpassed_tracker_variables,
)
from tests.support.runs import ROOT


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """This machine, as the script sees it."""
    (folder := tmp_path_factory.mktemp("probe")).joinpath("paths.json").write_text("[[], []]")
    logged = subprocess.run(
        [sys.executable, "-I", head_probe.__file__], cwd=folder, capture_output=True, text=True
    ).stdout
    return HeadInfo(**json.loads(logged.removeprefix(head_probe.REPLY_PREFIX)))


def having(head, **versions):
    return replace(head, versions={name: one for name, one in (head.versions | versions).items() if one})


def needs(task="tabular", options=None, is_search=False, **tune):
    values = {"task": {"name": task, "options": options or {}}, "data": {"train": "x"}, "tune": tune}
    return our_requirements(load_config(values | {"training": {"duration": "1 step"}})[0], is_search)


def file_of(tmp_path, text):
    (tmp_path / "needs.txt").write_text(text)
    return read_requirements(tmp_path / "needs.txt")


def lacked(head, ours, users=()):
    return requirements.names_of(requirements.missing_requirements(head, ours, users, "the cluster"))


def test_a_cluster_is_held_to_the_requirements_in_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = [line for name in optional.keys() - {"dev", "benchmarks"} for line in optional[name]]
    not_in_a_job = ("cloudpickle", "jinja2", "jsonschema", "packaging")
    listed = {line for line in (*project["dependencies"], *extras) if not line.startswith(not_in_a_job)}
    assert {*requirements.ALWAYS, *requirements.SOMETIMES} == listed
    assert project["requires-python"] == requirements.PYTHON


def test_a_cluster_with_everything_installs_nothing(head, tmp_path):
    users = file_of(tmp_path, "NumPy>=1  # a comment\nray[tune]\npywin32; sys_platform == 'win32'\n")
    assert lacked(head, needs("huggingface", {"model": "m", "method": "lora"}), users.requirements) == []
    assert (head.python_version, requirements.version_note(head)) == (platform.python_version(), None)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, set()),
        ({"task": "images"}, {"pillow"}),
        ({"task": "images", "options": {"model": "vit"}}, {"pillow", "transformers"}),
        ({"task": "huggingface", "options": {"model": "m"}}, {"transformers"}),
        ({"task": "huggingface", "options": {"model": "m", "method": "lora"}}, {"transformers", "peft"}),
        ({"task": "language-model"}, {"transformers"}),
        ({"task": "language-model", "options": {"tokenizer": "byte"}}, set()),
        ({"is_search": True, "search": "optuna", "space": {"a": {"choice": [1]}}}, {"optuna", "matplotlib"}),
    ],
)
def test_only_the_optional_packages_that_the_config_uses_are_installed(head, arguments, expected):
    bare = having(head, **dict.fromkeys(["pillow", "transformers", "peft", "optuna", "matplotlib"]))
    assert set(lacked(bare, needs(**arguments))) == expected


def test_old_packages_and_those_of_rays_extras_are_installed_with_ray_and_torch_pinned(head):
    head = having(head, pydantic="1.10", tensorboardX=None, tensorboardx=None, torch="2.12.0+cu128", ray="2.61.1")
    missing = requirements.missing_requirements(head, needs(), [], "the cluster")
    assert set(requirements.names_of(missing)) == {"pydantic", "tensorboardx"}
    assert requirements.pip_lines(head, missing, RequirementsFile())[-2:] == ["ray==2.61.1", "torch==2.12.0"]


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (None, "no torch"),
        ("2.4.0", "torch 2.4.0.* too old"),
        ("2.14.0+cu130", "torch 2.14.0.* too new"),
        ("2.14.0a0+git1a2b3c", "torch 2.14.0a0.* too new"),
    ],
)
def test_torch_is_installed_only_where_the_user_names_it(head, tmp_path, version, words):
    with pytest.raises(InputError, match=f"{words}.* torch>=2.11,<2.14"):
        lacked(head := having(head, torch=version), needs())
    users = file_of(tmp_path, "torch==2.13.0")
    lines = requirements.pip_lines(
        head, requirements.missing_requirements(head, needs(), users.requirements, ""), users
    )
    assert [line for line in lines if line.startswith("torch==")] == ["torch==2.13.0"]


@pytest.mark.parametrize(("version", "verdict"), [("2.9.3", "too old"), ("3.0.0.dev0", "too new")])
def test_a_ray_outside_the_bounds_is_told_on_which_side(version, verdict):
    requirements.check_ray("2.61.9", needs(), "it")
    with pytest.raises(InputError, match=f"{version}.* {verdict}"):
        requirements.check_ray(version, needs(), "it")


def test_a_transformers_above_its_bound_is_replaced(head):
    assert lacked(having(head, transformers="6.0.0"), needs("huggingface", {"model": "m"})) == ["transformers"]


def test_an_old_python_and_a_request_for_another_ray_are_refused_and_a_newer_python_is_mentioned(head, tmp_path):
    with pytest.raises(InputError, match=r"Python 3.9.18.*>=3.11"):
        requirements.check_python(replace(head, python_version="3.9.18"), "it")
    with pytest.raises(InputError, match=r"Ray 2.61.0, and .* ray==2.70"):
        requirements.check_ray("2.61.0", file_of(tmp_path, "Ray==2.70").requirements, "it")
    requirements.check_python(newer := replace(having(head, torch=torch.__version__), python_version="3.99.0"), "it")
    assert "cluster's Python 3.99.0 (" in requirements.version_note(newer)


def test_a_requirements_file_may_include_another_and_name_an_index(tmp_path):
    (tmp_path / "base.txt").write_text("--extra-index-url https://me:pw@example.invalid\neinops")
    read = file_of(tmp_path, "\ufeff-r base.txt\r\n\r\ntimm>=1")
    assert list(map(str, read.requirements)) == ["einops", "timm>=1"]
    assert read.options == ["--extra-index-url https://me:pw@example.invalid"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\n-e .", "needs.txt:2: expected a package"), ("-r needs.txt", "includes itself"), ("-r no", "cannot read")],
)
def test_a_requirements_file_that_cannot_work_on_a_cluster_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        file_of(tmp_path, text)


@given(st.lists(st.sampled_from(["$", "{", "}", "PATH", "UNSET", "=", " ", "\\", "é"])).map("".join))
def test_a_value_survives_rays_expansion_of_variables(value):
    update_envs({"A_TEST_VALUE": job_variables([f"A_TEST_VALUE={value}"])["A_TEST_VALUE"]})
    assert os.environ.pop("A_TEST_VALUE") == value


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("hf_hunter2", "number 1: no such"),
        ("hunter2/+x", "number 1 is neither"),
        ("NOT_SET_HERE", "NOT_SET_HERE: no such"),
        ("RAY_AUTH_TOKEN=hunter2", "RAY_AUTH_TOKEN: the cluster"),
    ],
)
def test_a_bad_flag_is_refused_without_repeating_a_secret(flag, message):
    with pytest.raises(InputError, match=message) as refusal:
        job_variables([flag])
    assert "hunter2" not in str(refusal.value)


def test_only_the_variables_of_the_configs_trackers_that_stay_here_are_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WANDB_API_KEY": "k", "WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": "u"})
    assert unpassed_tracker_variables(["wandb"], job_variables(["WANDB_API_KEY"])) == ["WANDB_MODE"]
    assert unpassed_tracker_variables([], {}) == []
