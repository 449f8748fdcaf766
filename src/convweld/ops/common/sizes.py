"""Integer arithmetic for launch rules."""

import math
from typing import Any


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def bucket(count: int) -> int:
    """The nearest power of two. Sizes in one bucket share a tuned plan."""
    return 1 << round(math.log2(max(count, 1)))


def alignment(*counts: int) -> int:
    """The largest of 1, 2, 4 and 8 that divides every count: how many elements one load may take."""
    return math.gcd(8, *counts)


def fitting_block(count: int, smallest: int, largest: int) -> int:
    """The largest power of two in the range whose tiles cover `count` with at most a quarter of their lanes idle."""
    least = ceil_div(count, smallest) * smallest
    block = largest
    while block > smallest and ceil_div(count, block) * block > 1.34 * least:
        block //= 2
    return block


def divider(divisor: int) -> tuple[int, int]:
    """The multiplier (as a signed 32-bit integer) and shift with which `kernels.divide` divides by `divisor`."""
    shift = (divisor - 1).bit_length()
    multiplier = (1 << 32) * ((1 << shift) - divisor) // divisor + 1
    return multiplier - (1 << 32) * (multiplier >= 1 << 31), shift


def grid_dividers(height: int, width: int) -> dict[str, int]:
    """The arguments with which `kernels.locate` takes rows of a height × width grid apart: a divider in each int64."""
    packed = [shift << 32 | multiplier & 0xFFFFFFFF for multiplier, shift in (divider(height), divider(width))]
    return {"by_height": packed[0], "by_width": packed[1]}


def in_three_axes(values: Any, missing: int = 1) -> tuple[int, int, int]:
    """Sides, or a setting with one entry an axis, as (depth, height, width). A 1-D map is one line of one plane."""
    depth, height, width = (missing, missing, *values)[-3:]
    return depth, height, width


def volume_dividers(depth: int, height: int, width: int) -> dict[str, int]:
    """Those of `grid_dividers`, and the one for `kernels.locate_plane`."""
    return {"by_depth": grid_dividers(depth, 1)["by_height"], **grid_dividers(height, width)}


def output_sides(sides: Any, taps: Any, stride: Any, padding: Any, dilation: Any) -> list[int]:
    """Each argument has one entry an axis. Sizes may be symbolic."""
    return [
        (sides[axis] + padding[axis][0] + padding[axis][1] - dilation[axis] * (taps[axis] - 1) - 1) // stride[axis] + 1
        for axis in range(len(sides))
    ]


def same_padding(side: int, taps: int, stride: int, dilation: int) -> tuple[int, int]:
    """The padding that gives ceil(side / stride) outputs. Where it is odd, the larger part goes after."""
    span = dilation * (taps - 1)
    total = span if stride == 1 else max(span - (side - 1) % stride, 0)
    return total // 2, total - total // 2


def is_dense(shape: Any, strides: Any) -> bool:
    """Whether the elements fill their memory, in any order of the axes, with no gap and no overlap."""
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != covered:
            return False
        covered *= size
    return True


def gradient_strides(shape: Any, strides: Any) -> Any:
    """As autograd lays out a parameter's gradient: like the parameter if that is dense, and else row-major."""
    return strides if is_dense(shape, strides) else tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def pooled_side(side: Any, size: int, stride: int, padding: int, ceil_mode: bool) -> Any:
    """With `ceil_mode` the last window may overhang, but it starts before the padding at the end does."""
    overhang = min(stride - 1, size - padding - 1) if ceil_mode else 0
    return (side + 2 * padding - size + overhang) // stride + 1
