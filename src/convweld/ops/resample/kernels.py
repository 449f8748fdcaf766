"""One kernel for upsampling and average pools, forward and backward.

Along an axis, `_weight` says how much an input pixel counts in an output pixel. Forward gathers inputs for each output,
and backward gathers outputs for each input with the same weights. So there are no atomics, and the bits repeat.

RULE is an `axes.Rule`. An `axis` is (the input's side, the output's side, scale, inverse, slack).
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, at_rows, first_channel, locate, narrow
from convweld.runtime.launcher import kernel


@triton.jit
def _position(out: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tensor:
    """Where an output pixel lies among the input's, with PyTorch's own roundings."""
    if RULE[0] == "bilinear":
        return tl.maximum(axis[2] * (out.to(tl.float32) + 0.5) - 0.5, 0.0)
    elif RULE[0] == "nearest-exact":
        return axis[2] * (out.to(tl.float32) + 0.5)
    else:
        return axis[2] * out.to(tl.float32)


@triton.jit
def _first_input(out: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tensor:
    """It is negative where a window starts in the padding."""
    if RULE[0] == "same":
        return out
    elif RULE[0] == "average":
        return out * RULE[2] - RULE[3]
    elif RULE[0] == "adaptive":
        return out * axis[0] // axis[1]
    else:
        return tl.minimum(_position(out, axis, RULE).to(tl.int32), axis[0] - 1)


@triton.jit
def _first_output(pixel: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tensor:
    """No output before this one reads the pixel."""
    if RULE[0] == "same":
        return pixel
    elif RULE[0] == "average":
        return tl.maximum(pixel + (RULE[3] - RULE[1] + RULE[2]), 0) // RULE[2]
    elif RULE[0] == "adaptive":
        return pixel * axis[1] // axis[0]
    else:
        LEAD: tl.constexpr = 1.0 if RULE[0] == "corners" else 0.5 if RULE[0] == "bilinear" else 0.0
        CENTRE: tl.constexpr = 0.5 if RULE[0] == "bilinear" or RULE[0] == "nearest-exact" else 0.0
        return tl.maximum(tl.ceil((pixel.to(tl.float32) - LEAD) * axis[3] - CENTRE - axis[4]), 0.0).to(tl.int32)


@triton.jit
def _weight(out: tl.tensor, pixel: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tensor:
    first = _first_input(out, axis, RULE)
    if RULE[0] == "average" or RULE[0] == "adaptive":
        if RULE[0] == "adaptive":
            end = tl.cdiv((out + 1) * axis[0], axis[1])
        else:
            end = tl.minimum(first + RULE[1], axis[0] + (RULE[3] if RULE[4] else 0))
        count = end - (first if RULE[4] else tl.maximum(first, 0))
        return tl.where((pixel >= first) & (pixel < end), 1.0 / count.to(tl.float32), 0.0)
    elif RULE[0] == "bilinear" or RULE[0] == "corners":
        share = _position(out, axis, RULE) - first.to(tl.float32)
        second = tl.minimum(first + 1, axis[0] - 1)
        return tl.where(pixel == first, 1.0 - share, 0.0) + tl.where(pixel == second, share, 0.0)
    else:
        return tl.where(pixel == first, 1.0, 0.0)


@triton.jit
def _tap(
    target: tl.tensor, step: tl.tensor, axis: tl.tuple, RULE: tl.constexpr, BACKWARD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The `step`-th pixel that the target gathers, and its weight, which is zero outside the map."""
    if BACKWARD:
        source = _first_output(target, axis, RULE) + step
        return source, tl.where(source < axis[1], _weight(source, target, axis, RULE), 0.0)
    else:
        source = _first_input(target, axis, RULE) + step
        return source, tl.where((source >= 0) & (source < axis[0]), _weight(target, source, axis, RULE), 0.0)


@triton.jit
def _gathered(
    totals: tl.tuple, at: tl.tensor, weight: tl.tensor, counts: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tl.tuple:
    """Each group's total with one more pixel in it, in the rows where that `counts`."""
    found: tl.tuple = ()
    for group in tl.static_range(len(totals)):
        inside = counts & (channel + group * channel.shape[1] < channels)
        value = tl.load(at + group * channel.shape[1], mask=inside, other=0.0).to(tl.float32)
        found += (totals[group] + weight * value,)
    return found


@kernel
def resample(
    x_ptr: tl.tensor,
    z_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    x_pitch: tl.int32,
    z_pitch: tl.int32,
    out_pitch: tl.int32,
    x_height: tl.int32,
    x_width: tl.int32,
    height: tl.int32,
    width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    down_reach: tl.int32,
    down_scale: tl.float32,
    down_inverse: tl.float32,
    down_slack: tl.float32,
    across_reach: tl.int32,
    across_scale: tl.float32,
    across_inverse: tl.float32,
    across_slack: tl.float32,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    DOWN_TAPS: tl.constexpr,
    ACROSS_TAPS: tl.constexpr,
    BACKWARD: tl.constexpr,
    LANES: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads x (shared pixels meet in the caches) and z, and writes a height × width map. One tile a program. Taps are
    # unrolled a few at a time, so that their loads are in flight together, and one of weight zero loads nothing.
    # Where loads are narrow, a thread takes a channel in each of several groups of LANES, which then share the
    # arithmetic that finds a pixel's taps.
    GROUPS: tl.constexpr = BLOCK_CHANNELS // LANES
    channels = aligned(channels, ALIGN)
    channel = first_channel(channels, BLOCK_CHANNELS) + tl.arange(0, LANES)[None, :]
    row = tl.program_id(0) // tl.cdiv(channels, BLOCK_CHANNELS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    sample, line, place = locate(row, height, width, by_height, by_width)
    if BACKWARD:
        down = (height, x_height, down_scale, down_inverse, down_slack)
        across = (width, x_width, across_scale, across_inverse, across_slack)
    else:
        down = (x_height, height, down_scale, down_inverse, down_slack)
        across = (x_width, width, across_scale, across_inverse, across_slack)
    totals: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        totals += (tl.zeros((BLOCK_ROWS, LANES), tl.float32),)
    if z_ptr is not None:
        totals = _gathered(totals, at_rows(z_ptr, row, z_pitch, channel, ALIGN), 1.0, row < rows, channel, channels)
    for above in range(0, down_reach, DOWN_TAPS):
        for before in range(0, across_reach, ACROSS_TAPS):
            for lower in tl.static_range(DOWN_TAPS):
                x_line, line_weight = _tap(line, above + lower, down, DOWN, BACKWARD)
                for later in tl.static_range(ACROSS_TAPS):
                    x_place, weight = _tap(place, before + later, across, ACROSS, BACKWARD)
                    weight *= line_weight
                    at = at_rows(x_ptr, (sample * x_height + x_line) * x_width + x_place, x_pitch, channel, ALIGN)
                    totals = _gathered(totals, at, weight, (row < rows) & (weight != 0.0), channel, channels)
    out_at = at_rows(out_ptr, row, out_pitch, channel, ALIGN)
    for group in tl.static_range(GROUPS):
        inside = (row < rows) & (channel + group * LANES < channels)
        tl.store(out_at + group * LANES, narrow(totals[group], out_ptr.dtype.element_ty), mask=inside)
