"""Y's moments from X's: mean = W μ and variance = rowsum((W Σ) ⊙ W).

That sum cancels where X lies far from zero, or where its channels move together in a way that a filter ignores. Its
rounding then grows with the square of X's size, and stock's only in proportion. Such filters are found on the GPU, and
`direct.py` takes their moments again from Y itself.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, narrow, store_moments
from convweld.runtime.launcher import kernel

# How much larger a variance's terms may be than the variance: those from X's mean, and those from its spread, which
# outliers make worse. A trained ResNet-50 reaches about 120 and 5.
_MOST_OFFSET = tl.constexpr(256.0)
_MOST_SPREAD = tl.constexpr(32.0)


@triton.jit
def load_rows(x_ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, channel: tl.tensor, channels: tl.tensor) -> tl.tensor:
    inside = (row < rows)[:, None] & (channel < channels)[None, :]
    return tl.load(x_ptr + row[:, None].to(tl.int64) * channels + channel[None, :], mask=inside, other=0.0)


@triton.jit
def add_rounded(total: tl.tensor, product: tl.tensor) -> tl.tensor:
    """Tensor cores cut off each term at the precision of the sum that it joins. After an outlier, that would shrink all
    the ordinary terms. So a step's product starts from zero, and is added here. Triton would merge a plain `+` into it.
    """
    return tl.fma(product, 1.0, total)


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
    # Reads X once. Writes float32 [parts, C + 1, C], whose sum over parts is XᵀX and X's column sums. The latter are a
    # product too: on Hopper, a tile that feeds both `tl.dot` and `tl.sum` in a pipelined loop is reported to give
    # wrong results.
    channels = aligned(channels, ALIGN)
    tiles = tl.cdiv(channels, BLOCK_CHANNELS)
    left = tl.program_id(0) // tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    right = left if ONE_TILE else tl.program_id(0) % tiles * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    total = tl.zeros((BLOCK_CHANNELS, BLOCK_CHANNELS), tl.float32)
    sums = tl.zeros((BLOCK_CHANNELS, 16), tl.float32)
    ones = narrow(tl.full((BLOCK_ROWS, 16), 1.0, tl.float32), x_ptr.dtype.element_ty)
    for start in range(tl.program_id(1) * BLOCK_ROWS, rows, tl.num_programs(1) * BLOCK_ROWS):
        row = start + tl.arange(0, BLOCK_ROWS)
        transposed = tl.trans(load_rows(x_ptr, row, rows, left, channels))
        product = dot(transposed, load_rows(x_ptr, row, rows, right, channels), tl.zeros_like(total), False)
        sums = dot(transposed, ones, sums, False)
        total = add_rounded(total, product)
    part_ptr = parts_ptr + tl.program_id(1) * (channels + 1) * channels
    inside = (left < channels)[:, None] & (right < channels)[None, :]
    tl.store(part_ptr + left[:, None] * channels + right[None, :], total, mask=inside)
    column_sums = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, sums, 0.0), 1)
    if tl.program_id(0) % tiles == 0:
        tl.store(part_ptr + channels * channels + left, column_sums, mask=left < channels)


@triton.jit
def store_spread(
    spread: tl.tensor, mean: tl.tensor, tables: tl.tuple, filter: tl.tensor, column: tl.tensor, sizes: tl.tuple
) -> None:
    """A tile of M·W Σ, and one part of the moments: this tile's share of M2, and for the first the count and mean."""
    w_ptr, moments_ptr, spread_ptr = tables
    rows, channels, filters = sizes
    inside = (filter < filters)[:, None] & (column < channels)[None, :]
    tl.store(spread_ptr + filter[:, None] * channels + column[None, :], spread, mask=inside)
    m2 = tl.sum(spread * load_rows(w_ptr, filter, filters, column, channels).to(tl.float32), 1)
    count = tl.where(tl.program_id(1) == 0, rows, 0).to(tl.float32)
    store_moments(moments_ptr, tl.program_id(1), filter, filters, count, mean, m2)


@kernel
def fold_moments(
    gram_ptr: tl.tensor,
    w_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    least_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A K×C×C product in full float32, out of the L2 cache. Writes the moments; the `spread` for backward, which is K
    # rows of M·W Σ and then μ; and for each filter the least variance that can be trusted.
    channels = aligned(channels, ALIGN)
    filter = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums_ptr = gram_ptr + channels * channels
    column_mean = tl.load(sums_ptr + column, mask=column < channels, other=0.0) / rows
    spread = tl.zeros((BLOCK, BLOCK), tl.float32)
    means, least = spread, spread
    for first in tl.range(0, channels, BLOCK, num_stages=1):
        channel = first + tl.arange(0, BLOCK)
        sums = tl.load(sums_ptr + channel, mask=channel < channels, other=0.0)
        squares = tl.load(gram_ptr + channel * (channels + 1), mask=channel < channels, other=0.0)
        w = load_rows(w_ptr, filter, filters, channel, channels).to(tl.float32)
        gram = load_rows(gram_ptr, channel, channels, column, channels)
        spread = tl.dot(w, gram - sums[:, None] * column_mean[None, :], spread, input_precision=PRECISION)
        x_mean = sums / rows
        means += w * x_mean[None, :]
        offset = x_mean * x_mean
        least += w * w * (offset / _MOST_OFFSET + (squares / rows - offset) / _MOST_SPREAD)[None, :]
    mean = tl.sum(means, 1)
    store_spread(spread, mean, (w_ptr, moments_ptr, spread_ptr), filter, column, (rows, channels, filters))
    if tl.program_id(0) == 0:
        tl.store(spread_ptr + filters * channels + column, column_mean, mask=column < channels)
    if tl.program_id(1) == 0:
        tl.store(least_ptr + filter, tl.sum(least, 1) + mean * mean / _MOST_OFFSET, mask=filter < filters)
