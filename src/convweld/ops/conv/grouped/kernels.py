"""Grouped 3×3 convolution, with as many filters as channels.

A group alone is too narrow for the tensor cores. So a program takes a bundle of whole groups, BUNDLE channels in
BLOCK lanes, and treats it as a dense convolution whose weights are zero between groups. Programs of neighbouring
bundles run side by side, and share the maps' cache lines. `apart` keeps an infinity or NaN inside its group.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, in_depth, in_image, locate, narrow_in_pairs, pitch_of
from convweld.ops.conv.grouped.apart import add_tap, is_spoiled, witness
from convweld.ops.conv.kernels.strips import add_line_moments, slide, store_strip_moments
from convweld.runtime.launcher import kernel


@triton.jit
def _bundle(channels: tl.tensor, BUNDLE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's number among those of its bundle, the bundle's first channel, and how many it has."""
    bundles = tl.cdiv(channels, BUNDLE)
    first = tl.program_id(0) % bundles * BUNDLE
    return tl.program_id(0) // bundles, first, aligned(tl.minimum(channels - first, BUNDLE), 8)


@triton.jit
def _block_diagonal(
    w_ptr: tl.tensor,
    tap: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    bundle: tl.tuple,
    FORWARD: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The weights from lanes of the map that is read to lanes of the one that is written. There are nine taps."""
    first, count = bundle
    channel, filter = (source, target) if FORWARD else (target, source)
    in_group = channel - filter // GROUP * GROUP
    joined = (in_group >= 0) & (in_group < GROUP) & (filter < count) & in_depth(tap, 9)
    return tl.load(w_ptr + (((first + filter) * 9 + tap) * GROUP + in_group), mask=joined, other=0.0)


@kernel
def grouped_sliding(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    y_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    places: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    part_lines: tl.int32,
    FORWARD: tl.constexpr,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BUNDLE: tl.constexpr,
    CHUNKS: tl.constexpr,
    STACKED: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Forward; or, with the filter turned round, the data gradient at stride 1. Reads x and writes y once. A program
    # holds a strip of the batch's `places` output columns, and walks down `part_lines` lines. Each step takes STRIDE
    # input lines under the filter's three columns, and feeds all their output lines at once. So the L2 cache serves
    # each pixel three times and not nine.
    REACH: tl.constexpr = (3 + STRIDE - 1) // STRIDE  # the steps that one output line takes
    channels = aligned(channels, 8)
    part, first, count = _bundle(channels, BUNDLE)
    cuts = tl.cdiv(out_height, part_lines)
    begin, first_place = part % cuts * part_lines, part // cuts * BLOCK_PLACES
    end = tl.minimum(begin + part_lines, out_height)
    place, lane = first_place + tl.arange(0, BLOCK_PLACES)[:, None], tl.arange(0, BLOCK)[None, :]
    sample, column, live = place // out_width, place % out_width, (place < places) & (lane < count)
    corner = column * STRIDE - left
    pitch = pitch_of(channels, OUT_PITCH)
    out_ptr = y_ptr + (sample * out_height * out_width + column).to(tl.int64) * pitch + (first + lane)
    sources: tl.tuple = ()
    for chunk in tl.static_range(len(CHUNKS)):
        deep = CHUNKS[chunk][0] + tl.arange(0, CHUNKS[chunk][1])[None, :]
        across, vector = deep // 8 // (BUNDLE // 8), deep // 8 % (BUNDLE // 8) * 8  # in eights, so that loads are wide
        inside = (place < places) & (across < 3) & (vector < count) & in_depth(corner + across, width)
        offset = (sample * height * width + corner + across).to(tl.int64) * channels
        sources += ((x_ptr + (offset + (first + vector) + deep % 8), inside),)
    weights: tl.tuple = ()
    for later in tl.static_range(1 if STACKED else REACH):
        side = tl.arange(0, 4 * BLOCK if STACKED else BLOCK)[None, :]
        of_line: tl.tuple = ()
        for down in tl.static_range(later * STRIDE, min((later + 1) * STRIDE, 3)):
            for chunk in tl.static_range(len(CHUNKS)):
                deep = CHUNKS[chunk][0] + tl.arange(0, CHUNKS[chunk][1])[:, None]
                tap = tl.where(deep < 3 * BUNDLE, (down + side // BLOCK) * 3 + deep // BUNDLE, 9)
                tap = tap if FORWARD else 8 - tap
                of_line += (_block_diagonal(w_ptr, tap, deep % BUNDLE, side % BLOCK, (first, count), FORWARD, GROUP),)
        weights += (of_line,)

    zeros = tl.zeros((BLOCK_PLACES, BLOCK), tl.float32)
    unfinished, means, m2s = (zeros,) * (REACH - 1), zeros, zeros
    for line in tl.range(begin - (REACH - 1), end, num_stages=STAGES):
        windows: tl.tuple = ()
        for down in tl.static_range(STRIDE):
            x_line = (line + (REACH - 1)) * STRIDE - top + down
            is_there, shift = in_depth(x_line, height), (x_line * width).to(tl.int64) * channels
            for chunk in tl.static_range(len(CHUNKS)):
                windows += (tl.load(sources[chunk][0] + shift, mask=sources[chunk][1] & is_there, other=0.0),)
        total, unfinished = slide(unfinished, windows, weights)
        y = narrow_in_pairs(total, y_ptr.dtype.element_ty)
        tl.store(out_ptr + (line * out_width).to(tl.int64) * pitch, y, mask=live & (line >= begin))
        if moments_ptr is not None:
            counted = tl.where(line >= begin, y.to(tl.float32), 0.0)
            means, m2s = add_line_moments(means, m2s, counted, tl.maximum(line - begin, 0))
        else:
            means = witness(means, total)
    if moments_ptr is not None:
        strip = (moments_ptr, part, first, count, channels, places - first_place, end - begin)
        store_strip_moments(means, m2s, strip)

    if BUNDLE > GROUP and is_spoiled(means):
        tl.debug_barrier()  # another thread may have stored what this one replaces
        corner_ptr = x_ptr + (sample * height * width + corner).to(tl.int64) * channels + first
        own_means, own_m2s = zeros, zeros
        for line in range(begin, end):
            total = zeros
            for index in range(9):
                tap_line, ahead = line * STRIDE - top + index // 3, index % 3
                tap_ptr = corner_ptr + (tap_line * width + ahead).to(tl.int64) * channels
                reached = (place < places) & in_image(tap_line, corner + ahead, height, width)
                turned = index if FORWARD else 8 - index
                total = add_tap(total, tap_ptr, reached, w_ptr + first * (9 * GROUP), turned, count, FORWARD, GROUP)
            own = narrow_in_pairs(total, y_ptr.dtype.element_ty)
            tl.store(out_ptr + (line * out_width).to(tl.int64) * pitch, own, mask=live)
            own_means, own_m2s = add_line_moments(own_means, own_m2s, own, line - begin)
        if moments_ptr is not None:
            store_strip_moments(own_means, own_m2s, strip)


@kernel
def grouped_strided_data_gradient(
    dy_ptr: tl.tensor,
    w_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    cells: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    parts: tl.int32,
    GROUP: tl.constexpr,
    BUNDLE: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # At stride 2. Reads dy and writes dx once. The padded input is cut into cells of 2×2 pixels. A cell takes four
    # pixels of dy, and each tap reaches just one of its own four. A program takes every `parts`-th tile of cells.
    channels = aligned(channels, 8)
    part, first, count = _bundle(channels, BUNDLE)
    lane = tl.arange(0, BLOCK)[None, :]
    weights: tl.tuple = ()
    for tap in tl.static_range(9):
        weights += (
            _block_diagonal(w_ptr, tl.full((), tap, tl.int32), tl.trans(lane), lane, (first, count), False, GROUP),
        )
    lines, places, pitch = tl.cdiv(height + top, 2), tl.cdiv(width + left, 2), pitch_of(channels, OUT_PITCH)
    zeros = tl.zeros((BLOCK_CELLS, BLOCK), tl.float32)
    seen = zeros
    for start in tl.range(part * BLOCK_CELLS, cells, parts * BLOCK_CELLS, num_stages=STAGES):
        cell = start + tl.arange(0, BLOCK_CELLS)[:, None]
        sample, line, place = locate(cell, lines, places, by_height, by_width)
        live = (cell < cells) & (lane < count)
        near: tl.tuple = ()
        for up in tl.static_range(2):
            for back in tl.static_range(2):
                pixel = (sample * out_height + line - up) * out_width + place - back
                inside = live & in_image(line - up, place - back, out_height, out_width)
                near += (tl.load(dy_ptr + pixel.to(tl.int64) * channels + (first + lane), mask=inside, other=0.0),)
        for row in tl.static_range(2):
            for column in tl.static_range(2):
                total = zeros
                for down in tl.static_range(row, 3, 2):
                    for across in tl.static_range(column, 3, 2):
                        total = dot(near[down // 2 * 2 + across // 2], weights[down * 3 + across], total, False)
                x_line, x_place = 2 * line + row - top, 2 * place + column - left
                x_pixel = ((sample * height + x_line) * width + x_place).to(tl.int64)
                at = dx_ptr + x_pixel * pitch + (first + lane)
                inside = live & in_image(x_line, x_place, height, width)
                tl.store(at, narrow_in_pairs(total, dx_ptr.dtype.element_ty), mask=inside)
                if row + column == 0:  # this pixel reads all four of dy
                    seen = witness(seen, total)

    if BUNDLE > GROUP and is_spoiled(seen):
        tl.debug_barrier()  # another thread may have stored what this one replaces
        for start in range(part * BLOCK_CELLS, cells, parts * BLOCK_CELLS):
            cell = start + tl.arange(0, BLOCK_CELLS)[:, None]
            sample, line, place = locate(cell, lines, places, by_height, by_width)
            for corner in range(4):
                total = zeros
                for down in range(corner // 2, 3, 2):
                    for across in range(corner % 2, 3, 2):
                        y_line, y_place = line - down // 2, place - across // 2
                        pixel = ((sample * out_height + y_line) * out_width + y_place).to(tl.int64)
                        reached = (cell < cells) & in_image(y_line, y_place, out_height, out_width)
                        from_ptr, own_ptr = dy_ptr + pixel * channels + first, w_ptr + first * (9 * GROUP)
                        total = add_tap(total, from_ptr, reached, own_ptr, down * 3 + across, count, False, GROUP)
                x_line, x_place = 2 * line + corner // 2 - top, 2 * place + corner % 2 - left
                at = dx_ptr + ((sample * height + x_line) * width + x_place).to(tl.int64) * pitch + (first + lane)
                inside = (cell < cells) & (lane < count) & in_image(x_line, x_place, height, width)
                tl.store(at, narrow_in_pairs(total, dx_ptr.dtype.element_ty), mask=inside)


@kernel
def grouped_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    part_rows: tl.int32,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    BUNDLE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Reads x and dy once, and each three times from the L2 cache. A row is an input line at an output column. There, x
    # under the filter's three columns, times dy under its three rows, gives all nine taps in one product. A bundle
    # wider than BLOCK is cut into squares. Writes float32 [parts, filters, 9, GROUP].
    SQUARES: tl.constexpr = (BUNDLE + BLOCK - 1) // BLOCK
    channels = aligned(channels, 8)
    square, first, count = _bundle(channels, BUNDLE)
    tap, lane = tl.arange(0, 4 * BLOCK) // BLOCK, tl.arange(0, 4 * BLOCK) % BLOCK
    filter, channel = square // SQUARES * BLOCK + lane, square % SQUARES * BLOCK + lane
    real_filter, real_channel = (tap < 3) & (filter < count), (tap < 3) & (channel < count)

    part = tl.program_id(1)
    total = tl.zeros((4 * BLOCK, 4 * BLOCK), tl.float32)
    for start in range(0, tl.minimum(part_rows, rows - part * part_rows), BLOCK_ROWS):
        row = part * part_rows + start + tl.arange(0, BLOCK_ROWS)[:, None]
        sample, line, place = locate(row, height, out_width, by_height, by_width)
        across = place * STRIDE - left + tap[None, :]
        at = x_ptr + ((sample * height + line) * width + across).to(tl.int64) * channels + (first + channel)[None, :]
        x = tl.load(at, mask=(row < rows) & real_channel[None, :] & (across >= 0) & (across < width), other=0.0)
        reach = line + top - tap[None, :]
        out_line = reach >> (STRIDE - 1)
        inside = (row < rows) & real_filter[None, :] & (reach & (STRIDE - 1) == 0) & (reach >= 0)
        at = dy_ptr + ((sample * out_height + out_line) * out_width + place).to(tl.int64) * channels
        dy = tl.load(at + (first + filter)[None, :], mask=inside & (out_line < out_height), other=0.0)
        total = dot(tl.trans(dy), x, total, False)

    in_group = channel[None, :] - (filter // GROUP * GROUP)[:, None]
    joined = real_filter[:, None] & real_channel[None, :] & (in_group >= 0) & (in_group < GROUP)
    filter_ptr = parts_ptr + (part * channels + first + filter[:, None]).to(tl.int64) * (9 * GROUP)
    tl.store(filter_ptr + ((tap[:, None] * 3 + tap[None, :]) * GROUP + in_group), total, mask=joined)
