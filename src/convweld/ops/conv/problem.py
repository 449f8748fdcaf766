"""The description of a convolution that a norm follows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from convweld.ops.common.sizes import output_sides, same_padding
from convweld.ops.common.tensors import Pair, Shape
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.device import Device

STEM_CHANNELS = 4


class Window(NamedTuple):
    """A convolution's settings, one entry an axis."""

    stride: tuple[int, ...]
    padding: (
        tuple[int, ...] | str
    )  # "same" pads no less after than before, at any stride, and gives ceil(size / stride)
    dilation: tuple[int, ...]
    groups: int

    def sides(self, size: Any, taps: Any) -> Any:
        """Each axis's padding as (before, after). Sizes may be symbolic."""
        if self.padding == "same":
            return tuple(map(same_padding, size, taps, self.stride, self.dilation))
        return tuple((0, 0) for _ in size) if self.padding == "valid" else tuple((pad, pad) for pad in self.padding)


@dataclass(frozen=True)
class ConvProblem:
    """Feature maps are dense, channels-last and aligned to 16 bytes. There is no bias: the pass after it takes that.

    Sides and settings have two entries, or three for a window in a volume.
    """

    device: Device
    dtype: torch.dtype  # of the feature maps and their gradients
    input: Shape
    weight: Shape
    weight_dtype: torch.dtype
    weight_strides: Shape
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (top, bottom), (left, right)
    dilation: Pair = (1, 1)
    groups: int = 1
    tf32: bool = False
    moments: bool = False  # forward should gather the output's per-channel moments, if it can
    segments: int = 1  # the runs of rows that have moments of their own: one, or the samples
    accumulates: bool = False  # the data gradient is added onto a tensor that already holds another
    overwrites: bool = True  # and that tensor is free to overwrite
    epilogue: NormProblem | None = None  # a norm with known statistics for forward to apply
    paired: bool = False  # and a shortcut's 1×1 product to add, in the same kernel
    masked: bool = False  # the data gradient is zero where x's own mask says so
    pitch: int = 0  # of the map that the pass writes, if that is a channel slice of a wider one
    is_linear: bool = False  # it stands for a linear layer
    unfolded: tuple[int, ...] = ()  # the input's real sides, if it has one or three that are seen as a plane
    from_data: bool = False  # the input of a window in a volume needs no gradient
    replayed: bool = False  # in a CUDA graph, where the vendor's call costs the host nothing

    @property
    def layout(self) -> str:
        return "channels_last"

    @cached_property
    def output(self) -> Shape:
        sides = output_sides(self.input[2:], self.weight[2:], self.stride, self.padding, self.dilation)
        return self.input[0], self.weight[0], *sides  # type: ignore[return-value]

    @property
    def folded(self) -> bool:
        """Whether the tensors have other ranks than the shapes here."""
        return bool(self.unfolded) or self.is_linear

    @property
    def unfolded_input(self) -> tuple[int, ...]:
        return (*self.input[:2], *self.unfolded) if self.unfolded else self.input

    @property
    def unfolded_output(self) -> tuple[int, ...]:
        return (*self.output[:2], *{0: self.output[2:], 1: self.output[3:], 3: self.unfolded}[len(self.unfolded)])

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.input[1] > 1


class AroundConv:
    """A problem that is a convolution and more. The registry and the rules read these facts off the convolution."""

    conv: ConvProblem

    @property
    def device(self) -> Device:
        return self.conv.device

    @property
    def dtype(self) -> torch.dtype:
        return self.conv.dtype

    @property
    def layout(self) -> str:
        return self.conv.layout

    @property
    def channels(self) -> int:
        return self.conv.input[1]

    @property
    def filters(self) -> int:
        return self.conv.weight[0]


def in_a_plane(problem: Any) -> ConvProblem:
    """In channels-last, a line is a plane of one row, and to a 1×1×1 filter a volume is a tall plane."""
    samples, sides = problem.input[:2], problem.input[2:]
    if len(sides) == 1:
        return replace(
            problem, input=(*samples, 1, *sides), weight=(*problem.weight[:2], 1, problem.weight[2]),
            weight_strides=(*problem.weight_strides, problem.weight_strides[2]), stride=(1, *problem.stride),
            padding=((0, 0), *problem.padding), dilation=(1, *problem.dilation), unfolded=sides,
        )  # fmt: skip
    if len(sides) == 3 and set(problem.weight[2:] + problem.stride) == {1} and not any(map(any, problem.padding)):
        return replace(
            problem, input=(*samples, sides[0] * sides[1], sides[2]), weight=problem.weight[:4],
            weight_strides=problem.weight_strides[:4], stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1),
            unfolded=sides,
        )  # fmt: skip
    return problem


def is_planar(problem: ConvProblem) -> bool:
    """Whether it has two axes, or a window of one pixel."""
    return len(problem.input) == 4 and (not problem.unfolded or problem.weight[2:] == (1, 1))


def keeps_mask(problem: ConvProblem) -> bool:
    return bool(problem.epilogue and problem.epilogue.differentiable and problem.epilogue.tail.after.name != "none")


def is_grouped(problem: ConvProblem) -> bool:
    return problem.groups > 1 and is_planar(problem)


def is_stem(problem: ConvProblem) -> bool:
    """Whether the input has so few channels that our kernels fold a row of the filter into one product.

    In a volume they have no data gradient, and no gain in float32.
    """
    in_volume = problem.from_data and problem.dtype.itemsize == 2
    return (is_planar(problem) or in_volume) and problem.input[1] <= STEM_CHANNELS and 1 < problem.weight[-1] <= 16
