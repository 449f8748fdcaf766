"""The plan of a copy between layouts."""

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block
from convweld.ops.layout.kernels import transpose
from convweld.ops.layout.problem import TransposeProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.steps import Plan, Step

_TILE = 4096  # elements


def copy(problem: TransposeProblem) -> Plan:
    batch, rows, columns = problem.matrices
    shorter = fitting_block(min(rows.size, columns.size), 4, 64)
    block_rows = shorter if rows.size < columns.size else _TILE // shorter
    block_columns = _TILE // block_rows
    tiles = batch.size * ceil_div(rows.size, block_rows) * ceil_div(columns.size, block_columns)
    launch = Launch(
        transpose, problem.device, (tiles,),
        rows=rows.size, columns=columns.size, source_batch_stride=batch.source, source_row_stride=rows.source,
        target_batch_stride=batch.target, target_column_stride=columns.target,
        SOURCE_ALIGN=alignment(batch.source, rows.source, columns.size),
        TARGET_ALIGN=alignment(batch.target, columns.target, rows.size),
        BLOCK_ROWS=block_rows, BLOCK_COLUMNS=block_columns, num_warps=problem.device.warps(256),
    )  # fmt: skip
    return Plan("transpose", ("source", "target"), (), {}, (Step(launch, ("source", "target")),))
