"""The gradients, from the masked gradient g (M×K) and gᵀX. With a = γ·r for r = 1 / deviation, and b = −r·dγ / M:

G  = gᵀX − dβ μᵀ        dγ = r · rowsum(G ⊙ W)        dW = diag(a) (G + M diag(b) W Σ)
dX = g A + X Q + c      A = diag(a) W      Q = Wᵀ diag(b) A      c = −(dβ / M)ᵀ A − μᵀ Q

The three terms of dX cancel in the sums that the layer before takes over all pixels, so a rounding that they do not
share grows with M there. Hence Q and c are made from A as rounded, and Q is kept as two 16-bit matrices.

A goes as 1 / deviation, and Q as the gradient over the variance, so neither stays within float16's range. In float16
each of their columns is therefore stored over a power of two, its *unit*, which the last product multiplies back.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, dot, in_halves, narrow, pitch_of
from convweld.ops.norm.kernels.statistics import INVERSE_DEVIATION, MEAN, SCALE
from convweld.runtime.launcher import kernel


@triton.jit
def _store_one(vector_ptr: tl.tensor, index: tl.tensor, value: tl.tensor) -> None:
    if vector_ptr is not None:
        tl.store(vector_ptr + index, narrow(value, vector_ptr.dtype.element_ty))


@triton.jit
def _unit(largest: tl.tensor) -> tl.tensor:
    """The power of two that brings this magnitude to between 2¹⁴ and 2¹⁵."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) & 0x7F800000, 30 << 23)
    return (exponent - (14 << 23)).to(tl.float32, bitcast=True)


@kernel
def fold_weight_gradient(
    products_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    w_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    dw_ptr: tl.tensor,
    conv_bias_gradient_ptr: tl.tensor,
    gamma_gradient_ptr: tl.tensor,
    beta_gradient_ptr: tl.tensor,
    parts: tl.int32,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    filter_stride: tl.int32,
    channel_stride: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    # One filter a program, out of the L2 cache: adds up the parts of gᵀX and of dβ, and writes the parameters'
    # gradients, the terms b and −dβ / M, and in bfloat16 a row of A. Frozen statistics have no spread, and no terms.
    channels = aligned(channels, ALIGN)
    filter, channel = tl.program_id(0), tl.arange(0, BLOCK_CHANNELS)
    inside, offset = channel < channels, filter * channels + channel
    sums = tl.zeros((512,), tl.float32)
    for start in range(0, parts, 512):
        part = start + tl.arange(0, 512)
        sums += tl.load(sums_ptr + part * filters + filter, mask=part < parts, other=0.0)
    products = tl.zeros((BLOCK_PARTS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, parts, BLOCK_PARTS):
        share = start + tl.arange(0, BLOCK_PARTS)[:, None]
        at = products_ptr + share * filters * channels + offset[None, :]
        products += tl.load(at, mask=(share < parts) & inside[None, :], other=0.0)
    beta_gradient, product = tl.sum(sums), tl.sum(products, 0)
    w = tl.load(w_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(statistics_ptr + SCALE * filters + filter)
    inverse_deviation = tl.load(statistics_ptr + INVERSE_DEVIATION * filters + filter)
    if spread_ptr is None:
        centred = tl.sum(product * w) - beta_gradient * tl.load(statistics_ptr + MEAN * filters + filter)
        gamma_gradient, dw = inverse_deviation * centred, scale * product
        _store_one(conv_bias_gradient_ptr, filter, scale * beta_gradient)
    else:
        product -= beta_gradient * tl.load(spread_ptr + filters * channels + channel, mask=inside, other=0.0)
        gamma_gradient = inverse_deviation * tl.sum(product * w)
        slope = -inverse_deviation * gamma_gradient / rows
        dw = scale * (product + slope * tl.load(spread_ptr + offset, mask=inside, other=0.0))
        tl.store(terms_ptr + filter, slope)
        tl.store(terms_ptr + filters + filter, -beta_gradient / rows)
        _store_one(conv_bias_gradient_ptr, filter, tl.zeros_like(scale))
    _store_one(gamma_gradient_ptr, filter, gamma_gradient)
    _store_one(beta_gradient_ptr, filter, beta_gradient)
    tl.store(
        dw_ptr + filter * filter_stride + channel * channel_stride, narrow(dw, dw_ptr.dtype.element_ty), mask=inside
    )
    if matrix_ptr is not None:
        tl.store(matrix_ptr + offset, narrow(scale * w, matrix_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _scaled_weights(
    w_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    filter: tl.tensor,
    filters: tl.tensor,
    column: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    w = tl.load(w_ptr + filter * channels + column, mask=(filter < filters) & (column < channels), other=0.0)
    return w.to(tl.float32) * tl.load(statistics_ptr + SCALE * filters + filter, mask=filter < filters, other=0.0)


@kernel
def fold_matrix_in_units(
    w_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    units_ptr: tl.tensor,
    channels: tl.int32,
    filters: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # A in float16, a few columns a program, out of the L2 cache: one pass finds their units, and a second writes them.
    channels = aligned(channels, ALIGN)
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    step = tl.arange(0, BLOCK_FILTERS)[:, None]
    largest = tl.zeros((BLOCK_FILTERS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, filters, BLOCK_FILTERS):
        scaled = _scaled_weights(w_ptr, statistics_ptr, start + step, filters, column, channels)
        largest = tl.maximum(largest, tl.abs(scaled))
    unit = _unit(tl.max(largest, 0, keep_dims=True))
    tl.store(units_ptr + column, unit, mask=column < channels)
    for start in range(0, filters, BLOCK_FILTERS):
        scaled = _scaled_weights(w_ptr, statistics_ptr, start + step, filters, column, channels)
        inside = (start + step < filters) & (column < channels)
        tl.store(matrix_ptr + (start + step) * channels + column, narrow(scaled / unit, tl.float16), mask=inside)


@kernel
def fold_correction(
    w_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    units_ptr: tl.tensor,
    channels: tl.int32,
    filters: tl.int32,
    ALIGN: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # A few columns of Q a program, out of the L2 cache. Its two halves go under A in the matrix, and c after the terms.
    # With units, c is in A's, and Q's own are a multiple of those.
    channels = aligned(channels, ALIGN)
    channel = tl.arange(0, BLOCK_CHANNELS)
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    total = tl.zeros((BLOCK_CHANNELS, BLOCK_COLUMNS), tl.float32)
    constants = tl.zeros((BLOCK_FILTERS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, filters, BLOCK_FILTERS):
        filter = start + tl.arange(0, BLOCK_FILTERS)[:, None]
        inside = (filter < filters) & (column < channels)
        w = tl.load(
            w_ptr + filter * channels + channel[None, :],
            mask=(filter < filters) & (channel < channels)[None, :],
            other=0.0,
        )
        scaled = tl.load(matrix_ptr + filter * channels + column, mask=inside, other=0.0).to(tl.float32)
        sloped = scaled * tl.load(terms_ptr + filter, mask=filter < filters, other=0.0)
        high, low = in_halves(sloped, tl.bfloat16)  # it has float32's range
        if w.dtype == tl.float16:
            w, rest = in_halves(w.to(tl.float32), tl.bfloat16)
            total = dot(tl.trans(rest), high, total, False)
        total = dot(tl.trans(w), high, total, False)
        total = dot(tl.trans(w), low, total, False)
        constants += scaled * tl.load(terms_ptr + filters + filter, mask=filter < filters, other=0.0)
    unit = 1.0
    if units_ptr is not None:
        unit = _unit(tl.max(tl.abs(total), 0, keep_dims=True))
        tl.store(units_ptr + channels + column, unit, mask=column < channels)
    upper, lower = in_halves(total / unit, matrix_ptr.dtype.element_ty)
    inside = (channel < channels)[:, None] & (column < channels)
    tl.store(matrix_ptr + (filters + channel[:, None]) * channels + column, upper, mask=inside)
    tl.store(matrix_ptr + (filters + channels + channel[:, None]) * channels + column, lower, mask=inside)
    rounded = (upper.to(tl.float32) + lower.to(tl.float32)) * unit
    mean = tl.load(spread_ptr + filters * channels + channel, mask=channel < channels, other=0.0)
    constant = tl.sum(constants, 0, keep_dims=True) - tl.sum(mean[:, None] * rounded, 0, keep_dims=True)
    tl.store(terms_ptr + 2 * filters + column, constant, mask=column < channels)


@triton.jit
def _multiply(
    total: tl.tensor, operands: tl.tuple, G: tl.constexpr, X: tl.constexpr, ALIGN: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Adds g A, or X Q, or both, in one pipelined loop: over g's channels, then over X's once for each half of Q."""
    g_ptr, x_ptr, matrix_ptr, row, rows, column, channels, filters = operands
    lane = tl.arange(0, BLOCK)
    g_steps, x_steps = tl.cdiv(filters, BLOCK) if G else 0, tl.cdiv(channels, BLOCK) if X else 0
    for step in range(g_steps + 2 * x_steps):
        in_g, later = step < g_steps if G and X else tl.full((), G, tl.int1), step - g_steps
        first = tl.where(in_g, step, later // 2) * BLOCK
        depth = aligned(tl.where(in_g, filters, channels), ALIGN)
        left_ptr = tl.where(in_g, g_ptr, x_ptr) + row.to(tl.int64) * depth + first + lane[None, :]
        right_row = tl.where(in_g, 0, filters + later % 2 * channels) + first + lane[:, None]
        deep = lane < depth - first
        left = tl.load(left_ptr, mask=(row < rows) & deep[None, :], other=0.0)
        right = tl.load(matrix_ptr + right_row * channels + column, mask=deep[:, None] & (column < channels), other=0.0)
        total = dot(left, right, total, False)
    return total


@kernel
def fold_data_gradient(
    g_ptr: tl.tensor,
    x_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    units_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    rows: tl.int32,
    channels: tl.int32,
    filters: tl.int32,
    OUT_PITCH: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # Reads g and X and writes dX, once each: one product over K + 2C, a tile a program.
    channels, filters = aligned(channels, ALIGN), aligned(filters, ALIGN)
    column_tiles = tl.cdiv(channels, BLOCK_COLUMNS)
    row = tl.program_id(0) // column_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(0) % column_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    operands = (g_ptr, x_ptr, matrix_ptr, row, rows, column, channels, filters)
    if terms_ptr is not None and units_ptr is not None:  # X Q comes first, and is then brought into A's units
        total = _multiply(total, operands, False, True, ALIGN, BLOCK_DEPTH)
        total *= tl.load(units_ptr + channels + column, mask=column < channels, other=0.0)
    total = _multiply(total, operands, True, terms_ptr is not None and units_ptr is None, ALIGN, BLOCK_DEPTH)
    if terms_ptr is not None:
        total += tl.load(terms_ptr + 2 * filters + column, mask=column < channels, other=0.0)
    if units_ptr is not None:
        total *= tl.load(units_ptr + column, mask=column < channels, other=0.0)
    inside, offset = (row < rows) & (column < channels), row.to(tl.int64) * pitch_of(channels, OUT_PITCH) + column
    if onto_ptr is not None:
        total += tl.load(onto_ptr + offset, mask=inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + offset, narrow(total, dx_ptr.dtype.element_ty), mask=inside)
