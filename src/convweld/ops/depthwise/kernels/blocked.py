"""3-D filters in registers: forward and the data gradient. Device memory sees each map once.

A whole 3-D filter does not fit in registers, so a lane (see `blocks`) keeps a block of outputs there, and adds one
plane of the filter at a time. Each input that it loads then meets up to a plane of taps, and each tap the whole block.
The caches serve the input again for each plane of taps, and the float32 multiply-adds set the speed.
"""

import triton
import triton.language as tl

from convweld.ops.depthwise.kernels.blocks import (
    columns_of,
    first_input,
    in_plane,
    load_words,
    locate_blocks,
    store_block,
    unpack,
)
from convweld.ops.depthwise.kernels.general import input_of
from convweld.ops.depthwise.kernels.sliding import add_filtered, load_constant
from convweld.runtime.launcher import kernel


@triton.jit
def _load_taps(
    weights: tl.tuple,
    ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    REVERSED: tl.constexpr,
) -> tl.tuple:
    """The first tap that each output meets takes Triton's own load, from which the totals get their layout."""
    plane_ptr, block, channels = weights
    taps: tl.tuple = ()
    for tap in tl.static_range(ROW * COLUMNS.taps, (ROW + 1) * COLUMNS.taps):
        stored = ROWS.taps * COLUMNS.taps - 1 - tap if REVERSED else tap
        if ROWS.up > ROW and tap % COLUMNS.taps < COLUMNS.up:
            taps += (load_constant(plane_ptr, stored, block, channels, TILE),)
        else:
            taps += (load_constant(plane_ptr, stored, block, channels, TILE, UNROLLED=True),)
    return taps


@triton.jit
def _add_plane(
    totals: tl.tuple,
    window: tl.tuple,
    weights: tl.tuple,
    dtype: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    REVERSED: tl.constexpr,
) -> tl.tuple:
    """totals + one input plane filtered by one plane of weights. A row of taps is loaded when it is first needed."""
    fetched: tl.tuple = ()
    taps: tl.tuple = ()
    for index in tl.static_range(-TILE.ahead, TILE.rows):
        if index + TILE.ahead < TILE.rows:
            fetched += (load_words(window, index + TILE.ahead, TILE.loads, TILE.halo, ROWS, COLUMNS),)
        if index >= 0:
            for tap in tl.static_range(len(taps), index * ROWS.up + ROWS.phase + 1):
                if tap < ROWS.taps:
                    taps += (_load_taps(weights, tap, ROWS, COLUMNS, TILE, REVERSED),)
            row = unpack(fetched[index], dtype, TILE.source_run, TILE)
            earlier, totals = totals, ()
            for output in tl.static_range(TILE.height):
                total = earlier[output]
                if index * ROWS.up + ROWS.phase - output * ROWS.down >= 0:
                    if index * ROWS.up + ROWS.phase - output * ROWS.down < ROWS.taps:
                        row_taps = taps[index * ROWS.up + ROWS.phase - output * ROWS.down]
                        total = add_filtered(total, row, row_taps, COLUMNS, TILE)
                totals += (total,)
    return totals


@kernel
def depthwise_blocked(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    images: tl.int32,
    source_depth: tl.int32,
    source_height: tl.int32,
    source_width: tl.int32,
    target_depth: tl.int32,
    target_height: tl.int32,
    target_width: tl.int32,
    planes: tl.int32,
    bands: tl.int32,
    strips: tl.int32,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    REVERSED: tl.constexpr,
) -> None:
    """Forward, or with REVERSED taps the data gradient. A program's planes share a phase, and so their taps."""
    channels = tl.full((), CHANNELS, tl.int32)
    blocks = tl.cdiv(channels, TILE.channels)
    block, rest = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    phase, item = rest % DEPTH.up, rest // DEPTH.up
    lane = tl.arange(0, TILE.lanes)[:, None]
    if TILE.flat:  # the programs of an item deal out their (lane, block) pairs in the order of memory
        lane, block = (block * TILE.lanes + lane) // blocks, (block * TILE.lanes + lane) % blocks
    image, plane, row, column = locate_blocks(item * TILE.lanes + lane, (planes, bands, strips), ROWS, COLUMNS, TILE)
    plane = plane * DEPTH.up + phase
    dtype: tl.constexpr = source_ptr.dtype.element_ty

    sizes = (images, channels, source_depth, source_height, source_width)
    reads = first_input(column, COLUMNS) + TILE.first
    source = columns_of(source_ptr, sizes, image, reads, block, TILE.pack, TILE.source_run, COLUMNS, TILE)
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    blank = zero if bias_ptr is None else load_constant(bias_ptr, 0, block, channels, TILE)
    totals = ((blank,) * TILE.width,) * TILE.height
    for tap in range(DEPTH.taps):
        if (phase + tap * DEPTH.dilation - DEPTH.pad) % DEPTH.up == 0:
            source_plane, inside = input_of(plane, tap, source_depth, DEPTH)
            window = in_plane(source, source_plane, inside, first_input(row, ROWS), source_height)
            stored = DEPTH.taps - 1 - tap if REVERSED else tap
            weights = (weight_ptr + stored * (ROWS.taps * COLUMNS.taps) * channels, block, channels)
            totals = _add_plane(totals, window, weights, dtype, ROWS, COLUMNS, TILE, REVERSED)

    sizes = (images, channels, target_depth, target_height, target_width)
    target = columns_of(target_ptr, sizes, image, column, block, 1, TILE.target_run, COLUMNS, TILE)
    store_block(in_plane(target, plane, plane < target_depth, row, target_height), totals, dtype, ROWS, COLUMNS, TILE)
