"""How one axis is resampled, in the terms that the kernel takes. All of it is arithmetic on the host."""

import math
import struct
from typing import NamedTuple

from convweld.ops.common.sizes import ceil_div
from convweld.ops.resample.problem import AdaptivePool, AveragePool, Resampling, Resize, WindowProblem

# Up to this side, float32 holds the centre of every pixel.
LONGEST_SIDE = 2**23
_SHARED_PLANES = 4


class Rule(NamedTuple):
    """What a kernel is compiled for."""

    kind: str  # "nearest", "nearest-exact", "linear", "corners", "average", "adaptive" or "same"
    size: int = 1
    stride: int = 1
    padding: int = 0
    counts_padding: bool = False


class Axis(NamedTuple):
    rule: Rule
    reach: int  # the most pixels that one cell gathers from
    scale: float = 1.0  # input pixels to an output pixel
    inverse: float = 1.0
    slack: float = 0.0  # how much earlier backward starts to look, where the scale is rounded
    cell: int = 1  # neighbouring pixels that gather together


SAME = Axis(Rule("same"), 1)


def _in_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _slack(scale: float, side: int) -> float:
    """A bound on the error of a place along this side. It takes fewer than eight roundings, or none."""
    return 0.0 if math.frexp(scale)[0] == 0.5 else max(0.25, 8 * 2**-24 * side)


def _resized(settings: Resize, axis: int, side: int, out_side: int, backward: bool) -> Axis:
    """The scale is PyTorch's to the bit, since it decides which pixel is the nearest."""
    if settings.align_corners:
        scale = (side - 1) / (out_side - 1) if out_side > 1 else 0.0
    else:
        scale = 1 / settings.factor[axis] if settings.factor else side / out_side
    rule = Rule("corners" if settings.align_corners else "linear" if settings.is_linear else settings.mode)
    scale, span = _in_float32(scale), 2 if settings.is_linear else 1
    if not backward:
        return Axis(rule, span, scale)
    if scale == 0:
        return Axis(rule, out_side, scale, 0.0)
    slack = _slack(scale, out_side)
    return Axis(rule, min(math.ceil(span / scale + 2 * slack), out_side), scale, 1 / scale, slack)


def _axis_of(problem: WindowProblem[Resampling], axis: int, backward: bool) -> Axis:
    settings, side, out_side = problem.settings, problem.input[2 + axis], problem.output[2 + axis]
    if isinstance(settings, AveragePool):
        size, stride = settings.size[axis], settings.stride[axis]
        rule = Rule("average", size, stride, settings.padding[axis], settings.count_include_pad)
        return SAME if size == stride == 1 else Axis(rule, ceil_div(size, stride) if backward else size)
    if isinstance(settings, AdaptivePool):
        gathered, gathering = (out_side, side) if backward else (side, out_side)
        return Axis(Rule("adaptive"), ceil_div(gathered, gathering) + (gathered % gathering != 0))
    is_same = settings.factor is not None and settings.factor[axis] == 1
    return SAME if is_same else _resized(settings, axis, side, out_side, backward)


def axes_of(problem: WindowProblem[Resampling], backward: bool) -> list[Axis]:
    """Depth, height and width. Nothing happens along those that the map lacks."""
    axes = [_axis_of(problem, axis, backward) for axis in range(len(problem.input) - 2)]
    return [SAME] * (3 - len(axes)) + axes


def in_cells(axis: Axis, side: int, backward: bool) -> Axis:
    """In linear upsampling, neighbours gather mostly the same pixels, so a cell of them reaches little further than
    one does. `side` is that of the map which is gathered."""
    if axis.rule.kind not in ("linear", "corners") or not 0 < axis.scale < 1:
        return axis
    further = (_SHARED_PLANES - 1) * (axis.inverse if backward else axis.scale) + 2 * _slack(axis.scale, side)
    return axis._replace(reach=min(axis.reach + math.ceil(further), side), cell=_SHARED_PLANES)
