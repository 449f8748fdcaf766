"""Pure rules: what the gate's kernels refuse, and their launch shapes."""

from convweld.ops.norm.configs import Tile, widest
from convweld.ops.squeeze_excite.problem import GateProblem

NETWORK_BLOCK, NETWORK_DEPTH = 16, 32


def refusals(problem: GateProblem) -> list[str]:
    sizes = (5 * problem.norm.shape[0] * problem.table.pitch, problem.hidden * problem.norm.channels)
    return ["the gate is too large for 32-bit indices"] if any(size >= 2**30 for size in sizes) else []


def sums_tile(problem: GateProblem, backward: bool) -> Tile:
    """On a small map a program is one warp, whose sums then need no shared memory.

    float32 would show the rounding of that warp's longer sums.
    """
    if problem.norm.shape[2] * problem.norm.shape[3] > 1024 or problem.dtype.itemsize == 4:
        return Tile(2048, 128, programs_per_processor=8, widest=32, stages=4)
    is_wide = widest(problem.norm.channels) > 32 if backward else problem.norm.channels % 64 == 0
    return Tile(256, 32, programs_per_processor=8, widest=64 if is_wide else 32, stages=4)


def elementwise_tile(problem: GateProblem, backward: bool) -> Tile:
    lanes = widest(problem.norm.channels)
    return Tile(1024, 64, widest=lanes) if backward else Tile(4096, 128, widest=lanes)
