"""1×1 convolutions of little depth, whose speed is that of memory. Every map is read or written once.

A program keeps its columns' weights in shared memory, and their per-channel factors in registers, while every
`parts`-th tile of rows streams through a pipeline STAGES deep. The channel counts, multiples of 8, are known while
compiling: otherwise addresses would take a third of the instructions. So is OUT_PITCH, the elements between a
destination's pixels.
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import dot, narrow, narrow_in_pairs, store_moments
from convweld.ops.elementwise.kernels.activations import activate, is_flat
from convweld.ops.elementwise.kernels.masks import load_mask_words, store_mask_words, zero_masked
from convweld.ops.norm.kernels.segments import segment_of
from convweld.ops.norm.kernels.statistics import scale_and_shift
from convweld.runtime.launcher import kernel


@triton.jit
def _share(COLUMNS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's part of the rows, its first column, and its [1, BLOCK_COLUMNS] columns."""
    TILES: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    first = tl.program_id(0) % TILES * BLOCK_COLUMNS
    return tl.program_id(0) // TILES, first, first + tl.arange(0, BLOCK_COLUMNS)[None, :]


@triton.jit
def _tile(
    map_ptr: tl.tensor, span: tl.tuple, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PITCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to BLOCK of a map's WIDTH channels, and which are inside it. `span` is (start, steps from it, rows)."""
    start, step, rows = span
    lane = tl.arange(0, BLOCK)[None, :]
    inside = step < rows - start
    if tl.constexpr(WIDTH) % BLOCK:
        inside &= lane < WIDTH - first
    return map_ptr + (start.to(tl.int64) * PITCH + first) + (step * PITCH + lane), inside


@triton.jit
def _weights(
    w_ptr: tl.tensor,
    column: tl.tensor,
    FORWARD: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> tl.tuple:
    """Columns are filters going forward, and channels in the data gradient."""
    chunks: tl.tuple = ()
    for first in tl.static_range(0, DEPTH, BLOCK_DEPTH):
        lane = first + tl.arange(0, BLOCK_DEPTH)[:, None]
        offset = column * DEPTH + lane if FORWARD else lane * COLUMNS + column
        chunks += (tl.load(w_ptr + offset, mask=(lane < DEPTH) & (column < COLUMNS), other=0.0),)
    return chunks


@triton.jit
def _product(x_ptr: tl.tensor, span: tl.tuple, weights: tl.tuple, DEPTH: tl.constexpr) -> tl.tensor:
    total = tl.zeros((span[1].shape[0], weights[0].shape[1]), tl.float32)
    for chunk in tl.static_range(len(weights)):
        at, inside = _tile(x_ptr, span, chunk * weights[0].shape[0], DEPTH, weights[0].shape[0], DEPTH)
        total = dot(tl.load(at, mask=inside, other=0.0), weights[chunk], total, False)
    return total


@kernel
def pointwise_forward(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    y_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    rows: tl.int32,
    parts: tl.int32,
    sample_rows: tl.int32,
    BY_SAMPLE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # The moments are those of y as stored. Their sums stay in registers, and are taken around the first rows' mean.
    part, first, column = _share(COLUMNS, BLOCK_COLUMNS)
    step = tl.arange(0, BLOCK_ROWS)[:, None]
    weights = _weights(w_ptr, column, True, COLUMNS, DEPTH, BLOCK_DEPTH)
    _, place, begin, rows = segment_of(part, parts, rows, sample_rows, BY_SAMPLE)
    begin += place * BLOCK_ROWS
    if moments_ptr is not None:
        first_rows = _product(x_ptr, (begin, step, rows), weights, DEPTH)
        origin = tl.sum(first_rows, 0, keep_dims=True) / tl.minimum(rows - begin, BLOCK_ROWS)
        gaps = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        squares, count = gaps, 0
    for start in tl.range(begin, rows, parts * BLOCK_ROWS, num_stages=STAGES):
        span = (tl.cast(start, tl.int32), step, rows)
        y = narrow_in_pairs(_product(x_ptr, span, weights, DEPTH), y_ptr.dtype.element_ty)
        at, inside = _tile(y_ptr, span, first, COLUMNS, BLOCK_COLUMNS, OUT_PITCH)
        tl.store(at, y, mask=inside)
        if moments_ptr is not None:
            gap = tl.where(step < rows - start, y.to(tl.float32) - origin, 0.0)
            gaps += gap
            squares += gap * gap
            count += tl.minimum(rows - start, BLOCK_ROWS)
    if moments_ptr is not None:
        gap_sum = tl.sum(gaps, 0, keep_dims=True)
        m2 = tl.sum(squares, 0, keep_dims=True) - gap_sum * (gap_sum / count)
        store_moments(moments_ptr, part, column, COLUMNS, count, origin + gap_sum / count, m2)


@kernel
def pointwise_normalized(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    residual_statistics_ptr: tl.tensor,
    shortcut_w_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int32,
    parts: tl.int32,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    ACT: tl.constexpr,
    AFTER: tl.constexpr,
) -> None:
    # The norm and its tail. With a shortcut's weight, the residual is that convolution's input, as deep as x is.
    part, first, column = _share(COLUMNS, BLOCK_COLUMNS)
    step = tl.arange(0, BLOCK_ROWS)[:, None]
    weights = _weights(w_ptr, column, True, COLUMNS, DEPTH, BLOCK_DEPTH)
    if shortcut_w_ptr is not None:
        shortcut_weights = _weights(shortcut_w_ptr, column, True, COLUMNS, DEPTH, BLOCK_DEPTH)
    scale, shift = scale_and_shift(statistics_ptr, column, COLUMNS)
    if residual_statistics_ptr is not None:
        residual_scale, residual_shift = scale_and_shift(residual_statistics_ptr, column, COLUMNS)
        if ACT[0] == "none":
            shift += residual_shift
    for start in tl.range(part * BLOCK_ROWS, rows, parts * BLOCK_ROWS, num_stages=STAGES):
        span = (tl.cast(start, tl.int32), step, rows)
        if shortcut_w_ptr is not None:
            residual = _product(residual_ptr, span, shortcut_weights, DEPTH)
        elif residual_ptr is not None:
            at, inside = _tile(residual_ptr, span, first, COLUMNS, BLOCK_COLUMNS, COLUMNS)
            residual = tl.load(at, mask=inside, other=0.0).to(tl.float32)
        value = activate(_product(x_ptr, span, weights, DEPTH) * scale + shift, ACT)
        if residual_statistics_ptr is not None:
            value += residual * residual_scale
            if ACT[0] != "none":
                value += residual_shift
        elif residual_ptr is not None:
            value += residual
        at, inside = _tile(out_ptr, span, first, COLUMNS, BLOCK_COLUMNS, OUT_PITCH)
        tl.store(at, narrow(activate(value, AFTER), out_ptr.dtype.element_ty), mask=inside)
        if mask_ptr is not None:
            store_mask_words(mask_ptr, is_flat(value, AFTER), start + step, rows, first, COLUMNS)


@kernel
def pointwise_data_gradient(
    dy_ptr: tl.tensor,
    w_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    rows: tl.int32,
    parts: tl.int32,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    # Adds another gradient and applies x's own mask, if given.
    part, first, column = _share(COLUMNS, BLOCK_COLUMNS)
    step = tl.arange(0, BLOCK_ROWS)[:, None]
    weights = _weights(w_ptr, column, False, COLUMNS, DEPTH, BLOCK_DEPTH)
    for start in tl.range(part * BLOCK_ROWS, rows, parts * BLOCK_ROWS, num_stages=STAGES):
        span = (tl.cast(start, tl.int32), step, rows)
        if onto_ptr is not None:
            at, inside = _tile(onto_ptr, span, first, COLUMNS, BLOCK_COLUMNS, OUT_PITCH)
            earlier = tl.load(at, mask=inside, other=0.0)
        if mask_ptr is not None:
            words = load_mask_words(mask_ptr, start + step, rows, first, COLUMNS, BLOCK_COLUMNS)
        total = _product(dy_ptr, span, weights, DEPTH)
        if onto_ptr is not None:
            total += earlier.to(tl.float32)
        if mask_ptr is not None:
            total = zero_masked(total, words)
        at, inside = _tile(dx_ptr, span, first, COLUMNS, BLOCK_COLUMNS, OUT_PITCH)
        tl.store(at, narrow_in_pairs(total, dx_ptr.dtype.element_ty), mask=inside)
