"""Small kernels, in registers. Each pass reads its inputs once and writes its output once.

A lane owns a strip of one image, TILE.width outputs wide, for a few channels, and walks down it. It keeps the whole
filter and the unfinished output rows in registers, so it loads and converts each input row once, and it fetches the
next rows while it works on these. A value here is a [lanes, channels] tile, and a row is a tuple of them, one a column.
Channels-last puts neighbouring threads on neighbouring channels; NCHW has one channel a program, and puts them on
neighbouring strips. A dilated axis is `dilation` interleaved dense ones, each with strips of its own.

ROWS and COLUMNS are `problem.Axis` records, and TILE is a `configs.Strip`. Strides count pixels.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow, store_moments
from convweld.ops.depthwise.kernels.partials import store_eight
from convweld.runtime.launcher import kernel


@triton.jit
def _words(pointer: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Pairs of 16-bit channels are loaded as words, which stay packed in one register until they are used."""
    if TILE.pack == 2:
        return pointer.to(tl.pointer_type(tl.int32))
    else:
        return pointer


@triton.jit
def _widen(words: tl.tensor, dtype: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    if TILE.pack == 1:
        return words.to(tl.float32)
    else:
        if dtype == tl.bfloat16:
            low, high = (words << 16).to(tl.float32, bitcast=True), (words & -0x10000).to(tl.float32, bitcast=True)
        else:
            low = words.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
            high = (words >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        return tl.reshape(tl.join(low, high), (TILE.lanes, TILE.channels))


@triton.jit
def _widen_row(row: tl.tuple, dtype: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for column in tl.static_range(len(row)):
        values += (_widen(row[column], dtype, TILE),)
    return values


@triton.jit
def _strips(lane: tl.tensor, strips: tl.tensor, COLUMNS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Each lane's image, first output column and first loaded input column. An image has `strips` lanes."""
    strip = lane % strips
    column = strip % COLUMNS.dilation + strip // COLUMNS.dilation * (TILE.width * COLUMNS.dilation)
    return lane // strips, column, column * COLUMNS.down // COLUMNS.up + (TILE.first - COLUMNS.lead)


@triton.jit
def _strip_of(
    pointer: tl.tensor,
    shape: tl.tuple,
    image: tl.tensor,
    column: tl.tensor,
    block: tl.tensor,
    PACK: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Each strip's address in row 0, its column, the pixels from there to the edge, and the column and row steps."""
    images, channels, width, image_stride, channel_stride, row_stride = shape
    channel = block * (TILE.channels // PACK) + tl.arange(0, TILE.channels // PACK)[None, :]
    pixel = image * image_stride + column
    if TILE.channels_last:
        pitch = channels // PACK if TILE.fixed else aligned(channels // PACK, TILE.vector // PACK)
        start, present = pointer + (pixel * pitch + channel), channel < pitch
    else:
        pitch = 1
        start, present = pointer + (pixel + channel * channel_stride), channel < channels
    room = tl.where(present & (image < images), width - column, 0)
    return start, column, room, pitch * COLUMNS.dilation, pitch * row_stride


@triton.jit
def _load_row(
    strip: tl.tuple, row: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr, HALO: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """COUNT columns of one row. The strip starts at most HALO pixels left of the image."""
    start, first, room, column_step, row_step = strip
    at, room = start + row * row_step, tl.where(wanted, room, 0)
    values: tl.tuple = ()
    for column in tl.static_range(COUNT):
        mask = room > column * COLUMNS.dilation
        if column * COLUMNS.dilation < HALO:
            mask &= first >= -column * COLUMNS.dilation
        values += (tl.load(at + column * column_step, mask=mask, other=0),)
    return values


@triton.jit
def _load_step(
    strip: tl.tuple, step: tl.tensor, bounds: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The `ROWS.down` input rows of one step down the strip; zeros in the padding and from step `end` on."""
    residue, end, height = bounds
    rows: tl.tuple = ()
    for index in tl.static_range(ROWS.down):
        row = residue - ROWS.lead + (step * ROWS.down + index) * ROWS.dilation
        wanted = (row >= 0) & (row < height) & (step < end)
        rows += (_load_row(strip, row, wanted, TILE.loads, COLUMNS.lead - TILE.first, COLUMNS),)
    return rows


@triton.jit
def _steps_inside(residue: tl.tensor, height: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The range of steps that hold more than padding."""
    above = tl.cdiv(tl.maximum(ROWS.lead - residue, 0), ROWS.dilation)
    below = tl.cdiv(tl.maximum(height + ROWS.lead - residue, 0), ROWS.dilation)
    return above // ROWS.down, tl.cdiv(below, ROWS.down)


@triton.jit
def _add_filtered(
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
def _advance(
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
                        total = _add_filtered(total, rows[index], taps, COLUMNS, TILE)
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
    """Write one output row. Moments are summed around each lane's first output, so a large mean costs no digits."""
    start, _, room, column_step, row_step = strip
    shift, linear, square = sums
    at, room = start + row * row_step, tl.where(wanted, room, 0)
    if ADD:
        earlier = _load_row(onto, row, wanted, len(totals), 0, COLUMNS)
    for column in tl.static_range(len(totals)):
        mask = room > column * COLUMNS.dilation
        value = totals[column]
        if ADD:
            value += earlier[column].to(tl.float32)
        rounded = narrow(value, start.dtype.element_ty)
        tl.store(at + column * column_step, rounded, mask=mask)
        if MOMENTS:
            if column == 0:
                shift = tl.where(mask & (shift != shift), rounded.to(tl.float32), shift)
            gap = tl.where(mask, rounded.to(tl.float32) - shift, 0.0)
            linear, square = linear + gap, tl.fma(gap, gap, square)
    return shift, linear, square


@triton.jit
def _store_step(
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
def _load_constant(
    pointer: tl.tensor, tap: tl.tensor, block: tl.tensor, channels: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """One row of a [taps, channels] array, for every lane."""
    channel = block * (TILE.channels // TILE.pack) + tl.arange(0, TILE.channels // TILE.pack)[None, :]
    pitch = channels // TILE.pack if TILE.fixed else aligned(channels // TILE.pack, TILE.vector // TILE.pack)
    at = tl.broadcast_to(_words(pointer, TILE) + tap * pitch + channel, (TILE.lanes, TILE.channels // TILE.pack))
    return _widen(tl.load(at, mask=channel < pitch, other=0), pointer.dtype.element_ty, TILE)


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
    REVERSED: tl.constexpr,
) -> None:
    """Forward, or with REVERSED taps the data gradient. An item is one segment of rows of TILE.lanes strips."""
    if TILE.fixed:
        channels = tl.full((), TILE.fixed, tl.int32)
    blocks = tl.cdiv(channels, TILE.channels)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    lane = tl.arange(0, TILE.lanes)[:, None]
    if TILE.flat:
        lane, block = (block * TILE.lanes + lane) // blocks, (block * TILE.lanes + lane) % blocks
    source_shape = (images, channels, source_width, source_image_stride, source_channel_stride, source_row_stride)
    target_shape = (images, channels, target_width, target_image_stride, target_channel_stride, target_row_stride)
    ADD: tl.constexpr = onto_ptr is not None
    MOMENTS: tl.constexpr = moments_ptr is not None

    weights: tl.tuple = ()
    for row in tl.static_range(ROWS.taps):
        taps: tl.tuple = ()
        for tap in tl.static_range(row * COLUMNS.taps, (row + 1) * COLUMNS.taps):
            stored = ROWS.taps * COLUMNS.taps - 1 - tap if REVERSED else tap
            taps += (_load_constant(weight_ptr, stored, block, channels, TILE),)
        weights += (taps,)
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    blank = (zero if bias_ptr is None else _load_constant(bias_ptr, 0, block, channels, TILE),) * TILE.width
    counts, sums = tl.zeros((TILE.lanes, 1), tl.float32), (zero + float("nan"), zero, zero)  # NaN: no shift yet

    for item in range(part, items, parts):
        residue, segment = item % ROWS.dilation, item // ROWS.dilation % segments
        image, column, reads = _strips(item // ROWS.dilation // segments * TILE.lanes + lane, strips, COLUMNS, TILE)
        words = _words(source_ptr, TILE)
        source = _strip_of(words, source_shape, image, reads, block, TILE.pack, COLUMNS, TILE)
        target = _strip_of(target_ptr, target_shape, image, column, block, 1, COLUMNS, TILE)
        onto = target
        if ADD:
            onto = _strip_of(onto_ptr, target_shape, image, column, block, 1, COLUMNS, TILE)

        # Step t finishes the outputs begun at step t − (depth − 1). Steps of padding alone need no arithmetic.
        first = segment * segment_steps
        last = tl.minimum(first + segment_steps, tl.cdiv(tl.cdiv(target_height - residue, ROWS.dilation), ROWS.up))
        bounds = (residue, first, last, target_height)
        top, bottom = _steps_inside(residue, source_height, ROWS)
        begin = tl.minimum(tl.maximum(top, first), first + ROWS.depth - 1)
        end = tl.minimum(tl.maximum(bottom, last), last + ROWS.depth - 1)

        if MOMENTS:
            columns = tl.minimum(tl.cdiv(tl.maximum(target_width - column, 0), COLUMNS.dilation), TILE.width)
            counts += tl.where((image < images) & (first < last), columns.to(tl.float32) * (last - first), 0.0)

        pending = (blank,) * ((ROWS.depth - 1) * ROWS.up)
        fetched: tl.tuple = ()
        for ahead in tl.static_range(TILE.steps):
            fetched += (_load_step(source, begin + ahead, (residue, end, source_height), ROWS, COLUMNS, TILE),)
        step = begin
        while step < end:
            for _ in tl.static_range(TILE.unroll):
                rows: tl.tuple = ()
                for index in tl.static_range(ROWS.down):
                    rows += (_widen_row(fetched[0][index], source_ptr.dtype.element_ty, TILE),)
                fetched = fetched[1:] + (
                    _load_step(source, step + TILE.steps, (residue, end, source_height), ROWS, COLUMNS, TILE),
                )
                totals = _advance((blank,) * ROWS.up + pending, rows, weights, ROWS, COLUMNS, TILE)
                sums = _store_step(target, onto, step, bounds, totals, sums, ROWS, COLUMNS, ADD, MOMENTS)
                pending = totals[: (ROWS.depth - 1) * ROWS.up]
                step += 1
        while step < last + ROWS.depth - 1:
            totals = (blank,) * ROWS.up + pending
            sums = _store_step(target, onto, step, bounds, totals, sums, ROWS, COLUMNS, ADD, MOMENTS)
            pending = totals[: (ROWS.depth - 1) * ROWS.up]
            step += 1

    if MOMENTS:
        shift, linear, square = sums
        shift = tl.where(counts > 0, shift, 0.0)
        offset = linear / tl.maximum(counts, 1.0)
        count = tl.sum(counts, axis=0)
        rough = tl.sum(counts * (shift + offset), axis=0) / tl.maximum(count, 1.0)
        gap = shift - rough[None, :] + offset
        drift = tl.sum(counts * gap, axis=0) / tl.maximum(count, 1.0)
        m2 = tl.sum(square - linear * offset + counts * gap * gap, axis=0) - count * drift * drift
        channel = block * TILE.channels + tl.arange(0, TILE.channels)
        store_moments(moments_ptr, part, channel, channels, count, rough + drift, tl.where(m2 < 0, 0.0, m2))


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
def _add_row(total: tl.tensor, row: tl.tuple) -> tl.tensor:
    for column in tl.static_range(len(row)):
        total += row[column]
    return total


@triton.jit
def _load_gradient(
    strip: tl.tuple, step: tl.tensor, bounds: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    residue, end, height = bounds
    row = residue + step * ROWS.dilation
    return _load_row(strip, row, (step >= 0) & (step < end) & (row < height), TILE.width, 0, COLUMNS)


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
    """The same walk, with a total for each tap in the filter's place and the last rows of dy in the outputs'."""
    if TILE.fixed:
        channels = tl.full((), TILE.fixed, tl.int32)
    blocks = tl.cdiv(channels, TILE.channels)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    lane = tl.arange(0, TILE.lanes)[:, None]
    if TILE.flat:
        lane, block = (block * TILE.lanes + lane) // blocks, (block * TILE.lanes + lane) % blocks
    x_shape = (images, channels, source_width, source_image_stride, source_channel_stride, source_row_stride)
    dy_shape = (images, channels, target_width, target_image_stride, target_channel_stride, target_row_stride)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    zero = tl.zeros((TILE.lanes, TILE.channels), tl.float32)
    totals, bias = ((zero,) * COLUMNS.taps,) * ROWS.taps, zero

    for item in range(part, items, parts):
        residue, segment = item % ROWS.dilation, item // ROWS.dilation % segments
        image, column, reads = _strips(item // ROWS.dilation // segments * TILE.lanes + lane, strips, COLUMNS, TILE)
        x = _strip_of(_words(x_ptr, TILE), x_shape, image, reads, block, TILE.pack, COLUMNS, TILE)
        dy = _strip_of(_words(dy_ptr, TILE), dy_shape, image, column, block, TILE.pack, COLUMNS, TILE)

        # Segments share out the steps from the first that holds input to the last that holds input or gradient.
        top, bottom = _steps_inside(residue, source_height, ROWS)
        begin = tl.minimum(top, ROWS.depth - 1) + segment * segment_steps
        end = tl.minimum(begin + segment_steps, tl.maximum(bottom, tl.cdiv(target_height - residue, ROWS.dilation)))

        fetched: tl.tuple = ()
        for ahead in tl.static_range(TILE.steps):
            rows = _load_step(x, begin + ahead, (residue, end, source_height), ROWS, COLUMNS, TILE)
            fetched += ((rows, _load_gradient(dy, begin + ahead, (residue, end, target_height), ROWS, COLUMNS, TILE)),)
        recent: tl.tuple = ()
        for age in tl.static_range(1, ROWS.depth):
            recent += (
                _widen_row(
                    _load_gradient(dy, begin - age, (residue, end, target_height), ROWS, COLUMNS, TILE), dtype, TILE
                ),
            )
            if BIAS:
                bias = tl.where(segment == 0, _add_row(bias, recent[age - 1]), bias)
        step = begin
        while step < end:
            for _ in tl.static_range(TILE.unroll):
                inputs: tl.tuple = ()
                for index in tl.static_range(ROWS.down):
                    inputs += (_widen_row(fetched[0][0][index], dtype, TILE),)
                gradients = (_widen_row(fetched[0][1], dtype, TILE),) + recent
                rows = _load_step(x, step + TILE.steps, (residue, end, source_height), ROWS, COLUMNS, TILE)
                fetched = fetched[1:] + (
                    (rows, _load_gradient(dy, step + TILE.steps, (residue, end, target_height), ROWS, COLUMNS, TILE)),
                )
                earlier, totals = totals, ()
                for tap in tl.static_range(ROWS.taps):
                    pair = (inputs[tap % ROWS.down], gradients[tap // ROWS.down])
                    totals += (_correlate(earlier[tap], pair[0], pair[1], COLUMNS, TILE),)
                if BIAS:
                    bias = _add_row(bias, gradients[0])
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
