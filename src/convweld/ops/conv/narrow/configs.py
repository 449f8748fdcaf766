"""Pure rules: which passes the narrow kernels serve, and their tiles."""

import math
from typing import NamedTuple

from convweld.ops.common.rows import rows_of
from convweld.ops.common.sizes import ceil_div, power_of_two
from convweld.ops.conv.configs import INDEX_LIMIT, chunks, keeps_weights_shared
from convweld.ops.conv.problem import ConvProblem

_WIDEST = 128
_SHARED_BYTES = 227 * 1024  # Hopper's


class Tile(NamedTuple):
    pixels: int
    side: int  # a tile's output channels; for the weight gradient, a block of the window
    threads: int
    stages: int
    programs_per_processor: int
    joined: int = 1  # the filter's lines in one product; for the weight gradient, the blocks that a program takes


def plane_taps(problem: ConvProblem) -> int:
    return problem.weight[2] if len(problem.weight) == 5 else 1


def sides(problem: ConvProblem, stage: str) -> tuple[int, int]:
    """The channels of the map that is read through windows, and those of the other."""
    filters, channels = problem.weight[:2]
    return (filters, channels) if stage == "data_gradient" else (channels, filters)


def _fits(problem: ConvProblem) -> bool:
    if any(count % 8 or count > _WIDEST for count in problem.weight[:2]) or problem.groups != 1:
        return False
    window = problem.weight[-2:] == (3, 3) and plane_taps(problem) in (1, 3) and not problem.folded
    window &= plane_taps(problem) == 3 or len(problem.padding) == 2 or problem.padding[0] == (0, 0)
    plain = set(problem.stride + problem.dilation) == {1} and not (problem.epilogue or problem.masked or problem.pitch)
    if not (window and plain and problem.dtype.itemsize == 2 and keeps_weights_shared(problem.device)):
        return False
    padded = [side + sum(pair) + 2 for side, pair in zip(problem.input[2:], problem.padding, strict=True)]
    return problem.input[0] * math.prod(padded) <= INDEX_LIMIT


def pays(problem: ConvProblem, stage: str) -> bool:
    """Measured on Hopper. From 64 channels on both sides, the vendor is as fast."""
    (depth, columns), rows, is_flat = sides(problem, stage), rows_of(problem.output), plane_taps(problem) == 1
    if min(depth, columns) > 32:
        return False
    if stage == "weight_gradient":
        return rows >= 2**14 and columns <= (64 if is_flat else 32)
    ties = columns <= 64 and (problem.moments or stage == "data_gradient")  # the vendor leaves moments to another pass
    wins = (columns <= 32 or ties) if is_flat else max(depth, columns) <= 32
    return wins and rows >= 2**16 and problem.output[-2] >= 16


def serves(stage: str, problem: ConvProblem) -> bool:
    return _fits(problem) and pays(problem, stage) and tile(problem, stage) is not None


def lanes(problem: ConvProblem, stage: str) -> tuple[tuple[int, int], ...]:
    """The chunks of a product's depth; for the weight gradient, of its columns."""
    return chunks(3 * plane_taps(problem) * problem.weight[1 if stage == "forward" else 0])


def shared_bytes(problem: ConvProblem, stage: str, tile: Tile) -> int:
    length = sum(size for _, size in lanes(problem, stage))
    if stage == "weight_gradient":
        return 2 * tile.stages * tile.pixels * (tile.joined * tile.side + length)
    outputs = (1 + tile.stages * (problem.accumulates and stage == "data_gradient")) * tile.pixels * tile.side
    return 2 * (length * ((4 if tile.joined > 1 else 3) * tile.side + tile.stages * tile.pixels) + outputs)


def _weight_tile(problem: ConvProblem) -> Tile:
    filters, channels = problem.weight[:2]
    programs = 2 if rows_of(problem.output) >= 2**18 else 1
    if channels <= 16:
        return Tile(64, 64, 128, 3, programs)
    if filters * plane_taps(problem) > 32:  # one block's sums fill a warp group's registers
        return Tile(64, 128, 256, 3, 1)
    return Tile(64, 64, 128, 3, programs, min(ceil_div(3 * channels, 64), 3))


def tile(problem: ConvProblem, stage: str) -> Tile | None:
    """Measured on Hopper. None if the weights and two lines do not fit in shared memory."""
    if stage == "weight_gradient":
        return _weight_tile(problem)
    depth, columns = sides(problem, stage)
    columns, is_flat = max(16, min(power_of_two(columns), 64)), plane_taps(problem) == 1
    joined = 1 if columns > 32 or (columns == 32 and depth <= 16 and is_flat) else 3
    if is_flat and columns == 32 and 32 <= depth <= 64:
        first = Tile(128, columns, 256, 3, 64 // depth, joined)
    else:
        first = Tile(64, columns, 128, 3, 4 if is_flat and depth * columns <= 768 else 2, joined)
    candidates = first, Tile(64, columns, 128, 2, 1, joined)
    return next((each for each in candidates if shared_bytes(problem, stage, each) <= _SHARED_BYTES), None)
