"""Large kernels, on tensor cores. For one channel, one row of taps is a banded matrix from input to output columns:

    y[(image, row), :] = Σ over tap rows  x[(image, row + tap row), :] · band[tap row]

Device memory sees each map once; the L2 cache serves the input again for every tap row, and that sets the speed.
Maps are read as planes whose rows start on an aligned `pitch`. A tile of BLOCK_OUT output columns reads a window of
CHUNKS · BLOCK_IN input columns that starts at START plus the tile's own offset, so one band serves every tile.
ROWS and COLUMNS are `problem.Axis` records.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, divide, dot, narrow, pitch_of
from convweld.ops.depthwise.kernels.general import input_of
from convweld.runtime.launcher import kernel

_FAR = tl.constexpr(2**30)  # a row above every image, whatever row or tap is added to it


@kernel
def depthwise_bands(
    weight_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    filters: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSED: tl.constexpr,
    START: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    """Spread [taps, filters] weights into [filters, tap rows, window, BLOCK_OUT] bands, one tap row a program."""
    filter_index, row_tap = tl.program_id(0) // ROWS.taps, tl.program_id(0) % ROWS.taps
    column_tap = tl.arange(0, BLOCK_TAPS)
    tap = row_tap * COLUMNS.taps + column_tap
    stored = ROWS.taps * COLUMNS.taps - 1 - tap if REVERSED else tap
    weights = tl.load(
        weight_ptr + stored.to(tl.int64) * filters + filter_index, mask=column_tap < COLUMNS.taps, other=0
    )
    for chunk in range(CHUNKS):
        at = chunk * BLOCK_IN * BLOCK_OUT + tl.arange(0, BLOCK_IN * BLOCK_OUT)
        spread = (START + at // BLOCK_OUT) * COLUMNS.up + COLUMNS.pad - at % BLOCK_OUT * COLUMNS.down
        on_band = (spread >= 0) & (spread % COLUMNS.dilation == 0) & (spread < COLUMNS.taps * COLUMNS.dilation)
        band = tl.gather(weights, tl.where(on_band, spread // COLUMNS.dilation, COLUMNS.taps), axis=0)
        tl.store(bands_ptr + tl.program_id(0).to(tl.int64) * (CHUNKS * BLOCK_IN * BLOCK_OUT) + at, band)


@kernel
def depthwise_banded(
    source_ptr: tl.tensor,
    bands_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    lines: tl.int32,
    channels: tl.int32,
    source_height: tl.int32,
    source_pitch: tl.int32,
    target_height: tl.int32,
    target_pitch: tl.int32,
    tiles: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    START: tl.constexpr,
    CHUNKS: tl.constexpr,
    SOURCE_ALIGN: tl.constexpr,
    TARGET_ALIGN: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
) -> None:
    """Forward or data gradient. `lines` counts one channel's output rows over the whole batch."""
    source_pitch, target_pitch = aligned(source_pitch, SOURCE_ALIGN), aligned(target_pitch, TARGET_ALIGN)
    blocks = tl.cdiv(lines, BLOCK_LINES)
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    channel = rest // blocks
    line = rest % blocks * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[:, None]
    image, row = (line // target_height).to(tl.int64), line % target_height
    first_plane = image * (channels * FAN_IN // FAN_OUT) + channel * FAN_IN // FAN_OUT
    lines_ptr = source_ptr + first_plane * source_height * source_pitch
    window = tile * (BLOCK_OUT * COLUMNS.down // COLUMNS.up) + START + tl.arange(0, BLOCK_IN)[None, :]
    ROUNDS: tl.constexpr = FAN_IN * ROWS.taps * CHUNKS
    band_ptr = bands_ptr + channel.to(tl.int64) * (ROUNDS * BLOCK_IN * BLOCK_OUT)
    band_ptr += tl.arange(0, BLOCK_IN)[:, None] * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]

    total = tl.zeros((BLOCK_LINES, BLOCK_OUT), tl.float32)
    for index in range(ROUNDS):
        source_row, row_inside = input_of(row, index // CHUNKS % ROWS.taps, source_height, ROWS)
        source_row += index // (CHUNKS * ROWS.taps) * source_height
        source_column = window + index % CHUNKS * BLOCK_IN
        inside = row_inside & (line < lines) & (source_column >= 0) & (source_column < source_pitch)
        values = tl.load(lines_ptr + source_row.to(tl.int64) * source_pitch + source_column, mask=inside, other=0.0)
        total = dot(values, tl.load(band_ptr + index * (BLOCK_IN * BLOCK_OUT)), total, False)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel).to(tl.float32)
    column = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
    at = target_ptr + ((image * channels + channel) * target_height + row) * target_pitch + column
    tl.store(at, narrow(total, target_ptr.dtype.element_ty), mask=(line < lines) & (column < target_pitch))


@triton.jit
def _sum_diagonals(
    products: tl.tensor, column: tl.tensor, tap: tl.tensor, COLUMNS: tl.constexpr, BLOCK_IN: tl.constexpr
) -> tl.tensor:
    """[tap rows · BLOCK_IN, output columns] products -> [tap rows, taps]: each tap owns one diagonal."""
    spread = column[:, None] + COLUMNS.pad - tap[None, :] * COLUMNS.dilation
    on_band = (spread >= 0) & (spread % COLUMNS.down == 0) & (spread < products.shape[1] * COLUMNS.down)
    picked = tl.where(on_band, tl.gather(products, tl.where(on_band, spread // COLUMNS.down, 0), axis=1), 0.0)
    return tl.sum(tl.reshape(picked, (products.shape[0] // BLOCK_IN, BLOCK_IN, tap.shape[0])), axis=1)


@kernel
def depthwise_banded_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    lines: tl.int32,
    channels: tl.int32,
    source_height: tl.int32,
    source_pitch: tl.int32,
    target_height: tl.int32,
    target_pitch: tl.int32,
    height_multiplier: tl.int32,
    height_shift: tl.int32,
    tiles: tl.int32,
    shares: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDE: tl.constexpr,
    START: tl.constexpr,
    CHUNKS: tl.constexpr,
    SOURCE_ALIGN: tl.constexpr,
    TARGET_ALIGN: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_TAP_ROWS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    """xᵀ dy for a few tap rows side by side, over one share of the lines. A part is one chunk of one share."""
    source_pitch, target_pitch = aligned(source_pitch, SOURCE_ALIGN), aligned(target_pitch, TARGET_ALIGN)
    GROUPS: tl.constexpr = (ROWS.taps + BLOCK_TAP_ROWS - 1) // BLOCK_TAP_ROWS
    first_tap_row, rest = tl.program_id(0) % GROUPS * BLOCK_TAP_ROWS, tl.program_id(0) // GROUPS
    part, channel = rest % (shares * CHUNKS), rest // (shares * CHUNKS)
    stacked = tl.arange(0, BLOCK_TAP_ROWS * BLOCK_IN)
    row_tap = (first_tap_row + stacked // BLOCK_IN)[None, :]
    lift = row_tap * ROWS.dilation - ROWS.pad
    window = START + part % CHUNKS * BLOCK_IN + stacked % BLOCK_IN

    products = tl.zeros((BLOCK_TAP_ROWS * BLOCK_IN, BLOCK_OUT), tl.float32)
    for index in range(part // CHUNKS, tl.cdiv(lines, BLOCK_LINES) * tiles, shares):
        tile = index % tiles
        line = index // tiles * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[:, None]
        image = divide(line, height_multiplier, height_shift)
        row = line - image * target_height
        column = tile * BLOCK_OUT + tl.arange(0, BLOCK_OUT)[None, :]
        image = image.to(tl.int64 if WIDE else tl.int32)
        at = dy_ptr + (((image * channels + channel) * target_height + row) * target_pitch + column)
        dy = tl.load(at, mask=(line < lines) & (column < target_pitch), other=0.0)
        source_column = tile * (BLOCK_OUT * COLUMNS.down) + window[None, :]
        wanted = (row_tap < ROWS.taps) & (source_column >= 0) & (source_column < source_pitch)
        source_row = tl.where(line < lines, row * ROWS.down, -_FAR) + tl.where(wanted, lift, -_FAR)
        plane = image * (channels // FAN_OUT) + channel // FAN_OUT
        at = x_ptr + ((plane * source_height + row * ROWS.down) * source_pitch + (lift * source_pitch + source_column))
        x = tl.load(at, mask=source_row.to(tl.uint32) < source_height.to(tl.uint32), other=0.0)
        products = dot(tl.trans(x), dy, products, False)

    tap_row = first_tap_row + tl.arange(0, BLOCK_TAP_ROWS)[:, None]
    slots_ptr = partial_ptr + (part.to(tl.int64) * channels + channel) * SLOTS + tap_row * COLUMNS.taps
    for first_tap in range(0, COLUMNS.taps, BLOCK_TAPS):
        tap = first_tap + tl.arange(0, BLOCK_TAPS)
        sums = _sum_diagonals(products, window, tap, COLUMNS, BLOCK_IN)
        tl.store(slots_ptr + tap[None, :], sums, mask=(tap_row < ROWS.taps) & (tap < COLUMNS.taps)[None, :])


@kernel
def depthwise_planes(
    map_ptr: tl.tensor,
    planes_ptr: tl.tensor,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    pitch: tl.int32,
    CHANNELS_LAST: tl.constexpr,
    TO_PLANES: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    CHANNEL_ALIGN: tl.constexpr,
    PITCH_ALIGN: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
) -> None:
    """Copy a feature map into [images, channels, height, pitch] planes, with zeros past its width, or back."""
    channels, pitch = aligned(channels, CHANNEL_ALIGN), aligned(pitch, PITCH_ALIGN)
    channel_blocks, pixel_blocks = tl.cdiv(channels, BLOCK_CHANNELS), tl.cdiv(height * pitch, BLOCK_PIXELS)
    rest = tl.program_id(0) // channel_blocks
    image = (rest // pixel_blocks).to(tl.int64)
    channel = tl.program_id(0) % channel_blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[:, None]
    padded = rest % pixel_blocks * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :]
    pixel = padded // pitch * width + padded % pitch
    if CHANNELS_LAST:
        map_at = map_ptr + (image * height * width + pixel) * pitch_of(channels, OUT_PITCH) + channel
    else:
        map_at = map_ptr + (image * channels + channel) * (height * width) + pixel
    planes_at = planes_ptr + (image * channels + channel) * (height * pitch) + padded
    in_planes = (channel < channels) & (padded < height * pitch)
    in_map = in_planes & (padded % pitch < width)
    if TO_PLANES:
        tl.store(planes_at, tl.load(map_at, mask=in_map, other=0.0), mask=in_planes)
    else:
        tl.store(map_at, tl.load(planes_at, mask=in_planes), mask=in_map)
