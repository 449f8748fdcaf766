"""Backward through an activation that no mask describes, such as SiLU. Its input is not stored, and is made again."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow_in_pairs
from convweld.ops.conv.kernels import thin
from convweld.ops.elementwise.kernels.activations import through_activation
from convweld.ops.norm.kernels.statistics import scale_and_shift
from convweld.runtime.launcher import kernel


@kernel
def fold_through_activation(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    g_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.int32,
    filters: tl.int32,
    ACT: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # Reads X and the output's gradient, and writes g, once each. Each share of the rows leaves a float32 part of gᵀX
    # and of g's sums, both from g as stored.
    filters, part = aligned(filters, 8), tl.program_id(1)
    filter, step = thin.own_channels(BLOCK_FILTERS), tl.arange(0, BLOCK_ROWS)[:, None]
    weights = thin.load_weights(w_ptr, filter, filters, (CHANNELS, 1), CHANNELS, BLOCK_CHANNELS)
    scale, shift = scale_and_shift(statistics_ptr, filter, filters)
    products, sums = thin.no_products(weights), tl.zeros((BLOCK_FILTERS, 1), tl.float32)
    for start in tl.range(part * BLOCK_ROWS, rows, tl.num_programs(1) * BLOCK_ROWS, num_stages=STAGES):
        span = (tl.cast(start, tl.int32), step, rows)
        x = thin.load_thin(x_ptr, span, CHANNELS, BLOCK_CHANNELS)
        gradient = thin.through_identity(thin.load_wide(gradient_ptr, span, filter, filters, filters))
        gradient = through_activation(gradient, thin.widen(weights, x) * scale + shift, ACT)
        g = narrow_in_pairs(gradient, g_ptr.dtype.element_ty)
        at, inside = thin.wide_tile(g_ptr, span, filter, filters, filters)
        tl.store(at, g, mask=inside)
        sums += tl.sum(g.to(tl.float32), 1, keep_dims=True)
        products = thin.add_products(products, g, x)
    tl.store(sums_ptr + part * filters + filter, sums, mask=filter < filters)
    thin.store_products(parts_ptr + part * filters * CHANNELS, products, filter, filters, (CHANNELS, 1), CHANNELS)
