"""How one axis is resampled, in the terms that the kernel takes. All of it is arithmetic on the host."""

import math
import struct
from typing import NamedTuple

from convweld.ops.common.sizes import ceil_div
from convweld.ops.resample.problem import AdaptivePool, AveragePool, Resampling, Resize, WindowProblem

# Up to this side, float32 finds a pixel's place to within a hundredth of a pixel, and two sides' product fits in int32.
LONGEST_SIDE = 2**15
_SLACK = 0.25


class Rule(NamedTuple):
    """What a kernel is compiled for."""

    kind: str  # a mode of upsampling, "corners", "average", "adaptive" or "same"
    size: int = 1
    stride: int = 1
    padding: int = 0
    counts_padding: bool = False


class Axis(NamedTuple):
    rule: Rule
    reach: int  # the most pixels that one pixel gathers from
    scale: float = 1.0  # input pixels to an output pixel
    inverse: float = 1.0
    slack: float = 0.0  # how much earlier backward starts to look, where the scale is rounded


SAME = Axis(Rule("same"), 1)


def _in_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _resized(settings: Resize, axis: int, side: int, out_side: int, backward: bool) -> Axis:
    """The scale is PyTorch's to the bit, since it decides which pixel is the nearest."""
    if settings.align_corners:
        scale = (side - 1) / (out_side - 1) if out_side > 1 else 0.0
    else:
        scale = 1 / settings.factor[axis] if settings.factor else side / out_side
    rule, scale = Rule("corners" if settings.align_corners else settings.mode), _in_float32(scale)
    span = 2 if settings.mode == "bilinear" else 1
    if not backward:
        return Axis(rule, span, scale)
    if scale == 0:
        return Axis(rule, out_side, scale, 0.0)
    slack = 0.0 if math.frexp(scale)[0] == 0.5 else _SLACK
    return Axis(rule, min(math.ceil(span / scale + 2 * slack), out_side), scale, 1 / scale, slack)


def axis_of(problem: WindowProblem[Resampling], axis: int, backward: bool) -> Axis:
    settings, side, out_side = problem.settings, problem.input[2 + axis], problem.output[2 + axis]
    if isinstance(settings, AveragePool):
        size, stride = settings.size[axis], settings.stride[axis]
        rule = Rule("average", size, stride, settings.padding[axis], settings.count_include_pad)
        return Axis(rule, ceil_div(size, stride) if backward else size)
    if isinstance(settings, AdaptivePool):
        gathered, gathering = (out_side, side) if backward else (side, out_side)
        return Axis(Rule("adaptive"), ceil_div(gathered, gathering) + (gathered % gathering != 0))
    return _resized(settings, axis, side, out_side, backward)
