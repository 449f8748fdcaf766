"""Device functions for the norm and its tail, shared by forward, backward and the convolution's epilogue."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import INTERPRETED, on_nvidia

# The rows of the float32 [STATISTICS, channels] array that finalize writes for the other kernels.
MEAN = tl.constexpr(0)
SCALE = tl.constexpr(1)  # γ / deviation
SHIFT = tl.constexpr(2)  # β
INVERSE_DEVIATION = tl.constexpr(3)
COUNT = tl.constexpr(4)

_SIGMOID = tl.constexpr("ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;")


@triton.jit
def per_channel(table_ptr: tl.tensor, ROW: tl.constexpr, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """One row of a [rows, channels] table. `channel` is a [1, channels] tile."""
    return tl.load(table_ptr + ROW * channels + channel, mask=channel < channels, other=0.0)


@triton.jit
def load_norm(statistics_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        per_channel(statistics_ptr, MEAN, channel, channels),
        per_channel(statistics_ptr, SCALE, channel, channels),
        per_channel(statistics_ptr, SHIFT, channel, channels),
    )


@triton.jit
def normalize(value: tl.tensor, norm: tl.tuple) -> tl.tensor:
    """Subtracting the mean first keeps the digits of data far from zero, which one folded shift would lose."""
    return (value - norm[0]) * norm[1] + norm[2]


@triton.jit
def scale_and_shift(statistics_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a product's epilogue: one multiply-add saves registers, and costs no more than the product's own rounding."""
    mean, scale, shift = load_norm(statistics_ptr, channel, channels)
    return scale, shift - mean * scale


@triton.jit
def _first_channel(channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % tl.cdiv(channels, BLOCK_CHANNELS) * BLOCK_CHANNELS


@triton.jit
def program_tile(channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row part and its [1, BLOCK_CHANNELS] channels. Neighbours share rows, and so cache lines."""
    channel = _first_channel(channels, BLOCK_CHANNELS) + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return tl.program_id(0) // tl.cdiv(channels, BLOCK_CHANNELS), channel


@triton.jit
def _sigmoid(value: tl.tensor) -> tl.tensor:
    if INTERPRETED or not on_nvidia():
        return tl.fdiv(1.0, 1.0 + tl.exp(-value))
    else:  # the same two approximations, without the ten instructions that keep results below 1e-38
        return tl.inline_asm_elementwise(_SIGMOID, "=f,f", [value * -1.4426950408889634], tl.float32, True, 1)


@triton.jit
def activate(value: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """ACT is (name, slope). NaN passes through."""
    if ACT[0] == "relu":
        value = tl.maximum(value, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACT[0] == "relu6":
        value = tl.clamp(value, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL)
    elif ACT[0] == "leaky_relu":
        value = tl.where(value > 0.0, value, value * ACT[1])
    elif ACT[0] == "silu":
        value = value * _sigmoid(value)
    elif ACT[0] == "hardswish":
        value = value * tl.minimum(tl.maximum(value + 3.0, 0.0), 6.0) * (1.0 / 6.0)
    elif ACT[0] == "gelu":
        value = 0.5 * value * (1.0 + tl.erf(value * 0.7071067811865476))
    elif ACT[0] == "gelu_tanh":
        value = value * _sigmoid(1.5957691216057308 * value * (1.0 + 0.044715 * value * value))
    elif ACT[0] == "sigmoid":
        value = _sigmoid(value)
    elif ACT[0] == "hardsigmoid":
        value = tl.clamp(value + 3.0, 0.0, 6.0, propagate_nan=tl.PropagateNan.ALL) * (1.0 / 6.0)
    return value


@triton.jit
def is_flat(value: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """Where a piecewise-linear activation stops or damps the gradient."""
    if ACT[0] == "relu6":
        return (value <= 0.0) | (value >= 6.0)
    else:
        return value <= 0.0


@triton.jit
def through_mask(gradient: tl.tensor, flat: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    if ACT[0] == "leaky_relu":
        return tl.where(flat, gradient * ACT[1], gradient)
    else:
        return tl.where(flat, 0.0, gradient)


@triton.jit
def through_activation(gradient: tl.tensor, value: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """The gradient at an activation's input `value`."""
    if ACT[0] == "silu":
        gate = _sigmoid(value)
        gradient *= gate * (1.0 + value * (1.0 - gate))
    elif ACT[0] == "hardswish":
        gradient = tl.where(value <= -3.0, 0.0, tl.where(value < 3.0, gradient * (value * (1.0 / 3.0) + 0.5), gradient))
    elif ACT[0] == "gelu":
        density = 0.3989422804014327 * tl.exp(-0.5 * value * value)
        gradient *= 0.5 * (1.0 + tl.erf(value * 0.7071067811865476)) + value * density
    elif ACT[0] == "gelu_tanh":
        gate = _sigmoid(1.5957691216057308 * value * (1.0 + 0.044715 * value * value))
        gradient *= gate * (1.0 + value * (1.0 - gate) * 1.5957691216057308 * (1.0 + 0.134145 * value * value))
    elif ACT[0] == "sigmoid":
        gradient *= _sigmoid(value) * _sigmoid(-value)
    elif ACT[0] == "hardsigmoid":
        gradient = tl.where(tl.abs(value) < 3.0, gradient * (1.0 / 6.0), 0.0)
    elif ACT[0] != "none":
        gradient = through_mask(gradient, is_flat(value, ACT), ACT)
    return gradient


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
    at, inside = mask_bytes(mask_ptr, row, rows, _first_channel(channels, flat.shape[1]), channels, flat.shape[1] // 8)
    tl.store(at, tl.sum(bits, 2).to(tl.uint8), mask=inside)


@triton.jit
def load_mask(
    mask_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr
) -> tl.tensor:
    at, inside = mask_bytes(
        mask_ptr, row, rows, _first_channel(channels, BLOCK_CHANNELS), channels, BLOCK_CHANNELS // 8
    )
    bits = tl.load(at, mask=inside, other=0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))[None, None, :]
    return tl.reshape(bits, (row.shape[0], BLOCK_CHANNELS)) != 0
