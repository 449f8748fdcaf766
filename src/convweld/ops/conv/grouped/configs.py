"""Pure rules: which grouped convolutions our kernels serve, their tiles, and others to try."""

import math
from typing import NamedTuple

from convweld.ops.conv.configs import INDEX_LIMIT, keeps_weights_shared, steps_a_program
from convweld.ops.conv.problem import ConvProblem

_WIDEST = 64  # nine square matrices of this side take a third of the shared memory
_FEWEST_STEPS = 6  # a shorter program would spend more on its weights than on its pixels
_VENDOR_ELEMENTS = 2**25  # of the input


class Tile(NamedTuple):
    pixels: int
    lanes: int  # a bundle's channels, rounded up
    threads: int
    stages: int
    programs_per_processor: int


def _narrowest_bundle(problem: ConvProblem) -> int:
    """Whole groups that fill whole 16-byte vectors."""
    return math.lcm(problem.weight[1], 8)


def bundle(problem: ConvProblem, tile: Tile) -> int:
    """As many channels as the lanes hold. Only the weight gradient's tile may have fewer lanes than that."""
    narrowest = _narrowest_bundle(problem)
    return max(tile.lanes // narrowest, 1) * narrowest


def part_steps(problem: ConvProblem, tile: Tile, walks: int, steps: int) -> int:
    return steps_a_program(tile.programs_per_processor * problem.device.processors, walks, steps, _FEWEST_STEPS)


def refusals(problem: ConvProblem) -> list[str]:
    (batch, channels, height, width), filters = problem.input, problem.weight[0]
    padded = [side + sum(pair) + 2 for side, pair in zip((height, width), problem.padding, strict=True)]
    faults = {
        "off Hopper": not keeps_weights_shared(problem.device),
        "in float32": problem.dtype.itemsize != 2,
        "other than an undilated 3×3 at stride 1 or 2": (
            problem.weight[2:] != (3, 3) or problem.dilation != (1, 1) or problem.stride not in ((1, 1), (2, 2))
        ),
        "that changes the channel count": filters != channels,
        "with wide or odd groups": channels % 8 or _narrowest_bundle(problem) > _WIDEST,
        "that adds onto a gradient or applies a norm": problem.accumulates or problem.epilogue or problem.masked,
        "too large for 32-bit indices": max(batch * math.prod(padded), math.prod(problem.weight)) > INDEX_LIMIT,
    }
    return [f"grouped convolution {fault}" for fault, applies in faults.items() if applies][:1]


def vendor_advantages(problem: ConvProblem, stage: str) -> list[str]:
    """Measured on Hopper. A strided layer must be large, or the vendor's call would cost the host what it saves."""
    if (group := problem.weight[1]) == _WIDEST:
        return ["the vendor is faster on groups this wide"]
    is_large = problem.stride == (2, 2) and math.prod(problem.input) >= _VENDOR_ELEMENTS
    # Our forward makes up for groups of 32 only by taking the norm's statistics.
    widths = (8, 16) if stage == "forward" and problem.moments else (8, 16, 32)
    wins = is_large and stage != "data_gradient" and group in widths
    return ["the vendor is faster on large strided layers with such groups"] * wins


def usual_tile(problem: ConvProblem, stage: str) -> Tile:
    """Measured on Hopper."""
    narrowest, strided = _narrowest_bundle(problem), problem.stride != (1, 1)
    if stage == "weight_gradient":
        return Tile(64, 16, 128, 3, 4) if narrowest <= 16 else Tile(32, 32, 128, 4, 2)
    if narrowest > 32:
        if stage == "forward":
            return Tile(64, 64, 128, 3, 2) if strided else Tile(128, 64, 256, 2, 2)
        return Tile(64, 64, 128, 2 if strided else 3, 2)
    if strided and narrowest > 16 and stage == "data_gradient":
        return Tile(128, 32, 256, 3, 2)
    if strided or narrowest == 32:
        return Tile(64, 32, 128, 3, 3)
    if narrowest <= 16:
        return Tile(64, 16, 128, 4, 4)
    return Tile(64, 32, 128, 4, 12 if problem.output[2] >= 4 * _FEWEST_STEPS else 4)


def candidates(problem: ConvProblem, stage: str) -> list[Tile]:
    """The rules' tile, then its neighbours. Each comes with several counts of programs, which compile alike."""
    tile, narrowest = usual_tile(problem, stage), _narrowest_bundle(problem)
    found = [tile, *(tile._replace(stages=stages) for stages in (2, 3, 4))]
    if stage == "weight_gradient":
        shapes = [(32, 16, 128), (64, 16, 128), (128, 16, 128), (32, 32, 128), (64, 32, 128), (64, 32, 256)]
    else:
        widths = [lanes for lanes in (16, 32, 64) if narrowest <= lanes <= max(32, 2 * narrowest)]
        shapes = [(pixels, lanes, 2 * pixels) for lanes in widths for pixels in (64, 128)]
        shapes.append((128, widths[0], 128))
    found += [tile._replace(pixels=pixels, lanes=lanes, threads=threads) for pixels, lanes, threads in shapes]
    counts = (1, 2, 3, 4, 6, 12)
    spread = (other._replace(programs_per_processor=count) for other in found for count in counts)
    return list(dict.fromkeys([tile, *spread]))
