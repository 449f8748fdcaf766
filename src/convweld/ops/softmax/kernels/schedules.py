"""The order in which programs sum and finish rows, and the kernels through which they are launched."""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned
from convweld.ops.softmax.kernels.formulas import exp, greatest, merge, sum_tiles, terms, widen, write, write_logsumexp
from convweld.ops.softmax.kernels.tiles import (
    body_places,
    edge_places,
    lanes,
    make_operand,
    read,
    row_group,
    row_offset,
)
from convweld.runtime.launcher import kernel


@triton.jit
def _fetch(
    operands: tl.tuple, rows: tl.tuple, part: tl.tensor, sizes: tl.tuple, AGAIN: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """The places and tiles of a row's stretch number `part`, and those of the edges, which go with the first."""
    places = body_places(rows, part * (F.block * F.chunks), F)
    tiles = read(operands, rows, places, sizes, AGAIN, F)
    if F.peel:
        ends = edge_places(rows, sizes, part == 0, F)
        return places, tiles, ends, read(operands, rows, ends, sizes, AGAIN, F)
    else:
        return places, tiles, (), ()


@triton.jit
def _resident(operands: tl.tuple, exact_ptr: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> None:
    """Whole rows fit one program's registers."""
    rows = row_group(tl.program_id(0).to(F.index), operands[0], sizes, F)
    places, tiles, ends, edges = _fetch(operands, rows, tl.full((), 0, F.index), sizes, False, F)
    sums, edge_sums = sum_tiles(tiles, edges, F)
    if F.op == "logsumexp":
        write_logsumexp(operands[2], exact_ptr, rows, sums, sizes, F)
    else:
        write(operands[2], rows, places, tiles, sums, sizes, F)
        write(operands[2], rows, ends, edges, edge_sums, sizes, F)


@triton.jit
def _part_slots(group: tl.tensor, parts: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Where the partial sums of a group of rows lie in a [groups, parts, F.rows] array, and which of them exist."""
    part = tl.expand_dims(tl.arange(0, F.parts), 1 - F.axis)
    return (group * parts + part) * F.rows + lanes(F), (part < parts) & (group >= 0)


@triton.jit
def _staggered(
    operands: tl.tuple, board_ptr: tl.tensor, sizes: tl.tuple, parts: tl.tensor, lag: tl.tensor, F: tl.constexpr
) -> None:
    """Rows are cut into parts. Program n sums part n, then finishes part n − lag, which is still in the L2 cache.

    The board starts as zeros: a ticket counter, then a 64-bit word for each partial sum, which is never zero once
    posted. Programs number themselves by ticket and post before they wait, and lag ≥ parts, so each waits only for
    programs that are already running and that wait for nobody first: no deadlock, however few run at once.
    """
    ticket = tl.atomic_add(board_ptr, 1, sem="relaxed").to(F.index)
    rows = row_group(ticket // parts, operands[0], sizes, F)
    _, tiles, _, edges = _fetch(operands, rows, ticket % parts, sizes, False, F)
    peak, total = sum_tiles(tiles, edges, F)[0]
    peak_bits = ~peak.to(tl.int32, bitcast=True)  # all ones would be a NaN, which a peak never is
    word = (peak_bits.to(tl.int64) << 32) | total.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.atomic_xchg(board_ptr + 1 + ticket * F.rows + lanes(F), word, sem="relaxed")

    group, part = tl.where(ticket < lag, -1, (ticket - lag) // parts), tl.maximum(ticket - lag, 0) % parts
    old_rows = row_group(group, operands[0], sizes, F)
    places, old_tiles, ends, old_edges = _fetch(operands, old_rows, part, sizes, True, F)
    slots, exists = _part_slots(group, parts, F)
    words = tl.load(board_ptr + 1 + slots, exists, other=1, volatile=True)
    # `slots` has an element for every thread, so no two threads read one word and all leave the loop together.
    while tl.max((words == 0).to(tl.int32)) > 0:
        words = tl.load(board_ptr + 1 + slots, exists, other=1, volatile=True)
    peaks = tl.where(exists, (~(words >> 32).to(tl.int32)).to(tl.float32, bitcast=True), -F.largest)
    totals = tl.where(exists, words.to(tl.int32).to(tl.float32, bitcast=True), 0.0)
    write(operands[2], old_rows, places + ends, old_tiles + old_edges, merge(peaks, totals, F), sizes, F)


@triton.jit
def _sum_range(
    operands: tl.tuple, rows: tl.tuple, first: tl.tensor, stop: tl.tensor, sizes: tl.tuple, F: tl.constexpr
) -> tl.tuple:
    """Each thread keeps running sums of its own, so nothing crosses threads until the loop is over."""
    if F.axis == 1:
        totals = tl.full((F.rows, F.block), 0, F.exact)
    else:
        totals = tl.full((F.block, F.rows), 0, F.exact)
    peaks = totals + tl.full((), -F.largest, F.exact)
    at = first
    while at < stop:
        tiles = read(operands, rows, body_places(rows, at, F), sizes, False, F)
        if not F.backward:
            raised = tl.minimum(tl.maximum(peaks, greatest(tiles, F)), tl.full((), F.largest, F.exact))
            totals *= exp(peaks - raised, False)
            peaks = raised
        totals += terms(tiles, peaks, F)
        at += F.block * F.chunks
    peak, total = merge(peaks, totals, F)
    if F.peel:
        edges = read(operands, rows, edge_places(rows, sizes, first == 0, F), sizes, False, F)
        edge_peak, edge_total = sum_tiles(edges, (), F)[0]
        if not F.backward:
            raised = tl.maximum(peak, edge_peak)
            total *= exp(peak - raised, False)
            edge_total *= exp(edge_peak - raised, False)
            peak = raised
        total += edge_total
    return peak, total


@triton.jit
def _write_range(
    operands: tl.tuple,
    rows: tl.tuple,
    first: tl.tensor,
    stop: tl.tensor,
    sums: tl.tuple,
    sizes: tl.tuple,
    F: tl.constexpr,
) -> None:
    """Goes backwards: what was summed last is the likeliest to be in the cache."""
    at = aligned(stop - 1, F.block * F.chunks)
    while at >= first:
        places = body_places(rows, at, F)
        write(operands[2], rows, places, read(operands, rows, places, sizes, True, F), sums, sizes, F)
        at -= F.block * F.chunks
    if F.peel:
        edges = edge_places(rows, sizes, first == 0, F)
        write(operands[2], rows, edges, read(operands, rows, edges, sizes, True, F), sums, sizes, F)


@triton.jit
def _streamed(
    operands: tl.tuple,
    exact_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    sizes: tl.tuple,
    parts: tl.tensor,
    reach: tl.tensor,
    F: tl.constexpr,
) -> None:
    """A program loops over `reach` elements of its rows: to "sum" them, to "finish" them, or both in turn."""
    groups = (sizes[0] + F.rows - 1) // F.rows
    program = tl.program_id(0).to(F.index)
    group, part = program % groups, program // groups
    rows = row_group(group, operands[0], sizes, F)
    first = part * reach
    stop = tl.minimum(first + reach, sizes[2])
    if F.schedule != "finish":
        sums = _sum_range(operands, rows, first, stop, sizes, F)
    elif F.op == "logsumexp" and F.backward:
        offset = row_offset(operands[1], rows[0], sizes[1], F)
        sums = tl.load(exact_ptr + offset, rows[1]), widen(tl.load(operands[1][0] + offset, rows[1]), F)
    else:
        slots, exists = _part_slots(group, parts, F)
        peaks = tl.load(partials_ptr + slots, exists, other=float("-inf"))
        sums = merge(peaks, tl.load(partials_ptr + groups * parts * F.rows + slots, exists, other=0.0), F)

    if F.schedule == "sum":
        slot = (group * parts + part) * F.rows + lanes(F)
        tl.store(partials_ptr + slot, sums[0])
        tl.store(partials_ptr + groups * parts * F.rows + slot, sums[1])
    elif F.op == "logsumexp" and not F.backward:
        write_logsumexp(operands[2], exact_ptr, rows, sums, sizes, F)
    else:
        _write_range(operands, rows, first, stop, sums, sizes, F)


@kernel
def softmax_rows(
    source_ptr: tl.tensor,
    result_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    exact_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    rows: tl.int64,
    inner: tl.int64,
    length: tl.int64,
    span: tl.int64,
    parts: tl.int64,
    reach: tl.int64,
    lag: tl.int64,
    source_outer: tl.int64,
    source_inner: tl.int64,
    source_fold: tl.int64,
    source_step: tl.int64,
    result_outer: tl.int64,
    result_inner: tl.int64,
    result_fold: tl.int64,
    result_step: tl.int64,
    grad_outer: tl.int64,
    grad_inner: tl.int64,
    grad_fold: tl.int64,
    grad_step: tl.int64,
    F: tl.constexpr,
) -> None:
    source = make_operand(
        source_ptr, (source_outer, source_inner, source_fold, source_step), tl.constexpr(F.source_unit), F
    )
    result = make_operand(
        result_ptr, (result_outer, result_inner, result_fold, result_step), tl.constexpr(F.result_unit), F
    )
    if F.backward:
        grad = make_operand(grad_ptr, (grad_outer, grad_inner, grad_fold, grad_step), tl.constexpr(F.grad_unit), F)
    else:
        grad = source
    sizes = (
        aligned(rows.to(F.index), F.row_align),
        aligned(inner.to(F.index), F.row_align),
        aligned(length.to(F.index), F.step_align),
        aligned(span.to(F.index), F.step_align),
    )
    if F.schedule == "resident":
        _resident((source, grad, result), exact_ptr, sizes, F)
    elif F.schedule == "staggered":
        _staggered((source, grad, result), scratch_ptr, sizes, parts.to(F.index), lag.to(F.index), F)
    else:
        _streamed((source, grad, result), exact_ptr, scratch_ptr, sizes, parts.to(F.index), reach.to(F.index), F)


@kernel
def softmax_matrix(
    source_ptr: tl.tensor, result_ptr: tl.tensor, rows: tl.int32, length: tl.int32, F: tl.constexpr
) -> None:
    """A resident forward pass over a contiguous matrix. Every argument of a launch costs time on the host."""
    strides = (length, length, length, length)  # only the second counts: rows are neither nested nor folded
    source, result = make_operand(source_ptr, strides, "step", F), make_operand(result_ptr, strides, "step", F)
    length = aligned(length, F.step_align)
    _resident((source, source, result), result_ptr, (rows, rows, length, length), F)
