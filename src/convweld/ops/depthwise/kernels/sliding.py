"""Small kernels in registers: forward and the data gradient. Each reads its input once and writes its output once.

A lane (see `strips`) keeps the whole filter and its unfinished output rows in registers, so it loads and converts each
input row once, and it fetches the next rows while it works on these. At 3×3 memory sets the speed, and from 5×5 on the
float32 multiply-adds do.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import merge_moments, narrow_in_pairs, store_moments
from convweld.ops.depthwise.kernels.strips import (
    as_words,
    load_or_zero,
    load_row,
    load_step,
    locate_strips,
    prefetch_step,
    program_share,
    steps_inside,
    strip_of,
    widen,
    widen_row,
)
from convweld.runtime.launcher import kernel


@triton.jit
def add_filtered(
    totals: tl.tuple, row: tl.tuple, weights: tl.tuple, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """totals + one input row filtered by one row of weights."""
    updated: tl.tuple = ()
    for column in tl.static_range(TILE.width):
        total = totals[column]
        for index in tl.static_range(len(row)):
            if (TILE.first + index) * COLUMNS.up + COLUMNS.phase - column * COLUMNS.down >= 0:
                if (TILE.first + index) * COLUMNS.up + COLUMNS.phase - column * COLUMNS.down < COLUMNS.taps:
                    weight = weights[(TILE.first + index) * COLUMNS.up + COLUMNS.phase - column * COLUMNS.down]
                    total = tl.fma(row[index], weight, total)
        updated += (total,)
    return updated


@triton.jit
def advance(
    totals: tl.tuple, rows: tl.tuple, weights: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Add one step's input rows to every output row that they reach. `totals` runs from the newest step back."""
    updated: tl.tuple = ()
    for age in tl.static_range(ROWS.depth):
        for phase in tl.static_range(ROWS.up):
            total = totals[age * ROWS.up + phase]
            for index in tl.static_range(ROWS.down):
                if (age * ROWS.down + index) * ROWS.up + ROWS.phase - phase >= 0:
                    if (age * ROWS.down + index) * ROWS.up + ROWS.phase - phase < ROWS.taps:
                        taps = weights[(age * ROWS.down + index) * ROWS.up + ROWS.phase - phase]
                        total = add_filtered(total, rows[index], taps, COLUMNS, TILE)
            updated += (total,)
    return updated


@triton.jit
def _store_row(
    strip: tl.tuple,
    onto: tl.tuple,
    row: tl.tensor,
    wanted: tl.tensor,
    totals: tl.tuple,
    sums: tl.tuple,
    COLUMNS: tl.constexpr,
    ADD: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> tl.tuple:
    """Write one output row. Moments are summed around each lane's first output, so a large mean costs no digits.

    If that output is an outlier, it costs some that only float32 would miss. There the shift follows the mean.
    """
    start, _, room, column_step, row_step = strip
    shift, linear, square, seen = sums
    FOLLOWS: tl.constexpr = MOMENTS and start.dtype.element_ty == tl.float32
    at, room = start + row * row_step, tl.where(wanted, room, 0)
    if ADD:
        earlier = load_row(onto, row, wanted, len(totals), 0, COLUMNS)
    for column in tl.static_range(len(totals)):
        mask = room > column * COLUMNS.dilation
        value = totals[column]
        if ADD:
            value += earlier[column].to(tl.float32)
        rounded = narrow_in_pairs(value, start.dtype.element_ty)
        tl.store(at + column * column_step, rounded, mask=mask)
        if MOMENTS:
            if column == 0:
                shift = tl.where(mask & (shift != shift), rounded.to(tl.float32), shift)
            gap = tl.where(mask, rounded.to(tl.float32) - shift, 0.0)
            linear, square = linear + gap, tl.fma(gap, gap, square)
        if FOLLOWS:
            seen += tl.where(mask, 1.0, 0.0)
    if FOLLOWS:
        moved = shift + linear / tl.maximum(seen, 1.0)
        step = tl.where(seen > 0.0, moved - shift, 0.0)
        shift, linear, square = moved, linear - seen * step, square - step * (2.0 * linear - seen * step)
    return shift, linear, square, seen


@triton.jit
def store_step(
    strip: tl.tuple,
    onto: tl.tuple,
    step: tl.tensor,
    bounds: tl.tuple,
    totals: tl.tuple,
    sums: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ADD: tl.constexpr,
    MOMENTS: tl.constexpr,
) -> tl.tuple:
    """Write the oldest `ROWS.up` rows of `totals`, which this step has finished."""
    residue, first, last, height = bounds
    done = step - (ROWS.depth - 1)
    for phase in tl.static_range(ROWS.up):
        row = residue + (done * ROWS.up + phase) * ROWS.dilation
        wanted = (done >= first) & (done < last) & (row < height)
        sums = _store_row(
            strip, onto, row, wanted, totals[(ROWS.depth - 1) * ROWS.up + phase], sums, COLUMNS, ADD, MOMENTS
        )
    return sums


@triton.jit
def load_constant(
    pointer: tl.tensor,
    tap: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    TILE: tl.constexpr,
    UNROLLED: tl.constexpr = False,
) -> tl.tensor:
    """One row of a [taps, channels] array, for every lane."""
    channel = block * (TILE.channels // TILE.pack) + tl.arange(0, TILE.channels // TILE.pack)[None, :]
    pitch = channels // TILE.pack
    at = tl.broadcast_to(as_words(pointer, TILE) + tap * pitch + channel, (TILE.lanes, TILE.channels // TILE.pack))
    return widen(load_or_zero(at, channel < pitch, UNROLLED), pointer.dtype.element_ty, TILE)


@triton.jit
def load_filter(
    weight_ptr: tl.tensor,
    block: tl.tensor,
    channels: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    REVERSED: tl.constexpr,
) -> tl.tuple:
    weights: tl.tuple = ()
    for row in tl.static_range(ROWS.taps):
        taps: tl.tuple = ()
        for tap in tl.static_range(row * COLUMNS.taps, (row + 1) * COLUMNS.taps):
            stored = ROWS.taps * COLUMNS.taps - 1 - tap if REVERSED else tap
            taps += (load_constant(weight_ptr, stored, block, channels, TILE),)
        weights += (taps,)
    return weights


@kernel
def depthwise_sliding(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    target_ptr: tl.tensor,
    moments_ptr: tl.tensor,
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
    REVERSED: tl.constexpr,
) -> None:
    """Forward, or with REVERSED taps the data gradient. An item is one segment of rows of TILE.lanes strips."""
    if TILE.channels_last:
        channels = tl.full((), TILE.pitch, tl.int32)
    blocks = tl.cdiv(channels, TILE.channels)
    block, part = program_share(blocks, parts, ROWS, TILE)
    lane = tl.arange(0, TILE.lanes)[:, None]
    if TILE.flat:  # the programs of a part deal out their (strip, block) pairs in the order of memory
        lane, block = (block * TILE.lanes + lane) // blocks, (block * TILE.lanes + lane) % blocks
    source_shape = (images, channels, source_width, source_image_stride, source_channel_stride, source_row_stride)
    target_shape = (images, channels, target_width, target_image_stride, target_channel_stride, target_row_stride)
    ADD: tl.constexpr = onto_ptr is not None
    MOMENTS: tl.constexpr = moments_ptr is not None

    weights = load_filter(weight_ptr, block, channels, ROWS, COLUMNS, TILE, REVERSED)
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    blank = (zero if bias_ptr is None else load_constant(bias_ptr, 0, block, channels, TILE),) * TILE.width
    counts, sums = tl.zeros((TILE.lanes, 1), tl.float32), (zero + float("nan"), zero, zero, zero)  # NaN: no shift yet

    for item in range(part, items, parts):
        residue, segment = item % ROWS.dilation, item // ROWS.dilation % segments
        first_lane = item // ROWS.dilation // segments * TILE.lanes
        image, column, reads = locate_strips(first_lane + lane, strips, COLUMNS, TILE)
        words = as_words(source_ptr, TILE)
        source = strip_of(words, source_shape, image, reads, block, TILE.pack, COLUMNS, TILE)
        target = strip_of(target_ptr, target_shape, image, column, block, 1, COLUMNS, TILE, OUT_PITCH)
        onto = target
        if ADD:
            onto = strip_of(onto_ptr, target_shape, image, column, block, 1, COLUMNS, TILE, OUT_PITCH)

        # Step t finishes the outputs begun at step t − (depth − 1). Steps of padding alone need no arithmetic.
        first = segment * segment_steps
        last = tl.minimum(first + segment_steps, tl.cdiv(tl.cdiv(target_height - residue, ROWS.dilation), ROWS.up))
        bounds = (residue, first, last, target_height)
        top, bottom = steps_inside(residue, source_height, ROWS)
        begin = tl.minimum(tl.maximum(top, first), first + ROWS.depth - 1)
        end = tl.minimum(tl.maximum(bottom, last), last + ROWS.depth - 1)
        reach = (residue, end, source_height)

        if MOMENTS:
            columns = tl.minimum(tl.cdiv(tl.maximum(target_width - column, 0), COLUMNS.dilation), TILE.width)
            counts += tl.where((image < images) & (first < last), columns.to(tl.float32) * (last - first), 0.0)

        pending = (blank,) * ((ROWS.depth - 1) * ROWS.up)
        fetched: tl.tuple = ()
        for ahead in tl.static_range(TILE.steps):
            fetched += (load_step(source, begin + ahead, reach, ROWS, COLUMNS, TILE),)
        step = begin
        while step < end:
            for _ in tl.static_range(TILE.steps):
                rows: tl.tuple = ()
                for index in tl.static_range(ROWS.down):
                    rows += (widen_row(fetched[0][index], source_ptr.dtype.element_ty, TILE),)
                fetched = fetched[1:] + (load_step(source, step + TILE.steps, reach, ROWS, COLUMNS, TILE),)
                if TILE.prefetch:
                    prefetch_step(source, step + TILE.prefetch, reach, ROWS, COLUMNS, TILE)
                totals = advance((blank,) * ROWS.up + pending, rows, weights, ROWS, COLUMNS, TILE)
                sums = store_step(target, onto, step, bounds, totals, sums, ROWS, COLUMNS, ADD, MOMENTS)
                pending = totals[: (ROWS.depth - 1) * ROWS.up]
                step += 1
        while step < last + ROWS.depth - 1:
            totals = (blank,) * ROWS.up + pending
            sums = store_step(target, onto, step, bounds, totals, sums, ROWS, COLUMNS, ADD, MOMENTS)
            pending = totals[: (ROWS.depth - 1) * ROWS.up]
            step += 1

    if MOMENTS:
        shift, linear, square, _ = sums
        offset = linear / tl.maximum(counts, 1.0)
        mean, m2 = tl.where(counts > 0, shift + offset, 0.0), square - linear * offset
        count, mean, m2 = tl.reduce((counts + zero, mean, tl.where(m2 < 0, 0.0, m2)), 0, merge_moments)
        store_moments(moments_ptr, part, block * TILE.channels + tl.arange(0, TILE.channels), channels, count, mean, m2)
