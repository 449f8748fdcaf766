"""The bit an element that says where a piecewise-linear activation is flat."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, first_channel, narrow_in_pairs, pitch_of, program_tile
from convweld.ops.elementwise.kernels.activations import through_mask
from convweld.runtime.launcher import kernel


@triton.jit
def mask_bytes(
    mask_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, channels: tl.tensor, BYTES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a tile of the mask from channel `first` on, and which are inside it.

    The mask is uint8, a row being whole 32-bit words, and a byte's lowest bit is its first channel.
    """
    byte, pitch = first // 8 + tl.arange(0, BYTES)[None, :], tl.cdiv(channels, 32) * 4
    return mask_ptr + row.to(tl.int64) * pitch + byte, (row < rows) & (byte < pitch)


@triton.jit
def _mask_words(
    mask_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, channels: tl.tensor, WORDS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    word, pitch = first // 32 + tl.arange(0, WORDS)[None, :], tl.cdiv(channels, 32)
    return mask_ptr.to(tl.pointer_type(tl.int32)) + row.to(tl.int64) * pitch + word, (row < rows) & (word < pitch)


@triton.jit
def store_mask_words(
    mask_ptr: tl.tensor, flat: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, channels: tl.tensor
) -> None:
    """For a product's tile, where four threads share a byte: a word takes no more shuffles than a byte does."""
    bits = tl.where(flat, 1 << (tl.arange(0, flat.shape[1]) % 32)[None, :], 0)
    at, inside = _mask_words(mask_ptr, row, rows, first, channels, flat.shape[1] // 32)
    tl.store(at, tl.sum(tl.reshape(bits, (flat.shape[0], flat.shape[1] // 32, 32)), 2), mask=inside)


@triton.jit
def load_mask_words(
    mask_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, channels: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    at, inside = _mask_words(mask_ptr, row, rows, first, channels, COLUMNS // 32)
    return tl.load(at, mask=inside, other=0)


@triton.jit
def zero_masked(gradient: tl.tensor, words: tl.tensor) -> tl.tensor:
    bits = words[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
    return tl.where(tl.reshape(bits, gradient.shape) != 0, 0.0, gradient)


@triton.jit
def store_mask(mask_ptr: tl.tensor, flat: tl.tensor, row: tl.tensor, rows: tl.tensor, channels: tl.tensor) -> None:
    bits = tl.reshape(flat.to(tl.int32), (flat.shape[0], flat.shape[1] // 8, 8)) << tl.arange(0, 8)[None, None, :]
    at, inside = mask_bytes(mask_ptr, row, rows, first_channel(channels, flat.shape[1]), channels, flat.shape[1] // 8)
    tl.store(at, tl.sum(bits, 2).to(tl.uint8), mask=inside)


@triton.jit
def load_mask(
    mask_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr
) -> tl.tensor:
    at, inside = mask_bytes(mask_ptr, row, rows, first_channel(channels, BLOCK_CHANNELS), channels, BLOCK_CHANNELS // 8)
    bits = tl.load(at, mask=inside, other=0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))[None, None, :]
    return tl.reshape(bits, (row.shape[0], BLOCK_CHANNELS)) != 0


@kernel
def norm_mask_gradient(
    gradient_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    masked_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    AFTER: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # For a Gram layer whose gradient does not come masked already: reads it and the mask, and writes it again.
    channels = aligned(channels, ALIGN)
    part, channel = program_tile(channels, BLOCK_CHANNELS)
    row = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    inside, offset = (row < rows) & (channel < channels), row.to(tl.int64) * channels + channel
    gradient = tl.load(gradient_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    gradient = through_mask(gradient, load_mask(mask_ptr, row, rows, channels, BLOCK_CHANNELS), AFTER)
    destination = row.to(tl.int64) * pitch_of(channels, OUT_PITCH) + channel
    tl.store(masked_ptr + destination, narrow_in_pairs(gradient, masked_ptr.dtype.element_ty), mask=inside)
