"""In channels-last, the three pixels under a line of the filter are one run of memory, here called a window."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import dot, in_depth, locate, locate_plane, narrow_in_pairs
from convweld.ops.conv.kernels.strips import add_line_moments, slide, store_strip_moments
from convweld.runtime.launcher import kernel


@triton.jit
def _weights(
    w_ptr: tl.tensor,
    lane: tl.tensor,
    down: tl.tensor,
    column: tl.tensor,
    FORWARD: tl.constexpr,
    PLANE_TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A lane is a channel of a window in one of the filter's planes. `down` is the filter's line."""
    TAPS: tl.constexpr = 9 * PLANE_TAPS
    first_tap, along = lane // (3 * DEPTH) * 9 + down * 3, lane % (3 * DEPTH)
    if FORWARD:
        at = w_ptr + ((column * TAPS + first_tap) * DEPTH + along)
    else:
        at = w_ptr + ((lane % DEPTH * TAPS + TAPS - 1 - first_tap - lane // DEPTH % 3) * COLUMNS + column)
    return tl.load(at, mask=(lane < 3 * PLANE_TAPS * DEPTH) & (down < 3) & (column < COLUMNS), other=0.0)


@kernel
def narrow_sliding(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    y_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    places: tl.int32,
    planes: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_planes: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    part_lines: tl.int32,
    PADDING: tl.constexpr,
    FORWARD: tl.constexpr,
    PLANE_TAPS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNKS: tl.constexpr,
    STACKED: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_PLACES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # Forward; or, with the filter turned round, the data gradient. Reads x and writes y once. A program holds a strip
    # of a segment's `places` output columns, and walks down its lines with all weights in shared memory. A window
    # feeds its three output lines at once, so the L2 cache serves each pixel three times for each plane of the filter,
    # and not nine. STACKED, the filter's three lines lie side by side in one product.
    COLUMN_TILES: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    part, first_column = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES * BLOCK_COLUMNS
    strips, cuts = tl.cdiv(places, BLOCK_PLACES), tl.cdiv(out_height, part_lines)
    first_place, begin = part % strips * BLOCK_PLACES, part // strips % cuts * part_lines
    lines, segment = tl.minimum(part_lines, out_height - begin), part // strips // cuts
    place = first_place + tl.arange(0, BLOCK_PLACES)[:, None]
    column = first_column + tl.arange(0, BLOCK_COLUMNS)[None, :]
    sample, plane, across = locate(segment * places + place, out_planes, out_width, by_height, by_width)
    corner = ((sample * planes + plane - PADDING[0]) * height + begin - PADDING[1]) * width + across - PADDING[2]
    first_pixel = ((sample * out_planes + plane) * out_height + begin) * out_width + across
    out, stored = first_pixel.to(tl.int64) * COLUMNS + column, (place < places) & (column < COLUMNS)

    sources: tl.tuple = ()
    for chunk in tl.static_range(len(CHUNKS)):
        lane = CHUNKS[chunk][0] + tl.arange(0, CHUNKS[chunk][1])[None, :]
        ahead, along = lane // (3 * DEPTH), lane % (3 * DEPTH)
        inside = (place < places) & (ahead < PLANE_TAPS) & in_depth(plane - PADDING[0] + ahead, planes)
        inside &= in_depth(across - PADDING[2] + lane // DEPTH % 3, width)
        sources += ((x_ptr + ((corner + ahead * height * width).to(tl.int64) * DEPTH + along), inside),)
    weights: tl.tuple = ()
    for line in tl.static_range(1 if STACKED else 3):
        side = tl.arange(0, 4 * BLOCK_COLUMNS if STACKED else BLOCK_COLUMNS)[None, :]
        down, own = line + side // BLOCK_COLUMNS, first_column + side % BLOCK_COLUMNS
        of_line: tl.tuple = ()
        for chunk in tl.static_range(len(CHUNKS)):
            deep = CHUNKS[chunk][0] + tl.arange(0, CHUNKS[chunk][1])[:, None]
            of_line += (_weights(w_ptr, deep, down, own, FORWARD, PLANE_TAPS, DEPTH, COLUMNS),)
        weights += (of_line,)

    zeros = tl.zeros((BLOCK_PLACES, BLOCK_COLUMNS), tl.float32)
    unfinished, means, m2s = (zeros, zeros), zeros, zeros
    for step in tl.range(0, lines + 2, num_stages=STAGES):
        is_there, shift = in_depth(begin - PADDING[1] + step, height), (step * width).to(tl.int64) * DEPTH
        windows: tl.tuple = ()
        for chunk in tl.static_range(len(CHUNKS)):
            windows += (tl.load(sources[chunk][0] + shift, mask=sources[chunk][1] & is_there, other=0.0),)
        total, unfinished = slide(unfinished, windows, weights)
        at, is_whole = out + ((step - 2) * out_width).to(tl.int64) * COLUMNS, step >= 2
        if onto_ptr is not None:
            total += tl.load(onto_ptr + at, mask=stored & is_whole, other=0.0).to(tl.float32)
        y = narrow_in_pairs(total, y_ptr.dtype.element_ty)
        tl.store(y_ptr + at, y, mask=stored & is_whole)
        if moments_ptr is not None:
            counted = tl.where(is_whole, y.to(tl.float32), 0.0)
            means, m2s = add_line_moments(means, m2s, counted, tl.maximum(step - 2, 0))
    if moments_ptr is not None:
        strip = (moments_ptr, part, first_column, COLUMNS - first_column, COLUMNS, places - first_place, lines)
        store_strip_moments(means, m2s, strip)


@kernel
def narrow_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.int32,
    planes: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_planes: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_depth: tl.int64,
    by_height: tl.int64,
    by_width: tl.int64,
    PADDING: tl.constexpr,
    PLANE_TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    CHUNKS: tl.constexpr,
    WINDOW_CHUNKS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WINDOW: tl.constexpr,
) -> None:
    # Reads x and dy once, and several times from the L2 cache. A row is a line of x at an output column. There the
    # window, times dy under each of the filter's lines, gives all taps. A program keeps those of WINDOW_CHUNKS blocks
    # of the window in registers, and takes the rows in turns. Writes float32 [parts, filters, taps, channels].
    LINES: tl.constexpr = 3 * PLANE_TAPS
    first_lane, part = tl.program_id(0) * (WINDOW_CHUNKS * BLOCK_WINDOW), tl.program_id(1)
    totals: tl.tuple = ()
    for _ in tl.static_range(WINDOW_CHUNKS):
        for chunk in tl.static_range(len(CHUNKS)):
            totals += (tl.zeros((BLOCK_WINDOW, tl.constexpr(CHUNKS[chunk][1])), tl.float32),)
    tl.assume(part * BLOCK_ROWS < rows)
    for start in tl.range(part * BLOCK_ROWS, rows, tl.num_programs(1) * BLOCK_ROWS, num_stages=STAGES):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        image, line, across = locate(row, height, out_width, by_height, by_width)
        sample, plane = locate_plane(image, planes, by_depth, PLANE_TAPS > 1)
        dys: tl.tuple = ()
        for chunk in tl.static_range(len(CHUNKS)):
            column = CHUNKS[chunk][0] + tl.arange(0, CHUNKS[chunk][1])[None, :]
            ahead, down = column // (3 * FILTERS), column // FILTERS % 3
            inside = (row < rows) & (ahead < PLANE_TAPS) & in_depth(line + PADDING[1] - down, out_height)
            first_image = image
            if PLANE_TAPS > 1:
                inside &= in_depth(plane + PADDING[0] - ahead, out_planes)
                first_image = sample * out_planes + plane + PADDING[0]
            pixel = (first_image * out_height + line + PADDING[1]) * out_width + across
            at = dy_ptr + ((pixel - (ahead * out_height + down) * out_width).to(tl.int64) * FILTERS + column % FILTERS)
            dys += (tl.load(at, mask=inside, other=0.0),)
        corner = ((image * height + line) * width + across - PADDING[2]).to(tl.int64)
        added: tl.tuple = ()
        for block in tl.static_range(WINDOW_CHUNKS):
            lane = first_lane + block * BLOCK_WINDOW + tl.arange(0, BLOCK_WINDOW)[None, :]
            present = (row < rows) & (lane < 3 * CHANNELS) & in_depth(across - PADDING[2] + lane // CHANNELS, width)
            x = tl.load(x_ptr + (corner * CHANNELS + lane), mask=present, other=0.0)
            for chunk in tl.static_range(len(CHUNKS)):
                added += (dot(tl.trans(x), dys[chunk], totals[block * len(CHUNKS) + chunk], False),)
        totals = added

    part_ptr = parts_ptr + part.to(tl.int64) * (FILTERS * LINES * 3 * CHANNELS)
    for block in tl.static_range(WINDOW_CHUNKS):
        along = first_lane + block * BLOCK_WINDOW + tl.arange(0, BLOCK_WINDOW)[:, None]
        for chunk in tl.static_range(len(CHUNKS)):
            side = CHUNKS[chunk][0] + tl.arange(0, CHUNKS[chunk][1])[None, :]
            offset = (side % FILTERS * LINES + side // FILTERS) * (3 * CHANNELS) + along
            stored = (along < 3 * CHANNELS) & (side < LINES * FILTERS)
            tl.store(part_ptr + offset, totals[block * len(CHUNKS) + chunk], mask=stored)
