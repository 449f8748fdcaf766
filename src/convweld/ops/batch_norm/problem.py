"""Descriptions of a batch norm and of the elementwise work after it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from convweld.ops.common.tensors import Pair, Shape
from convweld.runtime.device import Device


class Activation(NamedTuple):
    name: str = "none"
    slope: float = 0.0  # leaky_relu's


STATISTICS = 5  # rows of the table that finalize writes: see kernels/elementwise.py
ACTIVATIONS = ("relu", "relu6", "silu", "hardswish", "gelu", "gelu_tanh", "leaky_relu")
# One bit says what these do to a gradient.
MASKED = ("relu", "relu6", "leaky_relu")
# And these stop it or leave it alone, so that doing it twice changes nothing.
ZEROING = ("relu", "relu6")


class MaxPool(NamedTuple):
    size: Pair
    stride: Pair
    padding: Pair

    def output(self, shape: Shape) -> Shape:
        height, width = (
            (side + 2 * padding - size) // stride + 1
            for side, size, stride, padding in zip(shape[2:], *self, strict=True)
        )
        return shape[0], shape[1], height, width


class Tail(NamedTuple):
    """What follows a norm: `after(sample_scale · act(normed) + residual)`, or `pool(act(normed))`."""

    act: Activation = Activation()
    scaled: bool = False  # by one factor a sample, as in drop-path
    residual: torch.dtype | None = None
    residual_normed: bool = False  # the residual has a norm of its own, applied on the way
    after: Activation = Activation()
    pool: MaxPool | None = None

    @property
    def keeps_mask(self) -> bool:
        """Whether forward keeps a bit an element, so that backward need not read the residual."""
        return self.after.name in MASKED and not self.residual_normed

    @property
    def rereads_residual(self) -> bool:
        return self.residual_normed or not (self.keeps_mask or self.after.name == "none")


@dataclass(frozen=True)
class NormProblem:
    """Feature maps are dense, channels-last and aligned to 16 bytes."""

    device: Device
    dtype: torch.dtype
    shape: Shape
    out_dtype: torch.dtype
    tail: Tail = Tail()  # noqa: RUF009 (a tuple)
    cumulative: bool = False  # the running statistics are plain averages
    differentiable: bool = True

    @property
    def layout(self) -> str:
        return "channels_last"

    @property
    def rows(self) -> int:
        return self.shape[0] * self.shape[2] * self.shape[3]

    @property
    def channels(self) -> int:
        return self.shape[1]

    @property
    def mask_shape(self) -> Pair:
        return self.rows, (self.channels + 31) // 32 * 4

    @cached_property
    def output(self) -> Shape:
        return self.tail.pool.output(self.shape) if self.tail.pool else self.shape


class Norm(NamedTuple):
    """A batch norm's tensors and settings for one call."""

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None
    counter: torch.Tensor | None  # num_batches_tracked, if this call advances it
    batch_statistics: bool
    momentum: float | None  # None for a cumulative average
    eps: float
    promotes: bool = False  # the output takes the parameters' dtype if that is wider, as FrozenBatchNorm2d's does
    group: Any = None  # the process group of the ranks that share their statistics
