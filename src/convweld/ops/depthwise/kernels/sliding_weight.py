"""Small kernels in registers: the weight and bias gradients, from one read of x and one of dy.

A lane (see `strips`) keeps a total for each tap, and the last rows of dy. A program sums its lanes once, at its end.
"""

import triton
import triton.language as tl

from convweld.ops.depthwise.kernels.partials import store_eight
from convweld.ops.depthwise.kernels.strips import (
    as_words,
    load_row,
    load_step,
    locate_strips,
    prefetch_row,
    prefetch_step,
    program_share,
    steps_inside,
    strip_of,
    widen_row,
)
from convweld.runtime.launcher import kernel


@triton.jit
def _correlate(totals: tl.tuple, row: tl.tuple, dy: tl.tuple, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """totals + the products of one input row and one gradient row, for one row of taps."""
    updated: tl.tuple = ()
    for tap in tl.static_range(COLUMNS.taps):
        total = totals[tap]
        for column in tl.static_range(TILE.width):
            if column * COLUMNS.down + tap >= TILE.first:
                if column * COLUMNS.down + tap - TILE.first < len(row):
                    total = tl.fma(row[column * COLUMNS.down + tap - TILE.first], dy[column], total)
        updated += (total,)
    return updated


@triton.jit
def add_row(total: tl.tensor, row: tl.tuple) -> tl.tensor:
    for column in tl.static_range(len(row)):
        total += row[column]
    return total


@triton.jit
def _load_gradient(
    strip: tl.tuple, step: tl.tensor, bounds: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    residue, end, height = bounds
    row = residue + step * ROWS.dilation
    return load_row(strip, row, (step >= 0) & (step < end) & (row < height), TILE.width, 0, COLUMNS)


@kernel
def depthwise_sliding_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    images: tl.int32,
    channels: tl.int32,
    source_height: tl.int32,
    source_width: tl.int32,
    source_image_stride: tl.int64,
    source_channel_stride: tl.int64,
    source_row_stride: tl.int64,
    target_height: tl.int32,
    target_width: tl.int32,
    target_image_stride: tl.int64,
    target_channel_stride: tl.int64,
    target_row_stride: tl.int64,
    strips: tl.int32,
    segments: tl.int32,
    segment_steps: tl.int32,
    items: tl.int32,
    parts: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    BIAS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The source is x and the target dy. An item is one segment of rows of TILE.lanes strips."""
    if TILE.channels_last:
        channels = tl.full((), TILE.pitch, tl.int32)
    blocks = tl.cdiv(channels, TILE.channels)
    block, part = program_share(blocks, parts, ROWS, TILE)
    lane = tl.arange(0, TILE.lanes)[:, None]
    x_shape = (images, channels, source_width, source_image_stride, source_channel_stride, source_row_stride)
    dy_shape = (images, channels, target_width, target_image_stride, target_channel_stride, target_row_stride)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    totals, bias = ((zero,) * COLUMNS.taps,) * ROWS.taps, zero

    for item in range(part, items, parts):
        residue, segment = item % ROWS.dilation, item // ROWS.dilation % segments
        first_lane = item // ROWS.dilation // segments * TILE.lanes
        image, column, reads = locate_strips(first_lane + lane, strips, COLUMNS, TILE)
        x = strip_of(as_words(x_ptr, TILE), x_shape, image, reads, block, TILE.pack, COLUMNS, TILE)
        dy = strip_of(as_words(dy_ptr, TILE), dy_shape, image, column, block, TILE.pack, COLUMNS, TILE)

        # Segments share out the steps from the first that holds input to the last that holds input or gradient.
        top, bottom = steps_inside(residue, source_height, ROWS)
        begin = tl.minimum(top, ROWS.depth - 1) + segment * segment_steps
        end = tl.minimum(begin + segment_steps, tl.maximum(bottom, tl.cdiv(target_height - residue, ROWS.dilation)))
        x_reach, dy_reach = (residue, end, source_height), (residue, end, target_height)

        fetched: tl.tuple = ()
        for ahead in tl.static_range(TILE.steps):
            rows = load_step(x, begin + ahead, x_reach, ROWS, COLUMNS, TILE)
            fetched += ((rows, _load_gradient(dy, begin + ahead, dy_reach, ROWS, COLUMNS, TILE)),)
        recent: tl.tuple = ()
        for age in tl.static_range(1, ROWS.depth):
            recent += (widen_row(_load_gradient(dy, begin - age, dy_reach, ROWS, COLUMNS, TILE), dtype, TILE),)
            if BIAS:
                bias = tl.where(segment == 0, add_row(bias, recent[age - 1]), bias)
        step = begin
        while step < end:
            for _ in tl.static_range(TILE.steps):
                inputs: tl.tuple = ()
                for index in tl.static_range(ROWS.down):
                    inputs += (widen_row(fetched[0][0][index], dtype, TILE),)
                gradients = (widen_row(fetched[0][1], dtype, TILE),) + recent
                rows = load_step(x, step + TILE.steps, x_reach, ROWS, COLUMNS, TILE)
                fetched = fetched[1:] + ((rows, _load_gradient(dy, step + TILE.steps, dy_reach, ROWS, COLUMNS, TILE)),)
                if TILE.prefetch:
                    far = step + TILE.prefetch
                    prefetch_step(x, far, x_reach, ROWS, COLUMNS, TILE)
                    prefetch_row(dy, far, (far < target_height) & (far < end), 0, TILE.width)
                earlier, totals = totals, ()
                for tap in tl.static_range(ROWS.taps):
                    row, gradient = inputs[tap % ROWS.down], gradients[tap // ROWS.down]
                    totals += (_correlate(earlier[tap], row, gradient, COLUMNS, TILE),)
                if BIAS:
                    bias = add_row(bias, gradients[0])
                recent = gradients[: ROWS.depth - 1]
                step += 1

    slots: tl.tuple = ()
    for tap in tl.static_range(ROWS.taps):
        slots += totals[tap]
    slots += (bias,) + (zero,) * 7
    channel = block * TILE.channels + tl.arange(0, TILE.channels)
    slots_ptr = partial_ptr + (part.to(tl.int64) * channels + channel) * SLOTS
    for first in tl.static_range(0, SLOTS, 8):
        store_eight(slots_ptr + first, channel < channels, slots, first)
