"""The arithmetic of each pass: its sum over a row, and its map of the elements."""

import triton
import triton.language as tl

from convweld.ops.softmax.kernels.tiles import address, convert, row_offset


@triton.jit
def widen(value: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return convert(convert(value, F.seen), F.exact)


@triton.jit
def exp(value: tl.tensor, DENORMAL: tl.constexpr) -> tl.tensor:
    """A result under 2⁻¹²⁶ costs every call three instructions, so it is flushed to zero unless DENORMAL."""
    if DENORMAL or value.dtype == tl.float64:
        return tl.exp(value)
    else:
        return tl.exp2(value * 1.4426950408889634)


@triton.jit
def greatest(tiles: tl.tuple, F: tl.constexpr) -> tl.tensor:
    peak = widen(tiles[0][0], F)
    for index in tl.static_range(1, len(tiles)):
        peak = tl.maximum(peak, widen(tiles[index][0], F))
    return peak


@triton.jit
def _finite(peak: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(peak, tl.full((), -F.largest, F.exact)), tl.full((), F.largest, F.exact))


@triton.jit
def terms(tiles: tl.tuple, peak: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The tiles' terms of the row sum, added element by element."""
    SHARED: tl.constexpr = F.schedule == "resident" and F.op == "softmax"  # `write` needs the same exponentials
    for index in tl.static_range(len(tiles)):
        value, slope = tiles[index]
        if not F.backward:
            term = exp(widen(value, F) - peak, SHARED and F.denormal)
        elif F.op == "softmax":
            term = widen(value, F) * widen(slope, F)
        else:
            term = widen(slope, F)
        if index == 0:
            total = term
        else:
            total += term
    return total


@triton.jit
def _row_max(tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.rows == 1:
        return tl.max(tl.max(tile, F.axis), 0)
    else:
        return tl.max(tile, F.axis, keep_dims=True)


@triton.jit
def row_sum(tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.rows == 1:
        return tl.sum(tl.sum(tile, F.axis), 0)
    else:
        return tl.sum(tile, F.axis, keep_dims=True)


@triton.jit
def apart(values: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The same values, one a row, for a tile of another shape. The compiler carries no thread layout through this,
    nor through a scalar. Without it, it would pass whole tiles through shared memory to match these few values."""
    if F.rows == 1:
        return values
    else:
        return tl.expand_dims(tl.reshape(values, (F.rows,)), F.axis)


@triton.jit
def sum_tiles(tiles: tl.tuple, edges: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """Each row's (peak, total) over the tiles and the edges. It comes twice, laid out for each of them."""
    if F.backward:
        peak = tl.full((), 0, F.exact)
    else:
        peak = _finite(_row_max(greatest(tiles, F), F), F)
    edge_peak = peak
    if len(edges) > 0 and not F.backward:
        edge_peak = _row_max(greatest(edges, F), F)
        peak, edge_peak = (
            _finite(tl.maximum(peak, apart(edge_peak, F)), F),
            _finite(tl.maximum(edge_peak, apart(peak, F)), F),
        )
    total = row_sum(terms(tiles, peak, F), F)
    edge_total = total
    if len(edges) > 0:
        edge_total = row_sum(terms(edges, edge_peak, F), F)
        total, edge_total = total + apart(edge_total, F), edge_total + apart(total, F)
    return (peak, total), (edge_peak, edge_total)


@triton.jit
def merge(peaks: tl.tensor, totals: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Each row's (peak, total) from those of its parts."""
    if F.backward:
        return tl.full((), 0, F.exact), apart(row_sum(totals, F), F)
    else:
        peak = _row_max(peaks, F)
        return apart(peak, F), apart(row_sum(totals * exp(peaks - peak, False), F), F)


@triton.jit
def write(
    result: tl.tuple,
    rows: tl.tuple,
    places: tl.tuple,
    tiles: tl.tuple,
    sums: tl.tuple,
    sizes: tl.tuple,
    F: tl.constexpr,
) -> None:
    """Map the tiles and store them. For logsumexp's backward, `sums` is the forward's result and its gradient."""
    EVICT: tl.constexpr = "" if F.schedule == "resident" else "evict_first"
    peak, total = sums
    if not F.backward:
        total = tl.where(total == float("inf"), float("nan"), total)  # PyTorch voids a row that holds +inf
    for index in tl.static_range(len(tiles)):
        value, slope = widen(tiles[index][0], F), widen(tiles[index][1], F)
        if F.op == "logsumexp":
            mapped = exp(value - peak, F.denormal) * total
        elif F.op == "softmax" and F.backward:
            mapped = value * (slope - total)
        elif F.op == "softmax":
            mapped = exp(value - peak, F.denormal) * (1 / total)
        elif F.backward:
            mapped = slope - exp(value, F.denormal) * total
        else:
            mapped = value - peak - tl.log(total)
        position, mask = places[index]
        at = address(result, rows, position, sizes, F)
        tl.store(at, convert(mapped, at.dtype.element_ty), mask, eviction_policy=EVICT)


@triton.jit
def write_logsumexp(
    result: tl.tuple, exact_ptr: tl.tensor, rows: tl.tuple, sums: tl.tuple, sizes: tl.tuple, F: tl.constexpr
) -> None:
    offset = row_offset(result, rows[0], sizes[1], F)
    value = sums[0] + tl.log(sums[1])
    tl.store(result[0] + offset, convert(value, result[0].dtype.element_ty), rows[1])
    if exact_ptr is not None:
        tl.store(exact_ptr + offset, value, rows[1])
