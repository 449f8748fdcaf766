"""The loss. A program takes groups of whole rows in turn, so that it leaves one partial sum for all of them.

A row's sums are (peak, total, mass, spread): its largest logit, Σ exp(logit − peak), Σ mass and Σ mass·(peak − logit).
Its loss is then spread + mass·log(total), in which nothing cancels however large the logits are. `given` is the
probabilities' operand, and `masses`.
"""

import triton
import triton.language as tl

from convweld.ops.softmax.cross_entropy.kernels.operands import class_operand, read_label, read_masses, row_sizes
from convweld.ops.softmax.kernels.formulas import apart, exp, greatest, merge, row_sum, sum_tiles, terms, widen
from convweld.ops.softmax.kernels.tiles import (
    address,
    body_places,
    convert,
    edge_places,
    lanes,
    read,
    row_group,
    row_offset,
)
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _weighed(
    given: tl.tuple,
    rows: tl.tuple,
    places: tl.tuple,
    tiles: tl.tuple,
    peak: tl.tensor,
    sizes: tl.tuple,
    LABELS: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """The tiles' terms of mass and spread, added element by element."""
    mass = tl.zeros_like(widen(tiles[0][0], F))
    spread = mass
    for index in tl.static_range(len(tiles)):
        position, mask = places[index]
        masses = read_masses(given[1], address(given[0], rows, position, sizes, F), position + rows[2], mask, LABELS)
        mass += masses
        spread += tl.where(mask, masses * (peak - widen(tiles[index][0], F)), 0.0)
    return mass, spread


@triton.jit
def _respread(mass: tl.tensor, spread: tl.tensor, rise: tl.tensor) -> tl.tensor:
    """The spread around a higher peak. Before any logit was seen, the rise can be infinite."""
    return spread + tl.where(mass == 0, 0.0, mass * rise)


@triton.jit
def _joined(sums: tl.tuple, others: tl.tuple) -> tl.tuple:
    peak = tl.maximum(sums[0], others[0])
    total = sums[1] * exp(sums[0] - peak, False) + others[1] * exp(others[0] - peak, False)
    spread = _respread(sums[2], sums[3], peak - sums[0]) + _respread(others[2], others[3], peak - others[0])
    return peak, total, sums[2] + others[2], spread


@triton.jit
def _sum_resident(
    given: tl.tuple,
    rows: tl.tuple,
    places: tl.tuple,
    tiles: tl.tuple,
    sizes: tl.tuple,
    LABELS: tl.constexpr,
    DENSE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    peak, total = sum_tiles(tiles, (), F)[0]
    if DENSE:
        mass, spread = _weighed(given, rows, places, tiles, peak, sizes, LABELS, F)
        return apart(peak, F), apart(total, F), apart(row_sum(mass, F), F), apart(row_sum(spread, F), F)
    else:
        return apart(peak, F), apart(total, F), tl.zeros_like(total), tl.zeros_like(total)


@triton.jit
def _sum_streamed(
    operands: tl.tuple,
    given: tl.tuple,
    rows: tl.tuple,
    sizes: tl.tuple,
    LABELS: tl.constexpr,
    DENSE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    """Each thread keeps running sums of its own, so nothing crosses threads until the loop is over."""
    if F.axis == 1:
        totals = tl.full((F.rows, F.block), 0, F.exact)
    else:
        totals = tl.full((F.block, F.rows), 0, F.exact)
    peaks, masses, spreads = totals - F.largest, totals, totals
    at = tl.full((), 0, F.index)
    while at < sizes[2]:
        places = body_places(rows, at, F)
        tiles = read(operands, rows, places, sizes, False, F)
        raised = tl.minimum(tl.maximum(peaks, greatest(tiles, F)), F.largest)
        totals = totals * exp(peaks - raised, False) + terms(tiles, raised, F)
        if DENSE:
            mass, spread = _weighed(given, rows, places, tiles, raised, sizes, LABELS, F)
            spreads = _respread(masses, spreads, raised - peaks) + spread
            masses += mass
        peaks = raised
        at += F.block * F.chunks
    peak, total = merge(peaks, totals, F)
    if DENSE:
        spreads = _respread(masses, spreads, peak - peaks)
        return peak, total, apart(row_sum(masses, F), F), apart(row_sum(spreads, F), F)
    else:
        return peak, total, tl.zeros_like(total), tl.zeros_like(total)


@triton.jit
def _sum_rows(
    logits: tl.tuple,
    given: tl.tuple,
    rows: tl.tuple,
    sizes: tl.tuple,
    LABELS: tl.constexpr,
    DENSE: tl.constexpr,
    F: tl.constexpr,
) -> tl.tuple:
    operands = (logits, logits, logits)
    if F.peel:  # first, so that these few loads travel with the body's
        ends = edge_places(rows, sizes, sizes[2] > 0, F)
        edges = read(operands, rows, ends, sizes, False, F)
    if F.schedule == "resident":
        places = body_places(rows, tl.full((), 0, F.index), F)
        sums = _sum_resident(
            given, rows, places, read(operands, rows, places, sizes, False, F), sizes, LABELS, DENSE, F
        )
    else:
        sums = _sum_streamed(operands, given, rows, sizes, LABELS, DENSE, F)
    if F.peel:
        sums = _joined(sums, _sum_resident(given, rows, ends, edges, sizes, LABELS, DENSE, F))
    return sums


@kernel
def cross_entropy_rows(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: Unaligned,
    result_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    ignored: tl.int64,
    kept: tl.tensor,
    floor: tl.tensor,
    count: tl.int64,
    inner: tl.int64,
    classes: tl.int64,
    logits_outer: tl.int64,
    logits_inner: tl.int64,
    logits_step: tl.int64,
    dense_outer: tl.int64,
    dense_inner: tl.int64,
    dense_step: tl.int64,
    row_outer: tl.int64,
    row_inner: tl.int64,
    LABELS: tl.constexpr,
    DENSE: tl.constexpr,
    REDUCES: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """Writes each row's loss; or if it REDUCES, each program's sum of losses and sum of its rows' weights."""
    sizes = row_sizes(count, inner, classes, F)
    logits = class_operand(logits_ptr, logits_outer, logits_inner, logits_step, tl.constexpr(F.source_unit), F)
    probabilities = class_operand(target_ptr, dense_outer, dense_inner, dense_step, tl.constexpr(F.result_unit), F)
    by_row = class_operand(target_ptr, row_outer, row_inner, row_inner, "", F)
    given = (probabilities, (weight_ptr, kept, floor))
    losses = tl.zeros_like(lanes(F)).to(tl.float32)
    weights = losses
    group = tl.program_id(0).to(F.index)
    if saved_ptr is not None:  # the divisor, until a mean replaces it
        tl.store(saved_ptr + count + count, 1.0, group == 0)
    while group * F.rows < sizes[0]:
        rows = row_group(group, logits, sizes, F)
        slot, live = row_offset(by_row, rows[0], sizes[1], F), rows[1]
        if LABELS:
            label, counts, weight = read_label(target_ptr + slot, weight_ptr, live, classes, ignored)
        else:
            counts, weight = live, live.to(tl.float32)
        peak, total, mass, spread = _sum_rows(logits, given, rows, sizes, LABELS, DENSE, F)
        if LABELS:  # this program has just read the label's logit, so it comes from a cache
            picked = tl.load(logits_ptr + row_offset(logits, rows[0], sizes[1], F) + label * logits[4], label >= 0, 0.0)
            mass += kept * weight
            spread += kept * weight * (peak - widen(picked, F))
        total = tl.where(total == float("inf"), float("nan"), total)  # PyTorch voids a row that holds +inf
        loss = tl.where(counts, spread + mass * tl.log(total), 0.0)
        if saved_ptr is not None:
            tl.store(saved_ptr + slot, peak, live)
            tl.store(saved_ptr + count + slot, tl.div_rn(tl.where(counts, mass, 0.0), total), live)
        if REDUCES:
            losses += loss
            weights += weight
        else:
            tl.store(result_ptr + slot, convert(loss, result_ptr.dtype.element_ty), live)
        group += tl.num_programs(0)
    if REDUCES:
        if F.rows > 1:
            losses, weights = tl.sum(losses), tl.sum(weights)
        tl.store(result_ptr + tl.program_id(0), losses)
        tl.store(result_ptr + tl.num_programs(0) + tl.program_id(0), weights)


@kernel
def cross_entropy_total(
    partials_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    programs: tl.int32,
    count: tl.int64,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds the partial sums, a few kilobytes, in a fixed order."""
    index = tl.arange(0, BLOCK)
    loss = tl.sum(tl.load(partials_ptr + index, index < programs, other=0.0))
    if MEAN:
        divisor = tl.sum(tl.load(partials_ptr + programs + index, index < programs, other=0.0))
        loss = tl.div_rn(loss, divisor)
        if saved_ptr is not None:
            tl.store(saved_ptr + count + count, divisor)
    tl.store(loss_ptr, convert(loss, loss_ptr.dtype.element_ty))
