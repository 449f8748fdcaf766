"""Device functions that several kernels share."""

from typing import Any

import triton
import triton.language as tl

from convweld.ops.common import slots
from convweld.runtime import settings

INTERPRETED = tl.constexpr(settings.interpreting())
SIZE_FACTOR = tl.constexpr(slots.SIZE_FACTOR)


@triton.jit
def aligned(count: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`count`, a multiple of ALIGN, in a form from which the compiler can tell, so that it emits wide loads."""
    return count // ALIGN * ALIGN


@triton.jit
def divide(dividend: tl.tensor, multiplier: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Divide integers in [0, 2³¹) in three instructions, by the divisor given to `sizes.divider`."""
    unsigned = dividend.to(tl.uint32)
    high = tl.umulhi(unsigned, multiplier.to(tl.uint32, bitcast=True))
    return ((high + unsigned) >> shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def locate(
    row: tl.tensor, height: tl.tensor, width: tl.tensor, by_height: tl.tensor, by_width: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A pixel's sample, line and place in the line, from its number. See `sizes.grid_dividers`."""
    line = divide(row, by_width.to(tl.int32), by_width.to(tl.int64) >> 32)
    sample = divide(line, by_height.to(tl.int32), by_height.to(tl.int64) >> 32)
    return sample, line - sample * height, row - line * width


@triton.jit
def locate_plane(
    image: tl.tensor, depth: tl.tensor, by_depth: tl.tensor, HAS_DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In a volume, `locate` numbers the planes of all samples. This takes that number apart into sample and plane.
    A kernel that does nothing along the depth treats each plane as a sample."""
    if HAS_DEPTH:
        sample = divide(image, by_depth.to(tl.int32), by_depth.to(tl.int64) >> 32)
        return sample, image - sample * depth
    else:
        return image, tl.zeros_like(image)


@triton.jit
def in_depth(plane: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """The depth may be a plain 1, where a kernel has none."""
    return plane.to(tl.uint32) < tl.cast(depth, tl.uint32)


@triton.jit
def in_image(down: tl.tensor, across: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """As unsigned numbers, negative places are too large as well."""
    return (down.to(tl.uint32) < height.to(tl.uint32)) & (across.to(tl.uint32) < width.to(tl.uint32))


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `dtype`. The interpreter truncates to bfloat16, so it is helped."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)


@triton.jit
def in_halves(value: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two numbers whose sum holds twice the dtype's digits."""
    upper = narrow(value, dtype)
    return upper, narrow(value - upper.to(tl.float32), dtype)


@tl.core.builtin
def on_nvidia(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(_semantic.builder.options.backend_name == "cuda")


@triton.jit
def narrow_in_pairs(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`narrow`, for values that are widened again or were selected. The compiler would convert those one by one, on a
    unit with a quarter of the throughput."""
    if INTERPRETED or dtype == tl.float32 or not on_nvidia():
        return narrow(value, dtype)
    elif dtype == tl.bfloat16:
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [value], tl.bfloat16, True, 2)
    else:
        return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [value], tl.float16, True, 2)


@triton.jit
def _round_to_tf32(value: tl.tensor) -> tl.tensor:
    rounded = ((value.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(value == value, rounded, value)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """total + left @ right in float32. TF32 says whether float32 operands may be rounded for the tensor cores."""
    if INTERPRETED:  # its bfloat16 product is wrong
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    elif left.dtype != tl.float32:
        return tl.dot(left, right, total)
    elif TF32:  # the tensor cores truncate, which would shrink every product
        return tl.dot(_round_to_tf32(left), _round_to_tf32(right), total, input_precision="tf32")
    else:
        return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def merge_moments(
    count: tl.tensor, mean: tl.tensor, m2: tl.tensor, new_count: tl.tensor, new_mean: tl.tensor, new_m2: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Join two sets' (count, mean, sum of squared deviations). Either may be empty."""
    total = count + new_count
    share = new_count / tl.maximum(total, 1.0)
    gap = new_mean - mean
    return total, mean + gap * share, m2 + new_m2 + gap * count * share * gap


@triton.jit
def store_moments(
    moments_ptr: tl.tensor,
    part: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    m2: tl.tensor,
) -> None:
    """Write one part of the float32 [parts, 3, channels] array that batch norm's finalize merges."""
    at = moments_ptr + part.to(tl.int64) * 3 * channels + channel
    inside = channel < channels
    tl.store(at, tl.zeros_like(mean) + count, mask=inside)
    tl.store(at + channels, mean, mask=inside)
    tl.store(at + 2 * channels, m2, mask=inside)


@triton.jit
def first_channel(channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % tl.cdiv(channels, BLOCK_CHANNELS) * BLOCK_CHANNELS


@triton.jit
def program_tile(channels: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row part and its [1, BLOCK_CHANNELS] channels. Neighbours share rows, and so cache lines."""
    channel = first_channel(channels, BLOCK_CHANNELS) + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return tl.program_id(0) // tl.cdiv(channels, BLOCK_CHANNELS), channel


@triton.jit
def pitch_of(channels: tl.tensor, PITCH: tl.constexpr) -> tl.tensor:
    """Elements between a map's pixels. PITCH is 0 for a whole map, and else the wider map's channels."""
    if PITCH:
        return tl.full((), PITCH, tl.int32)
    else:
        return channels


@triton.jit
def at_rows(map_ptr: tl.tensor, row: tl.tensor, pitch: tl.tensor, channel: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """Pointers to a tile of a map whose pitch is known only at run time."""
    return map_ptr + (row.to(tl.int64) * aligned(pitch, ALIGN) + channel)


@triton.jit
def load_tile(map_ptr: tl.tensor, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """In float32, and zero outside the map."""
    return tl.load(map_ptr + (row.to(tl.int64) * pitch + channel), mask=inside, other=0.0).to(tl.float32)


@triton.jit
def load_or(vector_ptr: tl.tensor, channel: tl.tensor, inside: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    if vector_ptr is None:
        return tl.full(channel.shape, DEFAULT, tl.float32)
    else:
        return tl.load(vector_ptr + channel, mask=inside, other=DEFAULT).to(tl.float32)


@triton.jit
def of_slot(values: tl.tuple, slot: tl.tensor) -> tl.tensor:
    own = values[0]
    for later in tl.static_range(1, len(values)):
        own = tl.where(slot == later, values[later], own)
    return own


@triton.jit
def size_of_slot(sizes: tl.tuple, slot: tl.tensor) -> tl.tensor:
    return of_slot(sizes, slot) // SIZE_FACTOR


@triton.jit
def load_for_rows(
    vector_ptr: tl.tensor, channel: tl.tensor, channels: tl.tensor, DEFAULT: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """A vector's [1, channels] lanes, once for each row of a tile.

    Triton lays a single row out with a thread a channel, and makes the arithmetic on the tile follow. A row's sum then
    crosses all warps, and some work is done twice.
    """
    channel = tl.broadcast_to(channel, (ROWS, channel.shape[1]))
    return load_or(vector_ptr, channel, channel < channels, DEFAULT)
