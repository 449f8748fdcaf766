"""What a caller hands over to run a chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from convweld.ops.batch_norm.problem import Activation, MaxPool, Norm
from convweld.ops.common.sizes import same_padding
from convweld.ops.common.tensors import Pair
from convweld.ops.gate.problem import Gate


class Window(NamedTuple):
    """A convolution's settings."""

    stride: Pair
    padding: Pair | str  # "same" is (top, left) ≤ (bottom, right), at any stride, and gives ceil(size / stride)
    dilation: Pair
    groups: int

    def sides(self, size: tuple[int, ...], taps: tuple[int, ...]) -> tuple[Pair, Pair]:
        """The padding as (top, bottom), (left, right)."""
        if not isinstance(self.padding, str):
            return (self.padding[0], self.padding[0]), (self.padding[1], self.padding[1])
        if self.padding == "valid":
            return (0, 0), (0, 0)
        rows, columns = (
            same_padding(size[axis], taps[axis], self.stride[axis], self.dilation[axis]) for axis in (0, 1)
        )
        return rows, columns


class Layer(NamedTuple):
    """A norm, with the convolution before it and the gate after its activation, if it has them."""

    weight: Tensor | None
    bias: Tensor | None
    window: Window | None
    norm: Norm
    gate: Gate | None = None

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        own = (self.weight, self.bias, self.norm.weight, self.norm.bias)
        return own if self.gate is None else own + self.gate[:4]

    def with_parameters(self, parameters: Sequence[Any]) -> "Layer":
        weight, bias, gamma, beta, *rest = parameters
        gate = self.gate and Gate._make((*rest, *self.gate[4:]))
        return Layer(weight, bias, self.window, Norm(gamma, beta, *self.norm[2:]), gate)


class Pattern(NamedTuple):
    """How a chain's layers connect.

    Layer i takes layer i − 1's output and ends in `acts[i]`, or in a gate after that. Without a gate, the last one's
    output is then either pooled, or scaled sample by sample, added to z and passed through `after`. With `shortcut`,
    z first goes through one more layer.
    """

    acts: tuple[Activation, ...]
    shortcut: bool = False
    after: Activation = Activation()
    pool: MaxPool | None = None
    adds_in_place: bool = False  # `out += z`, which keeps out's dtype
    channels_last: bool = False  # the output's layout; otherwise it follows x's
