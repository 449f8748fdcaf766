"""A copy that changes which axis is innermost. PyTorch's own reads or writes such a tensor one element a sector."""

import triton.language as tl

from convweld.ops.common.kernels import aligned, narrow
from convweld.runtime.launcher import kernel


@kernel
def transpose(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    source_batch_stride: tl.int64,
    source_row_stride: tl.int64,
    target_batch_stride: tl.int64,
    target_column_stride: tl.int64,
    SOURCE_ALIGN: tl.constexpr,
    TARGET_ALIGN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    # Reads and writes each element once. One tile a program, which turns in shared memory, so that both the loads and
    # the stores are wide.
    rows, columns = aligned(rows, TARGET_ALIGN), aligned(columns, SOURCE_ALIGN)
    row_tiles, column_tiles = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(columns, BLOCK_COLUMNS)
    column = tl.program_id(0) % column_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row = tl.program_id(0) // column_tiles % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    matrix = tl.program_id(0) // column_tiles // row_tiles
    inside = (row < rows) & (column < columns)

    source_ptr += matrix * aligned(source_batch_stride, SOURCE_ALIGN)
    target_ptr += matrix * aligned(target_batch_stride, TARGET_ALIGN)
    value = tl.load(source_ptr + row * aligned(source_row_stride, SOURCE_ALIGN) + column, mask=inside)
    if value.dtype != target_ptr.dtype.element_ty:
        value = narrow(value.to(tl.float32), target_ptr.dtype.element_ty)
    tl.store(target_ptr + column * aligned(target_column_stride, TARGET_ALIGN) + row, value, mask=inside)
