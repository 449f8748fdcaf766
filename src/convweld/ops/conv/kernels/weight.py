"""The weight gradient: dyᵀ times gathered pixels, split over rows, with the parts added afterwards in a fixed order."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, in_image, locate, narrow, program_tile
from convweld.ops.conv.kernels.stem import first_plane, tap_pixels
from convweld.runtime.launcher import kernel


@kernel
def conv_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.int32,
    filters: tl.int32,
    depth: tl.int32,
    pixel: tl.int32,
    height: tl.int32,
    width: tl.int32,
    out_height: tl.int32,
    out_width: tl.int32,
    by_height: tl.int64,
    by_width: tl.int64,
    planes: tl.int32,
    out_planes: tl.int32,
    by_planes: tl.int64,
    part_rows: tl.int32,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    PLANE_STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    GATHERED: tl.constexpr,
    PADDED: tl.constexpr,
    TF32: tl.constexpr,
    ALIGN_IN: tl.constexpr,
    ALIGN_OUT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # Reads x and dy once: the programs of one part run side by side and share them through the L2 cache. Writes float32
    # [parts, filters, taps, depth]. Where `depth` is small, a tile's columns span several taps, to read dy less often.
    # A folded layer also wants dy's [parts, filters] sums. They are a product too: on Hopper, a tile that feeds both
    # `tl.dot` and `tl.sum` in a pipelined loop is reported to give wrong results.
    filters, depth = aligned(filters, ALIGN_OUT), aligned(depth, ALIGN_IN)
    depth_tiles = tl.cdiv(depth, BLOCK_DEPTH)
    column_tiles = depth_tiles * tl.cdiv(TAPS[0] * TAPS[1], BLOCK_TAPS)
    column_tile = tl.program_id(0) % column_tiles
    filter = tl.program_id(0) // column_tiles * BLOCK_FILTERS + tl.arange(0, BLOCK_FILTERS)
    column = tl.arange(0, BLOCK_TAPS * BLOCK_DEPTH)
    tap = column_tile // depth_tiles * BLOCK_TAPS + column // BLOCK_DEPTH
    channel = column_tile % depth_tiles * BLOCK_DEPTH + column % BLOCK_DEPTH
    down, across = tap // TAPS[1], tap % TAPS[1]
    wanted = (tap < TAPS[0] * TAPS[1]) & (channel < depth)
    tap_ptr = (
        x_ptr + (aligned(tap_pixels(down, across, height, width, PLANE_STRIDE) * pixel, ALIGN_IN) + channel)[None, :]
    )

    part = tl.program_id(1)
    total = tl.zeros((BLOCK_FILTERS, BLOCK_TAPS * BLOCK_DEPTH), tl.float32)
    if sums_ptr is not None:
        sums = tl.zeros((BLOCK_FILTERS, 16), tl.float32)
        ones = narrow(tl.full((BLOCK_ROWS, 16), 1.0, tl.float32), dy_ptr.dtype.element_ty)
    for start in range(0, tl.minimum(part_rows, rows - part * part_rows), BLOCK_ROWS):
        row = part * part_rows + start + tl.arange(0, BLOCK_ROWS)[:, None]
        present = (row < rows) & wanted[None, :]
        corner = row
        if GATHERED:
            sample, top, left = locate(row, out_height, out_width, by_height, by_width)
            top, left = top * STRIDE[0] - PADDING[0], left * STRIDE[1] - PADDING[1]
            corner = (first_plane(sample, planes, out_planes, by_planes, PLANE_STRIDE) * height + top) * width + left
            if PADDED:
                present &= in_image(top + down[None, :], left + across[None, :], height, width)
        x = tl.load(tap_ptr + aligned(corner.to(tl.int64) * pixel, ALIGN_IN), mask=present, other=0.0)
        inside = (row < rows) & (filter < filters)[None, :]
        dy = tl.load(dy_ptr + row.to(tl.int64) * filters + filter[None, :], mask=inside, other=0.0)
        total = dot(tl.trans(dy), x, total, TF32)
        if sums_ptr is not None:
            sums = dot(tl.trans(dy), ones, sums, TF32)
    if sums_ptr is not None:
        first = (filter < filters)[:, None] & (tl.arange(0, 16) + column_tile == 0)[None, :]
        tl.store(tl.broadcast_to((sums_ptr + part * filters + filter)[:, None], sums.shape), sums, mask=first)
    filter_ptr = parts_ptr + (part * filters + filter[:, None]).to(tl.int64) * (TAPS[0] * TAPS[1] * depth)
    tl.store(filter_ptr + (tap * depth + channel)[None, :], total, mask=(filter < filters)[:, None] & wanted[None, :])


@kernel
def conv_weight_gradient_sum(
    parts_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    parts: tl.int32,
    elements: tl.int32,
    planes: tl.int32,
    lines: tl.int32,
    line_taps: tl.int32,
    pixel: tl.int32,
    taps_across: tl.int32,
    channels: tl.int32,
    filter_stride: tl.int32,
    channel_stride: tl.int32,
    plane_stride: tl.int32,
    down_stride: tl.int32,
    across_stride: tl.int32,
    SAME_ORDER: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_ELEMENTS: tl.constexpr,
) -> None:
    # Reads the parts, mostly from the L2 cache, as [parts, filters, planes, lines, line_taps, pixel]. Writes the
    # gradient in the weight's own dtype and strides, leaving out the taps and channels that a stem was padded with.
    # A gradient in the parts' own order needs no divisions, and gets wide stores.
    elements = aligned(elements, ALIGN)
    element = tl.program_id(0) * BLOCK_ELEMENTS + tl.arange(0, BLOCK_ELEMENTS)
    total = tl.zeros((BLOCK_PARTS, BLOCK_ELEMENTS), tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)[:, None]
        present = (part < parts) & (element < elements)[None, :]
        total += tl.load(parts_ptr + part.to(tl.int64) * elements + element[None, :], mask=present, other=0.0)
    offset, inside = element, element < elements
    if not SAME_ORDER:
        channel, tap = element % pixel, element // pixel
        across, line = tap % line_taps, tap // line_taps
        plane = line // lines
        offset = plane // planes * filter_stride + plane % planes * plane_stride
        offset += channel * channel_stride + line % lines * down_stride + across * across_stride
        inside &= (channel < channels) & (across < taps_across)
    tl.store(dw_ptr + offset, narrow(tl.sum(total, 0), dw_ptr.dtype.element_ty), mask=inside)


@kernel
def conv_weight_gradient_sum_turned(
    parts_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    parts: tl.int32,
    filters: tl.int32,
    channels: tl.int32,
    TAPS: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # The same bytes, from [parts, filters, taps, channels] into PyTorch's default [filters, channels, taps]. A program
    # takes all taps of some of a filter's channels, so that it writes one run of memory and not an element a sector.
    channels = aligned(channels, ALIGN)
    filter, channel = program_tile(channels, BLOCK_CHANNELS)
    tap = tl.arange(0, BLOCK_TAPS)[:, None]
    inside = (tap < TAPS) & (channel < channels)
    at = parts_ptr + ((filter * TAPS + tap) * channels + channel)
    total = tl.zeros((BLOCK_TAPS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        for step in tl.static_range(BLOCK_PARTS):
            first = (tl.cast(start, tl.int64) + step) * filters * TAPS * channels
            total += tl.load(at + first, mask=inside & (start + step < parts), other=0.0)
    at = dw_ptr + ((filter * channels + channel) * TAPS + tap)
    tl.store(at, narrow(total, dw_ptr.dtype.element_ty), mask=inside)
