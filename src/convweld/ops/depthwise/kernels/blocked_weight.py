"""3-D filters in registers: the weight and bias gradients. Device memory sees x and dy about once.

A lane (see `blocks`) keeps a total for each tap of TILE.tap_planes planes of the filter, and takes one block of dy
after another. The programs for the filter's other planes run beside it, and find the same blocks in the L2 cache. A
program sums its lanes once, at its end.
"""

import triton
import triton.language as tl

from convweld.ops.depthwise.kernels.blocks import columns_of, first_input, in_plane, load_words, locate_blocks, unpack
from convweld.ops.depthwise.kernels.general import input_of
from convweld.ops.depthwise.kernels.partials import sum_eight
from convweld.ops.depthwise.kernels.sliding_weight import add_row
from convweld.runtime.launcher import kernel


@triton.jit
def _add_products(
    totals: tl.tuple, row: tl.tuple, dy: tl.tuple, room: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """totals + the products of one input row and one gradient row, of which `room` columns lie in the map.

    The others are skipped. They hold zeros, but would make NaN of an infinite input that the tap never meets.
    """
    for column in tl.static_range(TILE.width):
        earlier, totals = totals, ()
        for tap in tl.static_range(COLUMNS.taps):
            total = tl.fma(row[column * COLUMNS.down + tap - TILE.first], dy[column], earlier[tap])
            if TILE.overhangs:
                total = tl.where(room > column * COLUMNS.dilation, total, earlier[tap])
            totals += (total,)
    return totals


@triton.jit
def _add_plane(
    totals: tl.tuple,
    window: tl.tuple,
    dy: tl.tuple,
    rooms: tl.tuple,
    dtype: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """totals + the products of one input plane and a block of dy, for one plane of taps."""
    fetched: tl.tuple = ()
    for index in tl.static_range(-TILE.ahead, TILE.rows):
        if index + TILE.ahead < TILE.rows:
            fetched += (load_words(window, index + TILE.ahead, TILE.loads, TILE.halo, ROWS, COLUMNS),)
        if index >= 0:
            row = unpack(fetched[index], dtype, TILE.source_run, TILE)
            earlier, totals = totals, ()
            for tap in tl.static_range(ROWS.taps):
                total = earlier[tap]
                for output in tl.static_range(TILE.height):
                    if output * ROWS.down + tap == index:
                        total = _add_products(total, row, dy[output], rooms[output], COLUMNS, TILE)
                totals += (total,)
    return totals


@kernel
def depthwise_blocked_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    partial_ptr: tl.tensor,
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
    items: tl.int32,
    parts: tl.int32,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    BIAS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """The source is x and the target dy. An item is TILE.lanes blocks."""
    channels = tl.full((), CHANNELS, tl.int32)
    GROUPS: tl.constexpr = DEPTH.taps // TILE.tap_planes
    TAPS: tl.constexpr = TILE.tap_planes * ROWS.taps * COLUMNS.taps
    blocks = tl.cdiv(channels, TILE.channels)
    group, rest = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    block, part = rest % blocks, rest // blocks
    x_sizes = (images, channels, source_depth, source_height, source_width)
    dy_sizes = (images, channels, target_depth, target_height, target_width)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    totals, bias = (((zero,) * COLUMNS.taps,) * ROWS.taps,) * TILE.tap_planes, zero

    for item in range(part, items, parts):
        lane = item * TILE.lanes + tl.arange(0, TILE.lanes)[:, None]
        image, plane, row, column = locate_blocks(lane, (planes, bands, strips), ROWS, COLUMNS, TILE)
        target = columns_of(dy_ptr, dy_sizes, image, column, block, TILE.pack, TILE.target_run, COLUMNS, TILE)
        window = in_plane(target, plane, image < images, row, target_height)
        dy: tl.tuple = ()
        rooms: tl.tuple = ()
        for output in tl.static_range(TILE.height):
            # The first row takes Triton's own loads, from which the totals get their layout.
            words = load_words(window, output, TILE.width // TILE.target_run, 0, ROWS, COLUMNS, UNROLLED=output > 0)
            dy += (unpack(words, dtype, TILE.target_run, TILE),)
            rooms += (tl.where(row + output * ROWS.dilation < target_height, target_width - column, 0),)

        reads = first_input(column, COLUMNS) + TILE.first
        source = columns_of(x_ptr, x_sizes, image, reads, block, TILE.pack, TILE.source_run, COLUMNS, TILE)
        earlier, totals = totals, ()
        for index in tl.static_range(TILE.tap_planes):
            source_plane, inside = input_of(plane, group * TILE.tap_planes + index, source_depth, DEPTH)
            window = in_plane(source, source_plane, inside, first_input(row, ROWS), source_height)
            totals += (_add_plane(earlier[index], window, dy, rooms, dtype, ROWS, COLUMNS, TILE),)
        if BIAS:
            for output in tl.static_range(TILE.height):
                bias += add_row(dy[output][0], dy[output][1:])

    slots: tl.tuple = ()
    for index in tl.static_range(TILE.tap_planes):
        for tap in tl.static_range(ROWS.taps):
            slots += totals[index][tap]
    slots += (bias,) + (zero,) * 7
    # The slot after a group's taps is the next group's, or after the last group the bias's.
    owned = tl.where(group == GROUPS - 1, TAPS + 1, TAPS)
    channel = block * TILE.channels + tl.arange(0, TILE.channels)[:, None]
    slots_ptr = partial_ptr + (part.to(tl.int64) * channels + channel) * SLOTS + group * TAPS
    for first in tl.static_range(0, TAPS + 1, 8):
        slot = first + tl.arange(0, 8)[None, :]
        tl.store(slots_ptr + slot, sum_eight(slots, first), mask=(channel < channels) & (slot < owned))
