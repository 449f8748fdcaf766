"""Device functions for the norm and its tail, shared by forward, backward and the convolution's epilogue."""

import triton
import triton.language as tl

# The rows of the float32 [STATISTICS, channels] array that finalize writes for the other kernels.
MEAN = tl.constexpr(0)
SCALE = tl.constexpr(1)  # γ / deviation
SHIFT = tl.constexpr(2)  # β
INVERSE_DEVIATION = tl.constexpr(3)
COUNT = tl.constexpr(4)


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
def _first_channel(channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % tl.cdiv(channels, BLOCK_CHANNELS) * BLOCK_CHANNELS


@triton.jit
def program_tile(channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row part and its [1, BLOCK_CHANNELS] channels. Neighbours share rows, and so cache lines."""
    channel = _first_channel(channels, BLOCK_CHANNELS) + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return tl.program_id(0) // tl.cdiv(channels, BLOCK_CHANNELS), channel


@triton.jit
def _sigmoid(value: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-value))


@triton.jit
def activate(value: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """ACT is (name, slope). Comparisons are written so that NaN passes through."""
    if ACT[0] == "relu":
        value = tl.where(value < 0.0, 0.0, value)
    elif ACT[0] == "relu6":
        value = tl.where(value < 0.0, 0.0, tl.where(value > 6.0, 6.0, value))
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
    elif ACT[0] != "none":
        gradient = through_mask(gradient, is_flat(value, ACT), ACT)
    return gradient


@triton.jit
def mask_bytes(
    mask_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, first: tl.tensor, channels: tl.tensor, BYTES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a tile of the mask from channel `first` on, and which are inside it.

    The mask is uint8 [rows, ceil(channels / 8)], and a byte's lowest bit is its first channel.
    """
    byte = first // 8 + tl.arange(0, BYTES)[None, :]
    return mask_ptr + row.to(tl.int64) * tl.cdiv(channels, 8) + byte, (row < rows) & (byte < tl.cdiv(channels, 8))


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
