"""Slower and more exact sums, for each tile of filters in which X's covariance has lost a variance.

Forward takes the moments once more, from Y itself. Backward takes gᵀX once more, since the weight's gradient cancels as
the variance did. The host never learns which tiles those are, so it waits for nothing. On ordinary data all three
kernels return at once.
"""

import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, in_halves
from convweld.ops.gram.kernels.forward import add_rounded, load_rows, store_spread
from convweld.runtime.launcher import kernel


@kernel
def fold_direct_products(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    least_ptr: tl.tensor,
    lost_ptr: tl.tensor,
    products_ptr: tl.tensor,
    eps: tl.float32,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Says in `lost` whether this tile of filters needs it. If so, reads X once, and writes float32 [parts, K, C] whose
    # sum over parts is (Y − mean)ᵀ (X − μ). Y stays in registers.
    channels = aligned(channels, ALIGN)
    filter, part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    share = tl.arange(0, (BLOCK_CHANNELS + BLOCK - 1) // BLOCK)[:, None]
    written = (share * BLOCK < channels) & (filter < filters)[None, :]
    m2 = tl.sum(tl.load(moments_ptr + (3 * share + 2) * filters + filter[None, :], mask=written, other=0.0), 0)
    least = tl.load(least_ptr + filter, mask=filter < filters, other=0.0)
    lost = tl.max((m2 / rows + eps < least).to(tl.int32))
    if part == 0:
        tl.store(lost_ptr + tl.program_id(0), lost)
    if lost != 0:
        channel = tl.arange(0, BLOCK_CHANNELS)
        w = load_rows(w_ptr, filter, filters, channel, channels)
        mean = tl.load(moments_ptr + filters + filter, mask=filter < filters, other=0.0)
        total = tl.zeros((BLOCK, BLOCK_CHANNELS), tl.float32)
        gaps = tl.zeros((BLOCK, BLOCK_ROWS), tl.float32)
        for start in tl.range(part * BLOCK_ROWS, rows, tl.num_programs(1) * BLOCK_ROWS, num_stages=1):
            row = start + tl.arange(0, BLOCK_ROWS)
            x = load_rows(x_ptr, row, rows, channel, channels)
            y = dot(w, tl.trans(x), tl.zeros_like(gaps), False)
            upper, lower = in_halves(tl.where((row < rows)[None, :], y - mean[:, None], 0.0), x.dtype)
            total = add_rounded(total, dot(upper, x, dot(lower, x, tl.zeros_like(total), False), False))
            gaps += upper.to(tl.float32) + lower.to(tl.float32)
        x_mean = tl.load(spread_ptr + filters * channels + channel, mask=channel < channels, other=0.0)
        at = products_ptr + (part * filters + filter[:, None]) * channels + channel[None, :]
        inside = (filter < filters)[:, None] & (channel < channels)[None, :]
        tl.store(at, total - tl.sum(gaps, 1)[:, None] * x_mean[None, :], mask=inside)


@kernel
def fold_direct_moments(
    lost_ptr: tl.tensor,
    products_ptr: tl.tensor,
    w_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    parts: tl.int32,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Adds those parts in a fixed order, and writes over the spread and M2 that `fold_moments` gave this tile.
    if tl.load(lost_ptr + tl.program_id(0)) != 0:
        channels = aligned(channels, ALIGN)
        filter = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        mean = tl.load(moments_ptr + (3 * tl.program_id(1) + 1) * filters + filter, mask=filter < filters, other=0.0)
        spread = tl.zeros((BLOCK, BLOCK), tl.float32)
        for part in range(parts):
            spread += load_rows(products_ptr + part * filters * channels, filter, filters, column, channels)
        store_spread(spread, mean, (w_ptr, moments_ptr, spread_ptr), filter, column, (rows, channels, filters))


@kernel
def fold_direct_gradient(
    x_ptr: tl.tensor,
    g_ptr: tl.tensor,
    lost_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads X and this tile's channels of g once, and writes over its float32 [parts, K, C] of gᵀX. The convolution's
    # kernel, which made those, has no registers to spare for `add_rounded`.
    if tl.load(lost_ptr + tl.program_id(0)) != 0:
        channels, filters = aligned(channels, ALIGN), aligned(filters, ALIGN)
        filter, part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
        channel = tl.arange(0, BLOCK_CHANNELS)
        total = tl.zeros((BLOCK, BLOCK_CHANNELS), tl.float32)
        for start in tl.range(part * BLOCK_ROWS, rows, tl.num_programs(1) * BLOCK_ROWS, num_stages=1):
            row = start + tl.arange(0, BLOCK_ROWS)
            g, x = load_rows(g_ptr, row, rows, filter, filters), load_rows(x_ptr, row, rows, channel, channels)
            total = add_rounded(total, dot(tl.trans(g), x, tl.zeros_like(total), False))
        at = parts_ptr + (part * filters + filter[:, None]) * channels + channel[None, :]
        tl.store(at, total, mask=(filter < filters)[:, None] & (channel < channels)[None, :])
