"""The logits' gradient. It needs no sum, so any tile will do. The last rows go first, as forward has left those in
the L2 cache.

`by_row` is (target_ptr, saved_ptr, grad_ptr, count, classes, ignored).
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, divide
from convweld.ops.softmax.cross_entropy.kernels.operands import class_operand, read_label, read_masses, row_sizes
from convweld.ops.softmax.kernels.formulas import exp
from convweld.ops.softmax.kernels.tiles import address, body_places, convert, edge_places, read, row_group, row_offset
from convweld.runtime.launcher import Unaligned, kernel


@triton.jit
def _row_terms(
    by_row: tl.tuple, masses: tl.tuple, slot: tl.tensor, live: tl.tensor, LABELS: tl.constexpr, REDUCTION: tl.constexpr
) -> tl.tuple:
    """Each row's (peak, share, label, the label's mass, scale). The share and that mass are scaled already."""
    target_ptr, saved_ptr, grad_ptr, count, classes, ignored = by_row
    peak, share = tl.load(saved_ptr + slot, live, other=0.0), tl.load(saved_ptr + count + slot, live, other=0.0)
    if REDUCTION == "none":
        scale = tl.load(grad_ptr + slot, live, other=0.0).to(tl.float32)
    else:
        scale = tl.load(grad_ptr).to(tl.float32)
    if REDUCTION == "mean":
        scale /= tl.load(saved_ptr + count + count)
    if LABELS:
        label, counts, weight = read_label(target_ptr + slot, masses[0], live, classes, ignored)
        scale = tl.where(counts, scale, 0.0)
        return peak, share * scale, label, masses[1] * weight * scale, scale
    else:
        return peak, share * scale, -1, 0.0, scale


@triton.jit
def _slopes(
    logits: tl.tensor,
    terms: tl.tuple,
    masses: tl.tuple,
    probability_at: tl.tensor,
    classes: tl.tensor,
    mask: tl.tensor,
    LABELS: tl.constexpr,
    DENSE: tl.constexpr,
) -> tl.tensor:
    """The gradient of a tile whose elements belong to these classes, in the logits' dtype."""
    peak, share, label, labels_mass, scale = terms
    slopes = exp(logits.to(tl.float32) - peak, logits.dtype == tl.float32) * share
    if LABELS:
        slopes = tl.where(classes == label, slopes - labels_mass, slopes)
    if DENSE:
        slopes -= read_masses(masses, probability_at, classes, mask, LABELS) * scale
    return convert(slopes, logits.dtype)


@kernel
def cross_entropy_gradient(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: Unaligned,
    result_ptr: tl.tensor,
    saved_ptr: Unaligned,
    grad_ptr: Unaligned,
    ignored: tl.int64,
    kept: tl.tensor,
    floor: tl.tensor,
    parts: tl.int32,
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
    REDUCTION: tl.constexpr,
    F: tl.constexpr,
) -> None:
    """A program maps one stretch of its rows."""
    sizes = row_sizes(count, inner, classes, F)
    logits = class_operand(logits_ptr, logits_outer, logits_inner, logits_step, tl.constexpr(F.source_unit), F)
    result = class_operand(result_ptr, dense_outer, dense_inner, dense_step, tl.constexpr(F.result_unit), F)
    probabilities = class_operand(target_ptr, dense_outer, dense_inner, dense_step, tl.constexpr(F.result_unit), F)
    row_operand = class_operand(target_ptr, row_outer, row_inner, row_inner, "", F)
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(F.index)
    rows, part = row_group(program // parts, logits, sizes, F), program % parts
    places = body_places(rows, part * (F.block * F.chunks), F)
    if F.peel:
        places += edge_places(rows, sizes, part == 0, F)
    tiles = read((logits, logits, logits), rows, places, sizes, True, F)

    by_row, masses = (target_ptr, saved_ptr, grad_ptr, count, classes, ignored), (weight_ptr, kept, floor)
    terms = _row_terms(by_row, masses, row_offset(row_operand, rows[0], sizes[1], F), rows[1], LABELS, REDUCTION)
    for index in tl.static_range(len(places)):
        position, mask = places[index]
        probability_at = address(probabilities, rows, position, sizes, F)
        slopes = _slopes(tiles[index][0], terms, masses, probability_at, position + rows[2], mask, LABELS, DENSE)
        tl.store(address(result, rows, position, sizes, F), slopes, mask)


@kernel
def cross_entropy_packed_gradient(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: Unaligned,
    result_ptr: tl.tensor,
    saved_ptr: Unaligned,
    grad_ptr: Unaligned,
    ignored: tl.int64,
    kept: tl.tensor,
    floor: tl.tensor,
    count: tl.int64,
    classes: tl.int32,
    rows: tl.int32,
    multiplier: tl.int32,
    shift: tl.int32,
    LABELS: tl.constexpr,
    DENSE: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """For short rows that lie end to end, such as 21 classes in channels-last, which start at odd addresses.

    A program takes `rows` of them as one run of aligned vectors. A vector is no longer than a row, so it lies in two
    rows at most, and each element picks its terms from those two.
    """
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * rows
    own_rows, start = tl.minimum(count - first, rows).to(tl.int32), aligned(first * classes, VECTOR)
    vector = tl.arange(0, BLOCK)[:, None] * VECTOR
    element = vector + tl.arange(0, VECTOR)[None, :]
    mask = element < aligned(own_rows * classes, VECTOR)
    logits = tl.load(logits_ptr + start + element, mask, other=0.0, eviction_policy="evict_first")

    by_row, masses = (target_ptr, saved_ptr, grad_ptr, count, classes, ignored), (weight_ptr, kept, floor)
    row = divide(vector, multiplier, shift)
    early = _row_terms(by_row, masses, first + row, row < own_rows, LABELS, REDUCTION)
    late = _row_terms(by_row, masses, first + row + 1, row + 1 < own_rows, LABELS, REDUCTION)
    position = element - row * classes
    is_late = position >= classes
    terms: tl.tuple = ()
    for index in tl.static_range(len(early)):
        terms = terms + (tl.where(is_late, late[index], early[index]),)
    position = tl.where(is_late, position - classes, position)
    slopes = _slopes(logits, terms, masses, target_ptr + start + element, position, mask, LABELS, DENSE)
    tl.store(result_ptr + start + element, slopes, mask)
