"""A map is [samples, pixels, channels], and a program stays within one sample."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow, pitch_of
from convweld.runtime.launcher import kernel


@kernel
def excite_sums(
    x_ptr: tl.tensor,
    other_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    factor: tl.float32,
    pixels: tl.int32,
    channels: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # factor · Σ x, or Σ x · other, over each sample's pixels. Reads each map once; a program walks a strip of channels.
    channels = aligned(channels, ALIGN)
    tiles = tl.cdiv(channels, BLOCK_CHANNELS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    channel = tl.program_id(0) % tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    total = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, pixels, BLOCK_PIXELS):
        pixel = start + tl.arange(0, BLOCK_PIXELS)[:, None]
        inside, offset = (pixel < pixels) & (channel < channels), (sample * pixels + pixel) * channels + channel
        value = tl.load(x_ptr + offset, mask=inside, other=0.0).to(tl.float32)
        if other_ptr is not None:
            value *= tl.load(other_ptr + offset, mask=inside, other=0.0).to(tl.float32)
        total += value
    sums = narrow(tl.sum(total, 0, keep_dims=True) * factor, sums_ptr.dtype.element_ty)
    tl.store(sums_ptr + sample * channels + channel, sums, mask=channel < channels)


@kernel
def excite_scale(
    x_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixels: tl.int32,
    channels: tl.int32,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # x · scale + spread / pixels, with one scale and spread a sample and channel; either term may be absent. Reads x
    # and writes the output once, a tile a program.
    channels = aligned(channels, ALIGN)
    tiles, pixel_tiles = tl.cdiv(channels, BLOCK_CHANNELS), tl.cdiv(pixels, BLOCK_PIXELS)
    sample = (tl.program_id(0) // tiles // pixel_tiles).to(tl.int64)
    pixel = tl.program_id(0) // tiles % pixel_tiles * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel = tl.program_id(0) % tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside, offset = (pixel < pixels) & (channel < channels), (sample * pixels + pixel) * channels + channel
    value = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    if x_ptr is not None:
        scale = tl.load(scale_ptr + sample * channels + channel, mask=channel < channels, other=0.0).to(tl.float32)
        value = tl.load(x_ptr + offset, mask=inside, other=0.0).to(tl.float32) * scale
    if spread_ptr is not None:
        value += (
            tl.load(spread_ptr + sample * channels + channel, mask=channel < channels, other=0.0).to(tl.float32)
            / pixels
        )
    destination = (sample * pixels + pixel) * pitch_of(channels, OUT_PITCH) + channel
    tl.store(out_ptr + destination, narrow(value, out_ptr.dtype.element_ty), mask=inside)
