import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray._private.utils import update_envs

from orchestrator.errors import InputError
from orchestrator.launch.jobs.requirements import job_variables, trackers_variables_left_here


@given(st.lists(st.sampled_from(["$", "{", "}", "PATH", "UNSET", "=", " ", "\\", "é"])).map("".join))
def test_a_value_survives_rays_expansion_of_variables(value):
    update_envs({"A_TEST_VALUE": job_variables([f"A_TEST_VALUE={value}"])["A_TEST_VALUE"]})
    assert os.environ.pop("A_TEST_VALUE") == value


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("hf_hunter2", "--env number 1: no such variable"),
        ("hunter2/+x", "--env number 1 is neither"),
        ("NOT_SET_HERE", "--env NOT_SET_HERE: no such variable"),
        ("RAY_AUTH_TOKEN=hunter2", "the cluster sets this itself"),
    ],
)
def test_a_bad_flag_is_refused_without_repeating_a_secret(flag, message):
    with pytest.raises(InputError, match=message) as refusal:
        job_variables([flag])
    assert "hunter2" not in str(refusal.value)


def test_only_the_variables_of_the_configs_trackers_that_stay_here_are_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WANDB_API_KEY": "k", "WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": "u"})
    assert trackers_variables_left_here(["wandb"], job_variables(["WANDB_API_KEY"])) == ["WANDB_MODE"]
    assert trackers_variables_left_here([], {}) == []
