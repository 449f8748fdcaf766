"""Small kernels in registers: both gradients from one read of dy and one of x, and one write of dx.

This is the data gradient's walk (see `sliding`), in channels-last with no dilation. Beside each unfinished row of dx a
lane keeps that row of x, so every product of a weight and dy has a twin, of x and dy, for the weight's gradient.
If x came out of a ReLU, x itself says where that stops the gradient, and no mask is needed.
"""

import triton
import triton.language as tl

from convweld.ops.depthwise.kernels.partials import store_eight
from convweld.ops.depthwise.kernels.sliding import advance, load_filter, store_step
from convweld.ops.depthwise.kernels.strips import as_words, load_row, load_step, locate_strips, strip_of, widen_row
from convweld.ops.elementwise.kernels.activations import through_activation
from convweld.runtime.launcher import kernel


@triton.jit
def _correlate(totals: tl.tuple, dy: tl.tuple, x: tl.tuple, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """totals + the products of one row of each, for one row of reversed taps."""
    updated: tl.tuple = ()
    for tap in tl.static_range(COLUMNS.taps):
        total = totals[tap]
        for index in tl.static_range(len(dy)):
            if (TILE.first + index) * COLUMNS.up + COLUMNS.phase - tap >= 0:
                if (TILE.first + index) * COLUMNS.up + COLUMNS.phase - tap < TILE.width:
                    total = tl.fma(dy[index], x[(TILE.first + index) * COLUMNS.up + COLUMNS.phase - tap], total)
        updated += (total,)
    return updated


@triton.jit
def _fetch(
    dy: tl.tuple,
    x: tl.tuple,
    step: tl.tensor,
    bounds: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """A step's row of dy, and the rows of x that begin at it. Those of other segments are zero."""
    last, dy_height, x_height = bounds
    begun: tl.tuple = ()
    for phase in tl.static_range(ROWS.up):
        row = step * ROWS.up + phase
        begun += (load_row(x, row, (step < last) & (row < x_height), TILE.width, 0, COLUMNS),)
    return load_step(dy, step, (0, last + ROWS.depth - 1, dy_height), ROWS, COLUMNS, TILE)[0], begun


@kernel
def depthwise_sliding_gradients(
    dy_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_ptr: tl.tensor,
    dx_ptr: tl.tensor,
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
    OUT_PITCH: tl.constexpr,
    BEFORE: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The source is dy and the target x. BEFORE is the activation that made x, if dx is to go back through it."""
    channels = tl.full((), TILE.pitch, tl.int32)
    blocks = tl.cdiv(channels, TILE.channels)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    lane = tl.arange(0, TILE.lanes)[:, None]
    dy_shape = (images, channels, source_width, source_image_stride, source_channel_stride, source_row_stride)
    x_shape = (images, channels, target_width, target_image_stride, target_channel_stride, target_row_stride)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    OPEN: tl.constexpr = (ROWS.depth - 1) * ROWS.up  # rows that a step leaves unfinished
    weights = load_filter(weight_ptr, block, channels, ROWS, COLUMNS, TILE, True)
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    blank, products = (zero,) * TILE.width, ((zero,) * COLUMNS.taps,) * ROWS.taps

    for item in range(part, items, parts):
        image, column, reads = locate_strips(item // segments * TILE.lanes + lane, strips, COLUMNS, TILE)
        dy = strip_of(as_words(dy_ptr, TILE), dy_shape, image, reads, block, TILE.pack, COLUMNS, TILE)
        x = strip_of(as_words(x_ptr, TILE), x_shape, image, column, block, TILE.pack, COLUMNS, TILE)
        dx = strip_of(dx_ptr, x_shape, image, column, block, 1, COLUMNS, TILE, OUT_PITCH)
        first = item % segments * segment_steps
        last = tl.minimum(first + segment_steps, tl.cdiv(target_height, ROWS.up))
        reach, bounds = (last, source_height, target_height), (0, first, last, target_height)

        pending, held = (blank,) * OPEN, (blank,) * OPEN
        fetched: tl.tuple = ()
        for ahead in tl.static_range(TILE.steps):
            fetched += (_fetch(dy, x, first + ahead, reach, ROWS, COLUMNS, TILE),)
        step = first
        while step < last + ROWS.depth - 1:
            for _ in tl.static_range(TILE.steps):
                row = widen_row(fetched[0][0], dtype, TILE)
                inputs: tl.tuple = ()
                for phase in tl.static_range(ROWS.up):
                    inputs += (widen_row(fetched[0][1][phase], dtype, TILE),)
                inputs += held
                fetched = fetched[1:] + (_fetch(dy, x, step + TILE.steps, reach, ROWS, COLUMNS, TILE),)
                totals = advance((blank,) * ROWS.up + pending, (row,), weights, ROWS, COLUMNS, TILE)
                earlier, products = products, ()
                for tap in tl.static_range(ROWS.taps):  # tap = age · up + ROWS.phase − phase
                    joined = inputs[(tap - ROWS.phase + ROWS.up - 1) // ROWS.up * 2 * ROWS.up + ROWS.phase - tap]
                    products += (_correlate(earlier[tap], row, joined, COLUMNS, TILE),)
                pending, held = totals[:OPEN], inputs[:OPEN]
                finished = pending
                for index in tl.static_range(OPEN, OPEN + ROWS.up):
                    masked: tl.tuple = ()
                    for place in tl.static_range(TILE.width):
                        masked += (through_activation(totals[index][place], inputs[index][place], BEFORE),)
                    finished += (masked,)
                store_step(dx, dx, step, bounds, finished, (zero,) * 4, ROWS, COLUMNS, False, False)
                step += 1

    slots: tl.tuple = ()
    for tap in tl.static_range(ROWS.taps * COLUMNS.taps - 1, -1, -1):
        slots += (products[tap // COLUMNS.taps][tap % COLUMNS.taps],)
    slots += (zero,) * 8
    channel = block * TILE.channels + tl.arange(0, TILE.channels)
    slots_ptr = partial_ptr + (part.to(tl.int64) * channels + channel) * SLOTS
    for slot in tl.static_range(0, SLOTS, 8):
        store_eight(slots_ptr + slot, channel < channels, slots, slot)
