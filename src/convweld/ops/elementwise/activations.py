"""The activations as data, and in plain PyTorch: the specification of `kernels/activations.py`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    name: str = "none"
    slope: float = 0.0  # leaky_relu's, elu's alpha, or the constant of "times"

    @property
    def is_linear(self) -> bool:
        """Whether its gradient does not depend on its input."""
        return self.name in ("none", "times")

    @property
    def is_learned(self) -> bool:
        """Whether its slopes are a tensor: one for each channel, or one that they share."""
        return self.name in ("prelu", "prelu_shared")


SQUASHES = ("sigmoid", "hardsigmoid")  # those that may end a gate
# One bit says what these do to a gradient.
MASKED = ("relu", "relu6", "leaky_relu")
# And these stop it or leave it alone, so that doing it twice changes nothing.
ZEROING = ("relu", "relu6")
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "mish": F.mish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "hardsigmoid": F.hardsigmoid,
}


def activate(value: Tensor, act: Activation, slopes: Tensor | None = None) -> Tensor:
    if slopes is not None:
        return F.prelu(value, slopes)
    if act.name == "leaky_relu":
        return F.leaky_relu(value, act.slope)
    if act.name == "times":
        return value * act.slope
    if act.name == "elu":
        return F.elu(value, act.slope)
    if act.name == "gelu_tanh":
        return F.gelu(value, approximate="tanh")
    return value if act.name == "none" else _FUNCTIONS[act.name](value)
