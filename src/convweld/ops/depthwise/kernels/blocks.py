"""How the blocked kernels read and write a 3-D map.

A lane owns a block of one output plane, TILE.height by TILE.width, for one or two channels. As in `strips`, a value is
a [lanes, channels] tile, a row is a tuple of them, and a dilated axis is several interleaved dense ones. Channels-last
moves two 16-bit channels in a word. NCDHW moves a run of up to four 16-bit columns, where every row starts on one.

DEPTH, ROWS and COLUMNS are `problem.Axis` records, and TILE is a `block_configs.Block`. A map's sizes are (images,
channels, depth, height, width).
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import narrow, narrow_in_pairs
from convweld.ops.depthwise.kernels.strips import halves, load_row, strip_of, widen_row


@triton.jit
def _first_output(index: tl.tensor, SIZE: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    return index % AXIS.dilation + index // AXIS.dilation * (SIZE * AXIS.dilation)


@triton.jit
def first_input(output: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Where the window of a block that starts at this output does."""
    return output * AXIS.down // AXIS.up - AXIS.lead


@triton.jit
def locate_blocks(
    lane: tl.tensor, counts: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Each lane's image, plane, first row and first column, given the blocks along each axis.

    The lanes of a program lie along the axis on which they share the most input, which the L1 cache then serves. In
    NCDHW columns come before that, so that a warp reads whole cache lines.
    """
    planes, bands, strips = counts
    if not TILE.channels_last:
        strip, lane = lane % strips, lane // strips
    if TILE.across_planes:
        plane, lane = lane % planes, lane // planes
    else:
        band, lane = lane % bands, lane // bands
    if TILE.channels_last:
        strip, lane = lane % strips, lane // strips
    if TILE.across_planes:
        band, image = lane % bands, lane // bands
    else:
        plane, image = lane % planes, lane // planes
    return image, plane, _first_output(band, TILE.height, ROWS), _first_output(strip, TILE.width, COLUMNS)


@triton.jit
def columns_of(
    pointer: tl.tensor,
    sizes: tl.tuple,
    image: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
    PACK: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`strip_of` the map's first plane, in words of PACK channels or of RUN columns."""
    images, channels, depth, height, width = sizes
    if PACK * RUN == 1:
        words = pointer
    elif PACK * RUN == 2:
        words = pointer.to(tl.pointer_type(tl.int32))
    else:
        words = pointer.to(tl.pointer_type(tl.int64))
    volume = (depth * height * (width // RUN)).to(tl.int64)
    image_stride = volume if TILE.channels_last else volume * channels
    shape = (images, channels, width // RUN, image_stride, volume, (width // RUN).to(tl.int64))
    return strip_of(words, shape, image, column // RUN, block, PACK, COLUMNS, TILE)


@triton.jit
def in_plane(strip: tl.tuple, plane: tl.tensor, inside: tl.tensor, row: tl.tensor, height: tl.tensor) -> tl.tuple:
    """A window: the strip from one row of one plane on, that row, and the plane's height."""
    start, column, room, column_step, row_step = strip
    start += (plane * height + row) * row_step
    return (start, column, tl.where(inside, room, 0), column_step, row_step), row, height


@triton.jit
def load_words(
    window: tl.tuple,
    INDEX: tl.constexpr,
    COUNT: tl.constexpr,
    HALO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLLED: tl.constexpr = True,
) -> tl.tuple:
    """COUNT words of one of a window's rows; zeros in the padding."""
    strip, first, height = window
    wanted = (first + INDEX * ROWS.dilation).to(tl.uint32) < height.to(tl.uint32)
    return load_row(strip, INDEX * ROWS.dilation, wanted, COUNT, HALO, COLUMNS, UNROLLED)


@triton.jit
def unpack(words: tl.tuple, dtype: tl.constexpr, RUN: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """A row in float32, from its words."""
    if RUN == 1:
        return widen_row(words, dtype, TILE)
    else:
        row: tl.tuple = ()
        for index in tl.static_range(len(words)):
            row += halves(words[index].to(tl.int32), dtype)
            if RUN == 4:
                row += halves((words[index] >> 32).to(tl.int32), dtype)
        return row


@triton.jit
def _pair(low: tl.tensor, high: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    low_bits = narrow(low, dtype).to(tl.uint16, bitcast=True).to(tl.uint32)
    return low_bits | (narrow(high, dtype).to(tl.uint16, bitcast=True).to(tl.uint32) << 16)


@triton.jit
def store_block(
    window: tl.tuple,
    totals: tl.tuple,
    dtype: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    strip, first, height = window
    start, _, room, column_step, row_step = strip
    for index in tl.static_range(TILE.height):
        row, at = totals[index], start + index * ROWS.dilation * row_step
        left = tl.where(first + index * ROWS.dilation < height, room, 0)
        for word in tl.static_range(TILE.width // TILE.target_run):
            if TILE.pack == 2:
                value = narrow_in_pairs(row[word], dtype)
            elif TILE.target_run == 1:
                value = narrow(row[word], dtype)
            elif TILE.target_run == 2:
                value = _pair(row[2 * word], row[2 * word + 1], dtype).to(tl.int32, bitcast=True)
            else:
                low = _pair(row[4 * word], row[4 * word + 1], dtype).to(tl.uint64)
                high = _pair(row[4 * word + 2], row[4 * word + 3], dtype).to(tl.uint64)
                value = (low | (high << 32)).to(tl.int64, bitcast=True)
            tl.store(at + word * column_step, value, mask=left > word * COLUMNS.dilation)
