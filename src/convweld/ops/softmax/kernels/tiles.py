"""Finding and loading tiles.

An operand is (pointer, outer, inner, fold, step), and `sizes` is (rows, inner, length, span), as in `problem.Geometry`.
`operands` is (source, grad, result).
"""

import triton
import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow


@triton.jit
def make_operand(pointer: tl.tensor, strides: tl.tuple, UNIT: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """Restate the strides so that the compiler sees which one is 1 and what divides the others."""
    outer, inner = strides[0].to(F.index), strides[1].to(F.index)
    fold, step = strides[2].to(F.index), strides[3].to(F.index)
    one = tl.full((), 1, F.index)
    if UNIT == "step":
        return pointer, aligned(outer, F.step_align), aligned(inner, F.step_align), aligned(fold, F.step_align), one
    elif UNIT == "inner":
        return pointer, aligned(outer, F.row_align), one, aligned(fold, F.row_align), aligned(step, F.row_align)
    else:
        return pointer, outer, inner, fold, step


@triton.jit
def row_offset(operand: tl.tuple, row: tl.tensor, inner: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.nested:
        return row // inner * operand[1] + row % inner * operand[2]
    else:
        return row * operand[2]


@triton.jit
def lanes(F: tl.constexpr) -> tl.tensor:
    """Numbers a program's rows. With one row, all that belongs to it is a scalar."""
    if F.rows == 1:
        return tl.full((), 0, tl.int32)
    else:
        return tl.expand_dims(tl.arange(0, F.rows), F.axis)


@triton.jit
def row_group(group: tl.tensor, source: tl.tuple, sizes: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """A group of rows: their numbers, which of them exist, and the lengths of their heads and bodies.

    Rows of odd length start anywhere. With `F.peel`, each is cut into a body of whole aligned vectors, and a head and
    a tail of a few elements. Positions count from the start of the body.
    """
    rows, inner, length, _ = sizes
    row = group * F.rows + lanes(F)
    live = (row < rows) & (group >= 0)
    if F.peel:
        head = -row_offset(source, row, inner, F) & (F.peel - 1)
        return row, live, head, aligned(length - head, F.peel)
    else:
        return row, live, length * 0, length


@triton.jit
def body_places(rows: tl.tuple, first: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The (position, mask) of each tile of the stretch that starts at `first`."""
    _, live, _, body = rows
    CHUNKS: tl.constexpr = F.chunks
    position = aligned(first, F.block) + tl.expand_dims(tl.arange(0, F.block), 1 - F.axis)
    places: tl.tuple = ()
    for chunk in tl.static_range(CHUNKS):
        places = places + ((position + chunk * F.block, live & (position + chunk * F.block < body)),)
    return places


@triton.jit
def edge_places(rows: tl.tuple, sizes: tl.tuple, owned: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The (position, mask) of the one or two tiles that hold the heads and the tails."""
    _, live, head, body = rows
    TILES: tl.constexpr = 1 if F.edge > F.peel else 2
    places: tl.tuple = ()
    for index in tl.static_range(TILES):
        few = index * F.edge + tl.expand_dims(tl.arange(0, F.edge), 1 - F.axis)
        places = places + ((tl.where(few < head, 0, body) + few - head, live & owned & (few < sizes[2] - body)),)
    return places


@triton.jit
def address(operand: tl.tuple, rows: tl.tuple, position: tl.tensor, sizes: tl.tuple, F: tl.constexpr) -> tl.tensor:
    _, inner, _, span = sizes
    start = row_offset(operand, rows[0], inner, F)
    if F.peel:
        start = aligned(start + rows[2], F.peel)
    if F.folded:
        return operand[0] + start + (position // span * operand[3] + position % span * operand[4])
    else:
        return operand[0] + start + position * operand[4]


@triton.jit
def convert(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if value.dtype == dtype:
        return value
    elif dtype == tl.float64:
        return value.to(tl.float32).to(dtype)
    else:
        return narrow(value.to(tl.float32), dtype)


@triton.jit
def read(
    operands: tl.tuple, rows: tl.tuple, places: tl.tuple, sizes: tl.tuple, AGAIN: tl.constexpr, F: tl.constexpr
) -> tl.tuple:
    """The (value, gradient) of each tile, as stored. What lies outside a row adds nothing to its sum.

    Lines read AGAIN are needed no more, and should leave the cache before those that still wait for their second read.
    """
    EVICT: tl.constexpr = "evict_first" if AGAIN else ""
    source, grad, _ = operands
    tiles: tl.tuple = ()
    for index in tl.static_range(len(places)):
        position, mask = places[index]
        at = address(source, rows, position, sizes, F)
        value = tl.load(at, mask, other=0.0 if F.backward else float("-inf"), eviction_policy=EVICT)
        if F.backward and F.op != "logsumexp":
            slope = tl.load(address(grad, rows, position, sizes, F), mask, other=0.0, eviction_policy=EVICT)
        else:
            slope = value
        tiles = tiles + ((value, slope),)
    return tiles
