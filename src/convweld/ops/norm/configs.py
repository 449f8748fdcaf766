"""Launch shapes for the norms' kernels."""

from typing import NamedTuple

from convweld.ops.common.sizes import ceil_div, fitting_block, power_of_two
from convweld.ops.norm.problem import DEFAULT_LAYOUT, NormProblem

LARGEST_GROUP = 8192  # channels, which one finalize program holds
_SMALL_MAP = 2**24  # elements


class Tile(NamedTuple):
    elements: int  # rows × channels
    threads: int
    programs_per_processor: int = 0  # for kernels that loop over rows
    widest: int = 128  # channels
    stages: int = 1  # of that loop's pipeline


class Layout(NamedTuple):
    rows: int
    channels: int
    warps: int
    grid: tuple[int, int]  # row programs of one segment, channel tiles


# A tile that is read or written in both layouts needs long runs both ways.
_TURNING = Tile(2048, 128, widest=32)


def widest(channels: int) -> int:
    """Tiles of 32 channels waste no lane on a map that they divide. On any other, neighbours would share sectors."""
    return 32 if channels % 64 == 32 else 128


def moments_tile(problem: NormProblem) -> Tile:
    if problem.turns:
        return _TURNING._replace(programs_per_processor=4, stages=3)
    # One warp a program: on Triton 3.6 the sums across warps would cost about 6 µs a launch.
    return Tile(1024, 32, programs_per_processor=8, widest=64, stages=5)


def elementwise_tile(problem: NormProblem) -> Tile:
    if problem.turns:
        return _TURNING._replace(elements=4096)
    return Tile(4096 if 32 < problem.channels < 64 else 2048, 128, widest=widest(problem.channels))


def input_gradient_tile(problem: NormProblem) -> Tile:
    if problem.turns:
        return _TURNING if problem.channels % 64 else Tile(4096, 128, widest=64)
    tile = elementwise_tile(problem)
    return tile._replace(widest=min(tile.widest, 64)) if problem.tail.residual else tile


def sums_tile(problem: NormProblem) -> Tile:
    """As many programs as stay resident, which the registers of each kind of tail decide."""
    tail = problem.tail
    if problem.gradient_pitch == DEFAULT_LAYOUT:
        return Tile(1024, 128, programs_per_processor=6, widest=32, stages=3)
    if tail.rereads_residual or tail.learns or tail.by_channel:
        return Tile(1024, 128, programs_per_processor=4)
    # On a small map a program's last sums weigh most, and there are fewer of those in a narrow tile.
    is_small = problem.rows * problem.channels <= _SMALL_MAP
    if tail.keeps_mask:
        return Tile(
            2048, 256, programs_per_processor=4, widest=64 if problem.channels % 32 else 32 if is_small else 128
        )
    if problem.channels % 64:
        lanes = 128 if problem.channels % 32 and not is_small else 32 if problem.channels < 128 else 64
        return Tile(1024, 128, programs_per_processor=6, widest=lanes, stages=3)
    return Tile(2048, 128, programs_per_processor=3, stages=3)


def lay_out(problem: NormProblem, rows: int, tile: Tile) -> Layout:
    block_channels = fitting_block(problem.channels, 16, tile.widest)
    block_rows = tile.elements // block_channels
    channel_tiles, row_programs = (
        ceil_div(problem.channels, block_channels),
        ceil_div(rows // problem.segments, block_rows),
    )
    if tile.programs_per_processor:
        resident = tile.programs_per_processor * problem.device.processors
        row_programs = min(row_programs, max(1, resident // (channel_tiles * problem.segments)))
    return Layout(block_rows, block_channels, problem.device.warps(tile.threads), (row_programs, channel_tiles))


def slope_block(problem: NormProblem, slopes: int) -> tuple[int, int]:
    """(parts, slopes) of a program that adds up a PReLU's gradient. One program takes all parts of a shared slope."""
    return (16384 if problem.device.is_gpu else 16, 1) if slopes == 1 else finalize_block(problem)


def finalize_block(problem: NormProblem) -> tuple[int, int]:
    """(parts, channels) of a finalize program. Few channels come with many parts, and need many programs."""
    return (512, 4) if problem.channels <= 256 and problem.device.is_gpu else (64, 16)


def group_block(problem: NormProblem) -> dict[str, int]:
    """The block of a program that finalizes a sample's groups. Few samples come with many parts."""
    lanes = power_of_two(problem.group_size)
    groups = max(1, (4 if problem.segments * problem.channels <= 1024 else 32) // lanes)
    return {"BLOCK_PARTS": max(1, 1024 // (groups * lanes)), "GROUPS": groups, "LANES": lanes}
