"""One kernel for upsampling and average pools, forward and backward.

Along an axis, `_weight` says how much an input pixel counts in an output pixel. Forward gathers inputs for each output,
and backward gathers outputs for each input with the same weights. So there are no atomics, and the bits repeat.

RULE is an `axes.Rule`. An `axis` is (the input's side, the output's side, scale, inverse, slack). The three
axes are called deep, down and across.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, at_rows, first_channel, in_depth, locate, locate_plane, narrow
from convweld.runtime.launcher import kernel


@triton.jit
def _position(out: tl.tensor, axis: tl.tuple, RULE: tl.constexpr) -> tl.tensor:
    """Where an output pixel lies among the input's, with PyTorch's own roundings."""
    if RULE[0] == "linear":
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
        LEAD: tl.constexpr = 1.0 if RULE[0] == "corners" else 0.5 if RULE[0] == "linear" else 0.0
        CENTRE: tl.constexpr = 0.5 if RULE[0] == "linear" or RULE[0] == "nearest-exact" else 0.0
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
    elif RULE[0] == "linear" or RULE[0] == "corners":
        share = _position(out, axis, RULE) - first.to(tl.float32)
        second = tl.minimum(first + 1, axis[0] - 1)
        return tl.where(pixel == first, 1.0 - share, 0.0) + tl.where(pixel == second, share, 0.0)
    else:
        return tl.where(pixel == first, 1.0, 0.0)


@triton.jit
def _axis(x_side: tl.tensor, side: tl.tensor, numbers: tl.tuple, BACKWARD: tl.constexpr) -> tl.tuple:
    """In backward, the map that is read has the output's side."""
    if BACKWARD:
        return side, x_side, numbers[0], numbers[1], numbers[2]
    else:
        return x_side, side, numbers[0], numbers[1], numbers[2]


@triton.jit
def _share(
    target: tl.tensor, source: tl.tensor, axis: tl.tuple, RULE: tl.constexpr, BACKWARD: tl.constexpr
) -> tl.tensor:
    """The source's weight in the target, which is zero for a source outside the map."""
    if BACKWARD:
        return tl.where(source < axis[1], _weight(source, target, axis, RULE), 0.0)
    else:
        return tl.where((source >= 0) & (source < axis[0]), _weight(target, source, axis, RULE), 0.0)


@triton.jit
def _tap(
    target: tl.tensor, step: tl.tensor, axis: tl.tuple, RULE: tl.constexpr, BACKWARD: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The `step`-th pixel that the target gathers, and its weight."""
    source = (_first_output(target, axis, RULE) if BACKWARD else _first_input(target, axis, RULE)) + step
    return source, _share(target, source, axis, RULE, BACKWARD)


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


@triton.jit
def _blended(totals: tl.tuple, weight: tl.tensor, parts: tl.tuple) -> tl.tuple:
    """A NaN stays out of the rows where its weight is zero."""
    found: tl.tuple = ()
    for group in tl.static_range(len(totals)):
        found += (tl.where(weight != 0.0, totals[group] + weight * parts[group], totals[group]),)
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
    x_depth: tl.int32,
    x_height: tl.int32,
    x_width: tl.int32,
    depth: tl.int32,
    height: tl.int32,
    width: tl.int32,
    by_depth: tl.int64,
    by_height: tl.int64,
    by_width: tl.int64,
    deep_reach: tl.int32,
    deep_scale: tl.float32,
    deep_inverse: tl.float32,
    deep_slack: tl.float32,
    down_reach: tl.int32,
    down_scale: tl.float32,
    down_inverse: tl.float32,
    down_slack: tl.float32,
    across_reach: tl.int32,
    across_scale: tl.float32,
    across_inverse: tl.float32,
    across_slack: tl.float32,
    DEEP: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    PLANES: tl.constexpr,
    DOWN_TAPS: tl.constexpr,
    ACROSS_TAPS: tl.constexpr,
    ONE_ROUND: tl.constexpr,
    BACKWARD: tl.constexpr,
    LANES: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads x (shared pixels meet in the caches) and z, and writes a depth × height × width map. One tile a program.
    # Taps are unrolled a few at a time, so that their loads are in flight together, and one of weight zero loads
    # nothing. Where loads are narrow, a thread takes a channel in each of several groups of LANES, which then share the
    # arithmetic that finds a pixel's taps.
    # A row is a cell of pixels at one place in PLANES neighbouring planes. Each plane of x is resampled once for all of
    # them. If ONE_ROUND of taps covers a plane, the compiler also finds those taps once for all planes.
    GROUPS: tl.constexpr = BLOCK_CHANNELS // LANES
    HAS_DEPTH: tl.constexpr = DEEP[0] != "same"
    if not HAS_DEPTH:
        x_depth, depth, deep_reach = 1, 1, 1
    if ONE_ROUND:
        down_reach, across_reach = 1, 1
    channels = aligned(channels, ALIGN)
    channel = first_channel(channels, BLOCK_CHANNELS) + tl.arange(0, LANES)[None, :]
    row = tl.program_id(0) // tl.cdiv(channels, BLOCK_CHANNELS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    image, line, place = locate(row, height, width, by_height, by_width)
    sample, cell = locate_plane(image, tl.cdiv(depth, PLANES), by_depth, HAS_DEPTH)
    front = cell * PLANES
    pixel = ((sample * depth + front) * height + line) * width + place if PLANES > 1 else row
    deep = _axis(x_depth, depth, (deep_scale, deep_inverse, deep_slack), BACKWARD)
    down = _axis(x_height, height, (down_scale, down_inverse, down_slack), BACKWARD)
    across = _axis(x_width, width, (across_scale, across_inverse, across_slack), BACKWARD)
    zeros: tl.tuple = ()
    for _ in tl.static_range(GROUPS):
        zeros += (tl.zeros((BLOCK_ROWS, LANES), tl.float32),)
    totals: tl.tuple = ()
    for behind in tl.static_range(PLANES):
        if z_ptr is not None:
            z_at = at_rows(z_ptr, pixel + behind * height * width, z_pitch, channel, ALIGN)
            totals += (_gathered(zeros, z_at, 1.0, (row < rows) & (front + behind < depth), channel, channels),)
        else:
            totals += (zeros,)
    for step in range(deep_reach):
        x_plane, plane_weight = _tap(front, step, deep, DEEP, BACKWARD)
        counts = (row < rows) & (in_depth(x_plane, x_depth) if PLANES > 1 else plane_weight != 0.0)
        sums = zeros if HAS_DEPTH else totals[0]
        for above in range(0, down_reach, DOWN_TAPS):
            for before in range(0, across_reach, ACROSS_TAPS):
                for lower in tl.static_range(DOWN_TAPS):
                    x_line, line_weight = _tap(line, above + lower, down, DOWN, BACKWARD)
                    for later in tl.static_range(ACROSS_TAPS):
                        x_place, weight = _tap(place, before + later, across, ACROSS, BACKWARD)
                        weight *= line_weight
                        x_pixel = ((sample * x_depth + x_plane) * x_height + x_line) * x_width + x_place
                        at = at_rows(x_ptr, x_pixel, x_pitch, channel, ALIGN)
                        sums = _gathered(sums, at, weight, counts & (weight != 0.0), channel, channels)
        blends: tl.tuple = ()
        for behind in tl.static_range(PLANES):
            share = _share(front + behind, x_plane, deep, DEEP, BACKWARD)
            blends += (_blended(totals[behind], share, sums) if HAS_DEPTH else sums,)
        totals = blends
    for behind in tl.static_range(PLANES):
        out_at = at_rows(out_ptr, pixel + behind * height * width, out_pitch, channel, ALIGN)
        for group in tl.static_range(GROUPS):
            inside = (row < rows) & (front + behind < depth) & (channel + group * LANES < channels)
            tl.store(out_at + group * LANES, narrow(totals[behind][group], out_ptr.dtype.element_ty), mask=inside)
