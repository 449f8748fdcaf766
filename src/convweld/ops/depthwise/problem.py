"""The description of a 2-D or 3-D depthwise convolution. A 1-D convolution is a 2-D one of height 1."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from convweld.ops.common.sizes import output_sides
from convweld.ops.common.tensors import Pair
from convweld.ops.elementwise.activations import Activation
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, map_form, table_form

Shape = tuple[int, ...]  # samples or filters, channels, and two or three sides
Padding = tuple[Pair, ...]  # before and after, for each axis


def memory_format(axes: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last_3d if axes == 3 else torch.channels_last


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a pass: tap k joins output o to input i where o·down + k·dilation − pad = i·up.

    Forward has `down` for its stride. The data gradient is the same filter with `up` for its stride and its taps
    reversed. Kernels take this record as a compile-time constant.
    """

    taps: int
    down: int
    up: int
    dilation: int
    pad: int

    @property
    def lead(self) -> int:
        """How many inputs before the first one the window of output 0 starts."""
        return self.pad // self.up

    @property
    def phase(self) -> int:
        return self.pad % self.up

    @property
    def depth(self) -> int:
        """How many steps of `down` inputs and `up` outputs one window spans."""
        return (self.reach(self.up) - 1) // self.down + 1

    def reach(self, outputs: int) -> int:
        """How many inputs, `dilation` apart, feed this many outputs, as far apart."""
        return ((outputs - 1) * self.down + self.taps - 1 - self.phase) // self.up + 1

    def transposed(self) -> "Axis":
        return Axis(self.taps, self.up, self.down, self.dilation, (self.taps - 1) * self.dilation - self.pad)


@dataclass(frozen=True)
class Filtering:
    """A pass that filters one feature map into another: the forward pass, or the data gradient."""

    source: Shape
    target: Shape
    rows: Axis
    columns: Axis
    transposed: bool = False
    depth: Axis | None = None  # None in 2-D


@dataclass(frozen=True)
class DepthwiseProblem:
    """Feature maps are dense in `layout` and aligned to 16 bytes. Weight and bias are in `dtype` when a pass runs."""

    device: Device
    dtype: torch.dtype
    layout: str  # "channels_last" or "nchw", at either rank
    input: Shape
    weight: Shape
    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    weight_dtype: torch.dtype  # of the weight's gradient, as are the strides
    weight_strides: tuple[int, ...]
    bias_dtype: torch.dtype | None = None  # of the bias's gradient; None without a bias
    moments: bool = False  # forward should gather the output's per-channel moments, if it can
    accumulates: bool = False  # the data gradient is added onto a tensor that already holds another
    before: Activation = Activation()  # noqa: RUF009 (the activation that made x, if dx is to go back through it)
    pitch: int = 0  # of the map that the pass writes, if that is a channel slice of a wider channels-last one

    @property
    def channels_last(self) -> bool:
        return self.layout == "channels_last"

    @property
    def memory_format(self) -> torch.memory_format:
        return memory_format(len(self.stride), self.channels_last)

    @property
    def multiplier(self) -> int:
        return self.weight[0] // self.input[1]

    @property
    def taps(self) -> int:
        return math.prod(self.weight[2:])

    def written(self, shape: Shape) -> Form:
        """The form of the map that a pass writes."""
        return map_form(shape, self.dtype, self.pitch) if self.channels_last else table_form(*shape, dtype=self.dtype)

    @property
    def packed_weight(self) -> Form:
        """Our kernels want the filters innermost."""
        filters, _, *taps = self.weight
        return Form(self.weight, (1, filters, *table_form(*taps, filters).strides[:-1]), self.dtype)

    @property
    def weight_gradient(self) -> Form:
        return Form(self.weight, self.weight_strides, self.weight_dtype)

    @cached_property
    def output(self) -> Shape:
        sides = output_sides(self.input[2:], self.weight[2:], self.stride, self.padding, self.dilation)
        return self.input[0], self.weight[0], *sides

    @cached_property
    def forward(self) -> Filtering:
        *depth, rows, columns = (
            Axis(taps, stride, 1, dilation if taps > 1 else 1, padding[0])
            for taps, stride, dilation, padding in zip(
                self.weight[2:], self.stride, self.dilation, self.padding, strict=True
            )
        )
        return Filtering(self.input, self.output, rows, columns, depth=depth[0] if depth else None)

    @cached_property
    def data_gradient(self) -> Filtering:
        rows, columns = self.forward.rows.transposed(), self.forward.columns.transposed()
        depth = self.forward.depth and self.forward.depth.transposed()
        return Filtering(self.output, self.input, rows, columns, transposed=True, depth=depth)
