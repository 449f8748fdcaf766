"""Launch shapes for batch norm's kernels."""

from typing import NamedTuple

from convweld.ops.batch_norm.problem import NormProblem
from convweld.ops.common.sizes import ceil_div, fitting_block


class Tile(NamedTuple):
    elements: int  # rows × channels
    threads: int
    programs_per_processor: int = 0  # for kernels that loop over rows
    widest: int = 128  # channels


class Layout(NamedTuple):
    rows: int
    channels: int
    warps: int
    grid: tuple[int, int]  # row programs, channel tiles


ELEMENTWISE = Tile(4096, 256)
REDUCING = Tile(2048, 128, programs_per_processor=6)
POOLING = Tile(1024, 128)


def lay_out(problem: NormProblem, rows: int, tile: Tile) -> Layout:
    block_channels = fitting_block(problem.channels, 16, tile.widest)
    block_rows = tile.elements // block_channels
    channel_tiles, row_programs = ceil_div(problem.channels, block_channels), ceil_div(rows, block_rows)
    if tile.programs_per_processor:
        resident = tile.programs_per_processor * problem.device.processors
        row_programs = min(row_programs, max(1, resident // channel_tiles))
    return Layout(block_rows, block_channels, problem.device.warps(tile.threads), (row_programs, channel_tiles))


def finalize_block(problem: NormProblem) -> tuple[int, int]:
    """(parts, channels) of a finalize program. Few channels come with many parts, and need many programs."""
    return (512, 4) if problem.channels <= 256 and problem.device.is_gpu else (64, 16)
