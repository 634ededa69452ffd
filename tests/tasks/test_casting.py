import warnings

import pytest
import torch

from orchestrator import InputError
from orchestrator.tasks.casting import cast_weights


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
