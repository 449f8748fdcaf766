"""Y's moments from X's: mean = W μ and variance = rowsum((W Σ) ⊙ W)."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, narrow, store_moments
from convweld.runtime.launcher import kernel

_SAMPLES = tl.constexpr(16)


@triton.jit
def _origin(x_ptr: tl.tensor, rows: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """For channels far from zero, a value near their mean, from rows spread over X; for the rest, zero.

    Near-equal numbers subtract exactly, so the shift costs no precision where it is used.
    """
    row = tl.arange(0, _SAMPLES)[:, None].to(tl.int64) * rows // _SAMPLES
    x = tl.load(x_ptr + row * channels + channel[None, :], mask=(channel < channels)[None, :], other=0.0).to(tl.float32)
    mean = tl.sum(x, 0) / _SAMPLES
    variance = tl.sum((x - mean[None, :]) * (x - mean[None, :]), 0) / _SAMPLES
    return narrow(tl.where(mean * mean > 64.0 * variance, mean, 0.0), x_ptr.dtype.element_ty).to(tl.float32)


@triton.jit
def _tile(
    x_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    origin: tl.tensor,
    SHIFTED: tl.constexpr,
) -> tl.tensor:
    inside = (row < rows) & (channel < channels)[None, :]
    x = tl.load(x_ptr + row.to(tl.int64) * channels + channel[None, :], mask=inside, other=0.0)
    if SHIFTED:
        x = narrow(tl.where(inside, x.to(tl.float32) - origin[None, :], 0.0), x.dtype)
    return x


@triton.jit
def _products(
    x_ptr: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_origin: tl.tensor,
    right_origin: tl.tensor,
    SHIFTED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This part's XᵀX and column sums. The latter are a product too: on Hopper, a tile that feeds both `tl.dot` and
    `tl.sum` in a pipelined loop is reported to give wrong results."""
    total = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    sums = tl.zeros((left.shape[0], 16), tl.float32)
    ones = narrow(tl.full((BLOCK_ROWS, 16), 1.0, tl.float32), x_ptr.dtype.element_ty)
    for start in range(tl.program_id(1) * BLOCK_ROWS, rows, tl.num_programs(1) * BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS)[:, None]
        transposed = tl.trans(_tile(x_ptr, row, rows, left, channels, left_origin, SHIFTED))
        total = dot(transposed, _tile(x_ptr, row, rows, right, channels, right_origin, SHIFTED), total, False)
        sums = dot(transposed, ones, sums, False)
    return total, tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, sums, 0.0), 1)


@kernel
def fold_gram(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    ONE_TILE: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads X once. Writes float32 [parts, C + 2, C], whose sum over parts is, for D = X − origin: DᵀD, D's column sums,
    # and the origin. With no channel far from zero, tiles go from memory to the tensor cores untouched.
    channels = aligned(channels, ALIGN)
    tiles = tl.cdiv(channels, BLOCK_CHANNELS)
    left = tl.program_id(0) // tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    right = left if ONE_TILE else tl.program_id(0) % tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    left_origin, right_origin = _origin(x_ptr, rows, left, channels), _origin(x_ptr, rows, right, channels)
    if tl.max(tl.abs(left_origin) + tl.abs(right_origin)) > 0.0:
        total, sums = _products(x_ptr, rows, channels, left, right, left_origin, right_origin, True, BLOCK_ROWS)
    else:
        total, sums = _products(x_ptr, rows, channels, left, right, left_origin, right_origin, False, BLOCK_ROWS)
    part_ptr = parts_ptr + tl.program_id(1) * (channels + 2) * channels
    inside = (left < channels)[:, None] & (right < channels)[None, :]
    tl.store(part_ptr + left[:, None] * channels + right[None, :], total, mask=inside)
    if tl.program_id(0) % tiles == 0:
        tl.store(part_ptr + channels * channels + left, sums, mask=left < channels)
        origin = tl.where(tl.program_id(1) == 0, left_origin, 0.0)
        tl.store(part_ptr + (channels + 1) * channels + left, origin, mask=left < channels)


@kernel
def fold_moments(
    gram_ptr: tl.tensor,
    w_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A K×C×C product in full float32, out of the L2 cache. Writes the `spread` for backward: K rows of M·W Σ, then μ.
    # Each tile of columns adds one part to the moments: its share of M2, and for the first the count and mean.
    channels = aligned(channels, ALIGN)
    filter = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums_ptr = gram_ptr + channels * channels
    column_gap = tl.load(sums_ptr + column, mask=column < channels, other=0.0) / rows
    spread = tl.zeros((BLOCK, BLOCK), tl.float32)
    means = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in tl.range(0, channels, BLOCK, num_stages=1):
        channel = first + tl.arange(0, BLOCK)
        deep = channel < channels
        sums = tl.load(sums_ptr + channel, mask=deep, other=0.0)
        w_at = w_ptr + filter[:, None] * channels + channel[None, :]
        w = tl.load(w_at, mask=(filter < filters)[:, None] & deep[None, :], other=0.0).to(tl.float32)
        gram_at = gram_ptr + channel[:, None] * channels + column[None, :]
        gram = tl.load(gram_at, mask=deep[:, None] & (column < channels)[None, :], other=0.0)
        spread = tl.dot(w, gram - sums[:, None] * column_gap[None, :], spread, input_precision=PRECISION)
        means += w * (tl.load(sums_ptr + channels + channel, mask=deep, other=0.0) + sums / rows)[None, :]
    offset = filter[:, None] * channels + column[None, :]
    inside = (filter < filters)[:, None] & (column < channels)[None, :]
    tl.store(spread_ptr + offset, spread, mask=inside)
    if tl.program_id(0) == 0:
        origin = tl.load(sums_ptr + channels + column, mask=column < channels)
        tl.store(spread_ptr + filters * channels + column, origin + column_gap, mask=column < channels)
    m2 = tl.sum(spread * tl.load(w_ptr + offset, mask=inside, other=0.0).to(tl.float32), 1)
    count = tl.where(tl.program_id(1) == 0, rows, 0).to(tl.float32)
    store_moments(moments_ptr, tl.program_id(1), filter, filters, count, tl.sum(means, 1), m2)
