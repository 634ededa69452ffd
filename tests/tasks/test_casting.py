import warnings

import pytest
import torch

from orchestrator import InputError
from orchestrator.tasks.casting import cast_weights
from tests.support.runs import weights
from tests.support.sharded import gap, plain_stack, stack


def model_of(dtype):
    return torch.nn.ParameterDict({"own": torch.ones(2, dtype=dtype), "usual": torch.ones(2)})


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        (torch.float32, "float64", torch.float64),
        (torch.float32, "bfloat16", torch.float32),
        (torch.float64, "float64", torch.float64),
        (torch.complex64, "float64", torch.complex128),
        (torch.complex64, "float32", torch.complex64),
    ],
)
def test_weights_follow_the_precision_in_silence(dtype, precision, expected):
    with warnings.catch_warnings(action="error"):
        assert cast_weights(model_of(dtype), precision)["own"].dtype == expected


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [("bfloat16", "bfloat16", "float32"), ("float64", "float32", "float32"), ("complex128", "float32", "complex64")],
)
def test_a_cast_from_the_tasks_own_type_names_the_weight(dtype, precision, expected):
    with pytest.warns(UserWarning, match=f"own: cast from {dtype} to {expected}"):
        assert cast_weights(model_of(getattr(torch, dtype)), precision)["own"].dtype == getattr(torch, expected)


def test_a_model_that_allows_no_cast_is_refused():
    class Quantized(torch.nn.Module):
        def float(self):
            raise ValueError("not supported")

    with pytest.raises(InputError, match="not supported"):
        cast_weights(Quantized(), "float32")


def narrowed(model):
    for name, parameter in model.named_parameters():
        if not name.startswith(("temperature", "blocks.2.")):
            parameter.requires_grad_(False).data = parameter.data.bfloat16().double()


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_frozen_weights_are_held_in_16_bits_and_compute_as_their_rounded_values(ranks, tmp_path, sharding):
    config = stack(tmp_path, sharding, training={"frozen_dtype": "bfloat16"})
    config["task"]["freeze"] = ["embedding", "blocks.[01]"]
    ranks.train_in_parts(config, 2, 3)
    types = {name: parameter.dtype for name, parameter in weights(tmp_path).items()}
    assert (types["blocks.0.norm.weight"], types["blocks.2.up.weight"]) == (torch.bfloat16, torch.float64)
    assert gap(tmp_path, plain_stack(prepare=narrowed)[-1]) < 1e-10


def test_what_the_config_unfreezes_stays_wide_and_what_the_task_does_is_refused(ranks, tmp_path):
    config = stack(tmp_path / "config", "none", training={"frozen_dtype": "bfloat16"})
    config["task"] |= {"freeze": ["blocks.[01]"], "unfreeze": {"after": "2 steps", "parts": "blocks.1"}}
    ranks.train(config, 1)
    assert [weights(tmp_path / "config")[f"blocks.{n}.gain"].dtype for n in (0, 1)] == [torch.bfloat16, torch.float64]
    with pytest.raises(InputError, match=r"frozen_dtype holds blocks\.1\.gain.*task\.unfreeze"):
        ranks.train(stack(tmp_path / "task", "none", "unfreezes", training={"frozen_dtype": "bfloat16"}), 1)
