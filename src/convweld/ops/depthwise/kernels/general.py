"""Any depthwise convolution, in either layout: one masked load a tap, with reuse left to the caches.

Tiles are [pixels, channels], with one channel in NCHW. ROWS and COLUMNS are `problem.Axis` records. Pixels are
counted in 64 bits where WIDE says that 32 are too few; addresses always are.

A 3-D map goes as a tall 2-D one, plane below plane, and so does its filter. DEPTH and the heights of one plane are None
in 2-D, which is why those have no type of number.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow, pitch_of
from convweld.ops.depthwise.kernels.partials import store_eight
from convweld.runtime.launcher import kernel


@triton.jit
def _count(value: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    return value.to(tl.int64 if WIDE else tl.int32)


@triton.jit
def _plane(
    image: tl.tensor, channel: tl.tensor, channels: tl.tensor, pixels: tl.tensor, CHANNELS_LAST: tl.constexpr
) -> tl.tensor:
    """The offset of a channel's first pixel."""
    if CHANNELS_LAST:
        return image.to(tl.int64) * pixels * channels + channel
    else:
        return (image.to(tl.int64) * channels + channel) * pixels


@triton.jit
def _pixel(index: tl.tensor, channels: tl.tensor, CHANNELS_LAST: tl.constexpr) -> tl.tensor:
    """The offset of a pixel from its channel's first."""
    if CHANNELS_LAST:
        return index.to(tl.int64) * channels
    else:
        return index


@triton.jit
def input_of(output: tl.tensor, tap: tl.tensor, size: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """The input that a tap joins to an output, and whether there is one."""
    spread = output * AXIS.down + (tap * AXIS.dilation - AXIS.pad)
    return spread // AXIS.up, (spread >= 0) & (spread % AXIS.up == 0) & (spread // AXIS.up < size)


@triton.jit
def _input_row(
    row: tl.tensor,
    tap: tl.tensor,
    height: tl.tensor,
    source_plane_height: tl.tensor,
    target_plane_height: tl.tensor,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """`input_of` for rows, which in 3-D are counted through all the planes."""
    if DEPTH is None:
        return input_of(row, tap, height, ROWS)
    else:
        plane, in_depth = input_of(row // target_plane_height, tap // ROWS.taps, height // source_plane_height, DEPTH)
        within, in_plane = input_of(row % target_plane_height, tap % ROWS.taps, source_plane_height, ROWS)
        return plane * source_plane_height + within, in_depth & in_plane


@kernel
def depthwise_general(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    images: tl.int64,
    channels: tl.int32,
    source_height: tl.int64,
    source_width: tl.int64,
    target_height: tl.int64,
    target_width: tl.int64,
    source_plane_height: tl.tensor,
    target_plane_height: tl.tensor,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    FAN_IN: tl.constexpr,
    REVERSED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    UNROLL: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Forward, where FAN_OUT targets share a source channel, or the data gradient, where a target sums FAN_IN."""
    TAP_ROWS: tl.constexpr = ROWS.taps if DEPTH is None else DEPTH.taps * ROWS.taps
    channels = aligned(channels, ALIGN)
    source_channels = channels * FAN_IN // FAN_OUT
    source_height, source_width = _count(source_height, WIDE), _count(source_width, WIDE)
    target_height, target_width = _count(target_height, WIDE), _count(target_width, WIDE)
    blocks = tl.cdiv(channels, BLOCK_CHANNELS)
    channel = tl.program_id(0) % blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    pixel = _count(tl.program_id(0) // blocks, WIDE) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    column, row = pixel % target_width, pixel // target_width % target_height
    image = pixel // target_width // target_height
    inside = (image < _count(images, WIDE)) & (channel < channels)

    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    for member in range(FAN_IN):
        filter_index = channel * FAN_IN + member
        pixels = source_height * source_width
        plane_ptr = source_ptr + _plane(image, filter_index // FAN_OUT, source_channels, pixels, CHANNELS_LAST)
        for row_tap in range(TAP_ROWS):
            source_row, row_inside = _input_row(
                row, row_tap, source_height, source_plane_height, target_plane_height, DEPTH, ROWS
            )
            row_total = tl.zeros_like(total)
            for column_tap in tl.range(COLUMNS.taps, loop_unroll_factor=UNROLL):
                source_column, column_inside = input_of(column, column_tap, source_width, COLUMNS)
                at = plane_ptr + _pixel(source_row * source_width + source_column, source_channels, CHANNELS_LAST)
                value = tl.load(at, mask=inside & row_inside & column_inside, other=0.0)
                tap = row_tap * COLUMNS.taps + column_tap
                stored = TAP_ROWS * COLUMNS.taps - 1 - tap if REVERSED else tap
                weight_at = weight_ptr + stored * (channels * FAN_IN).to(tl.int64) + filter_index
                weight = tl.load(weight_at, mask=channel < channels, other=0.0)
                row_total += value.to(tl.float32) * weight.to(tl.float32)
            total += row_total
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, mask=channel < channels).to(tl.float32)
    pitch = pitch_of(channels, OUT_PITCH)
    at = target_ptr + _plane(image, channel, pitch, target_height * target_width, CHANNELS_LAST)
    at += _pixel(row * target_width + column, pitch, CHANNELS_LAST)
    tl.store(at, narrow(total, target_ptr.dtype.element_ty), mask=inside)


@kernel
def depthwise_general_weight_gradient(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    images: tl.int64,
    channels: tl.int32,
    source_height: tl.int64,
    source_width: tl.int64,
    target_height: tl.int64,
    target_width: tl.int64,
    parts: tl.int32,
    source_plane_height: tl.tensor,
    target_plane_height: tl.tensor,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    SLOTS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    WIDE: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """A program sums eight taps. Without `x_ptr` it sums dy alone, into slot 0: the gradient of the bias."""
    TAP_ROWS: tl.constexpr = ROWS.taps if DEPTH is None else DEPTH.taps * ROWS.taps
    channels = aligned(channels, ALIGN)
    source_channels = channels // FAN_OUT
    source_height, source_width = _count(source_height, WIDE), _count(source_width, WIDE)
    target_height, target_width = _count(target_height, WIDE), _count(target_width, WIDE)
    blocks = tl.cdiv(channels, BLOCK_CHANNELS)
    first_tap, rest = tl.program_id(0) % (SLOTS // 8) * 8, tl.program_id(0) // (SLOTS // 8)
    part = rest // blocks
    channel = rest % blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    pixels = _count(images, WIDE) * target_height * target_width

    zero = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    totals: tl.tuple = (zero, zero, zero, zero, zero, zero, zero, zero)
    for first in range(_count(part, WIDE) * BLOCK_PIXELS, pixels, parts * BLOCK_PIXELS):
        pixel = first + tl.arange(0, BLOCK_PIXELS)[:, None]
        image, within = pixel // (target_height * target_width), pixel % (target_height * target_width)
        inside = (pixel < pixels) & (channel < channels)[None, :]
        at = dy_ptr + _plane(image, channel[None, :], channels, target_height * target_width, CHANNELS_LAST)
        dy = tl.load(at + _pixel(within, channels, CHANNELS_LAST), mask=inside, other=0.0).to(tl.float32)
        if x_ptr is None:
            totals = (totals[0] + dy,) + totals[1:]
        else:
            row, column = within // target_width, within % target_width
            source_channel = channel[None, :] // FAN_OUT
            plane = _plane(image, source_channel, source_channels, source_height * source_width, CHANNELS_LAST)
            earlier, totals = totals, ()
            for index in tl.static_range(8):
                tap = first_tap + index
                source_row, row_inside = _input_row(
                    row, tap // COLUMNS.taps, source_height, source_plane_height, target_plane_height, DEPTH, ROWS
                )
                source_column, column_inside = input_of(column, tap % COLUMNS.taps, source_width, COLUMNS)
                at = x_ptr + plane + _pixel(source_row * source_width + source_column, source_channels, CHANNELS_LAST)
                wanted = inside & row_inside & column_inside & (tap < TAP_ROWS * COLUMNS.taps)
                totals += (earlier[index] + dy * tl.load(at, mask=wanted, other=0.0).to(tl.float32),)
    slots_ptr = partial_ptr + (part.to(tl.int64) * channels + channel) * SLOTS + first_tap
    store_eight(slots_ptr, channel < channels, totals, 0)
