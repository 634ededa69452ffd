"""Casting a new model's weights to the type that `training.precision` trains in."""

from torch import nn


def cast_weights(model: nn.Module, precision: str) -> nn.Module:
    return model.double() if precision == "float64" else model.float()
