"""What a caller hands over to run a chain."""

from typing import NamedTuple

from torch import Tensor

from convweld.ops.batch_norm.problem import Activation, MaxPool, Norm
from convweld.ops.common.tensors import Pair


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
        totals = [0, 0]
        if self.padding == "same":
            for axis in (0, 1):
                last_start = (size[axis] - 1) // self.stride[axis] * self.stride[axis]
                totals[axis] = max(last_start + self.dilation[axis] * (taps[axis] - 1) + 1 - size[axis], 0)
        return (totals[0] // 2, totals[0] - totals[0] // 2), (totals[1] // 2, totals[1] - totals[1] // 2)


class Layer(NamedTuple):
    """A norm, and the convolution before it if there is one."""

    weight: Tensor | None
    bias: Tensor | None
    window: Window | None
    norm: Norm

    @property
    def parameters(self) -> tuple[Tensor | None, ...]:
        return self.weight, self.bias, self.norm.weight, self.norm.bias

    def with_parameters(self, parameters: tuple[Tensor | None, ...]) -> "Layer":
        weight, bias, gamma, beta = parameters
        return Layer(weight, bias, self.window, Norm(gamma, beta, *self.norm[2:]))


class Pattern(NamedTuple):
    """How a chain's layers connect.

    Layer i takes layer i − 1's output and ends in `acts[i]`. The last one's output is then either pooled, or scaled
    sample by sample, added to z and passed through `after`. With `shortcut`, z first goes through one more layer.
    """

    acts: tuple[Activation, ...]
    shortcut: bool = False
    after: Activation = Activation()
    pool: MaxPool | None = None
    adds_in_place: bool = False  # `out += z`, which keeps out's dtype
    channels_last: bool = False  # the output's layout; otherwise it follows x's
