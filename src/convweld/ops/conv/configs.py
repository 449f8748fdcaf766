"""Pure rules: which passes our kernels serve, which they leave to the vendor, their tile shapes, and others to try."""

import math
from typing import NamedTuple

import torch

from convweld.ops.common.rows import rows_of
from convweld.ops.common.sizes import ceil_div, fitting_block, power_of_two
from convweld.ops.conv.geometry import geometry, is_pointwise, is_product
from convweld.ops.conv.problem import ConvProblem, is_planar, is_stem, keeps_mask
from convweld.ops.norm.problem import Tail
from convweld.runtime.device import Device

INDEX_LIMIT = 2**31 - 2**22  # pixel numbers are 32-bit, and loops step a little past the last
# Below this many multiply-adds, the vendor's call costs the host more time than its kernel saves the GPU.
_VENDOR_WORK = 8e9
_BLAS_WORK = 4e9  # for a call that costs the host half as much
_REPLAYED_VENDOR_WORK = 3e9  # in a CUDA graph, where only the vendor's further launches count against it
# From this many weights on, a 1×1 pass is bound by the tensor cores, which the vendor keeps busier.
_VENDOR_WEIGHTS = {"forward": 384 * 256, "data_gradient": 192 * 256, "weight_gradient": 384 * 256}
_HOPPER_SHARED_BYTES = 228 * 1024  # of a processor; each program reserves one more KiB than it uses


class Tile(NamedTuple):
    """The output tile is rows × columns, and each step adds `depth` products to it."""

    rows: int
    columns: int
    depth: int
    threads: int
    stages: int
    programs_per_processor: int = 0  # for kernels whose programs each take a share of the pixels
    transposed: bool = False
    registers: int = 0  # a cap for each thread, so that more programs share a processor
    flattened: bool = False  # a program's next tile loads while it finishes this one
    streamed: bool = False  # for the pointwise kernels, where a stage is a whole tile of rows


def refusals(problem: ConvProblem) -> list[str]:
    if not (is_planar(problem) or is_stem(problem)):
        return ["a window in one or three dimensions"]
    reasons = []
    if problem.groups != 1:
        reasons.append("grouped convolution")
    if set(problem.dilation) != {1}:
        reasons.append("dilated convolution")
    seen, (batch, filters, *out_sides) = geometry(problem), problem.output
    counts = (
        batch * seen.planes * (seen.height + problem.stride[-2]) * (seen.width + problem.stride[-1]),
        batch * math.prod(out_sides),
        seen.taps[0] * ((1 if is_planar(problem) else seen.height) * seen.width * seen.pixel + out_sides[-1] * filters),
        filters * math.prod(seen.taps) * seen.depth,
    )
    if any(count > INDEX_LIMIT for count in counts):
        reasons.append("too many pixels or weights for 32-bit indices")
    return reasons


def vendor_advantages(problem: ConvProblem, stage: str) -> list[str]:
    """A stem's passes share one packed input, so none of them may go to the vendor alone."""
    if is_stem(problem):
        return []
    if problem.dtype == torch.float32:
        return ["the vendor is faster in float32"]
    (filters, channels, *taps), work = problem.weight, math.prod(problem.output) * math.prod(problem.weight[1:])
    # The vendor would need a further pass for any of these.
    adds_apart = problem.accumulates and not (is_product(problem) and problem.overwrites)
    does_more = adds_apart or problem.epilogue or problem.masked or problem.pitch
    if taps != [1, 1]:
        narrows = channels >= max(64, 2 * filters) and not does_more  # which leaves our tiles few columns
        least = _VENDOR_WORK * (0.75 if narrows else 1)
        if problem.replayed and min(filters, channels) >= 64 and not does_more:
            least = _REPLAYED_VENDOR_WORK
        return ["the vendor is faster on large windowed convolutions"] * (work > least)
    is_wide = min(filters, channels) >= 192 and filters * channels >= _VENDOR_WEIGHTS[stage]
    is_large = work > (_BLAS_WORK if is_product(problem) else _VENDOR_WORK)
    wins = is_wide and is_large and is_pointwise(problem) and not does_more
    return ["the vendor is faster on wide 1×1 convolutions"] * wins


def _stage_bytes(problem: ConvProblem, tile: Tile) -> int:
    return (tile.rows + tile.columns) * tile.depth * problem.dtype.itemsize


def fitted(problem: ConvProblem, tile: Tile) -> Tile:
    """Shrink a tile that was chosen for 16-bit operands on Hopper to this dtype and device."""
    if problem.dtype == torch.float32:
        tile = Tile(min(tile.rows, 64), min(tile.columns, 64), min(tile.depth, 32), 128, 2, tile.programs_per_processor)
    if problem.device.capability < 90:
        tile = tile._replace(rows=min(tile.rows, 128), columns=min(tile.columns, 128))
    return tile._replace(stages=max(1, min(tile.stages, problem.device.shared_bytes // _stage_bytes(problem, tile))))


def _epilogue_tile(problem: ConvProblem, tail: Tail, depth: int) -> Tile:
    """A residual or a mask takes registers, and makes the pass memory-bound: small tiles, many in flight."""
    filters, stages = problem.weight[0], 2 if geometry(problem).depth <= 64 else 3
    columns = fitting_block(filters, 16, 128)
    if not tail.residual:
        return (
            Tile(64, 128, depth, 128, stages, registers=128)
            if filters % 128 == 0
            else Tile(128, 32, depth, 128, stages)
        )
    if columns == 128 and not tail.residual_normed:
        return Tile(64, 128, depth, 256, stages, 0, True, 128)
    return Tile(64, min(columns, 64), depth, 128, stages, 0, True)


def forward_tile(problem: ConvProblem) -> Tile:
    filters, depth = problem.weight[0], geometry(problem).depth
    block_depth = fitting_block(depth, 16, 64)
    if problem.epilogue and (problem.epilogue.tail.residual or keeps_mask(problem)):
        return fitted(problem, _epilogue_tile(problem, problem.epilogue.tail, block_depth))
    columns = fitting_block(filters, 16, 64 if depth < 64 else 128)
    if is_stem(problem):
        if columns == 64 and problem.moments:
            return fitted(problem, Tile(256, columns, block_depth, 128, 3, 4, True, flattened=True))
        return fitted(problem, Tile(256, columns, block_depth, 256 if columns == 64 else 128, 3, 12, True, 128))
    if columns == 128:
        return fitted(
            problem,
            Tile(
                128, columns, block_depth, 256, 3, 2 if depth <= 256 else 4, True, 128, depth <= 64 and problem.moments
            ),
        )
    return fitted(problem, Tile(128, columns, block_depth, 128, 2 if depth <= 64 else 3, 4, True, 128))


def data_gradient_tile(problem: ConvProblem) -> Tile:
    filters = problem.weight[0]
    columns, depth = fitting_block(problem.input[1], 16, 64 if filters < 64 else 128), fitting_block(filters, 16, 64)
    if problem.accumulates and filters <= 256:  # memory-bound
        return fitted(problem, Tile(64, 128, depth, 128, 3) if columns == 128 else Tile(128, columns, depth, 128, 2))
    if columns == 128:
        return fitted(problem, Tile(128, columns, depth, 256, 3, 0, True, 128))
    return fitted(problem, Tile(128, columns, depth, 128, 2 if filters <= 64 else 3, 0, True, 128))


def weight_gradient_tile(problem: ConvProblem) -> Tile:
    """Rows are filters, columns are taps times channels, and the depth is pixels."""
    seen = geometry(problem)
    filters = fitting_block(problem.weight[0], 16, 128)
    widest = 256 if is_stem(problem) and filters <= 64 else 128
    columns = min(power_of_two(math.prod(seen.taps)) * fitting_block(seen.depth, 16, 128), widest)
    if columns == 256:
        return fitted(problem, Tile(filters, columns, 32, 128, 4, 2))
    if filters * columns <= 2048:
        return fitted(problem, Tile(filters, columns, 128, 128, 3, 2 if filters >= 64 else 4))
    steps = math.prod(problem.output) * seen.depth // (128 * 128 * 64)
    is_short = steps <= 24 * problem.device.processors and problem.device.capability == 90
    if filters == columns == 128 and math.prod(seen.taps) == 1 and is_short:  # half as many float32 parts
        return fitted(problem, Tile(filters, columns, 64, 128, 5, 1))
    return fitted(problem, Tile(filters, columns, 64, 128, 3, 2))


def chunks(length: int) -> tuple[tuple[int, int], ...]:
    """Starts and lengths that cover so many lanes. The tensor cores take from 16 to 256."""
    found, start = [], 0
    while start < length:
        size = min(max(power_of_two(length - start), 16), 256)
        if size > 16 and size - (length - start) >= 16:
            size //= 2
        found.append((start, size))
        start += size
    return tuple(found)


def steps_a_program(programs: int, walks: int, steps: int, fewest: int = 1) -> int:
    """`walks` independent runs, each of `steps`, are cut into pieces for about `programs`, none under `fewest`."""
    return ceil_div(steps, max(1, min(programs // walks, steps // fewest)))


def parts(problem: ConvProblem, tile: Tile, tiles: int, most: int) -> int:
    """Into how many shares, at `most`, to split the pixels, where each share takes `tiles` programs."""
    return ceil_div(most, steps_a_program(tile.programs_per_processor * problem.device.processors, tiles, most))


TILES = {"forward": forward_tile, "data_gradient": data_gradient_tile, "weight_gradient": weight_gradient_tile}


def _sides(problem: ConvProblem, stage: str) -> tuple[int, int]:
    """A pointwise pass's columns and depth."""
    filters, channels = problem.weight[:2]
    return (filters, channels) if stage == "forward" else (channels, filters)


def keeps_weights_shared(device: Device) -> bool:
    """Only Hopper multiplies weights straight from shared memory. The interpreter stands in for it."""
    return device.capability == 90 or not device.is_gpu


def streams(problem: ConvProblem, stage: str) -> bool:
    """Whether the pointwise kernels can serve."""
    columns, depth = _sides(problem, stage)
    fits = problem.dtype.itemsize == 2 and columns % 8 == depth % 8 == 0 and depth <= 256
    return fits and keeps_weights_shared(problem.device) and stage != "weight_gradient" and is_pointwise(problem)


def _streamed_shared_bytes(problem: ConvProblem, tile: Tile, depth: int, outputs: int) -> int:
    """A program's weights, the rows of each stage, and `outputs` tiles on their way in or out."""
    itemsize = 2
    if epilogue := problem.epilogue:
        itemsize = max(epilogue.out_dtype.itemsize, (epilogue.tail.residual or problem.dtype).itemsize)
    return 2 * depth * (tile.columns + tile.stages * tile.rows) + outputs * itemsize * tile.rows * tile.columns + 1024


def streamed_tile(problem: ConvProblem, stage: str, paired: bool = False) -> Tile:
    """Measured on Hopper: three to five stages, and no more programs than stay resident."""
    columns, depth = _sides(problem, stage)
    block_depth, forward = fitting_block(depth, 16, 64), stage == "forward"
    adds = bool(problem.epilogue and problem.epilogue.tail.residual) if forward else problem.accumulates
    # A tile of 128 columns halves what deep inputs cost the L2 cache. Four warps cannot hold its moments.
    is_wide = fitting_block(columns, 64, 128) == 128 and not paired
    may_be_wide = is_wide and not (forward and problem.moments)
    if may_be_wide and adds and depth <= 64:
        return Tile(64, 128, block_depth, 256, 4 if forward else 3, 1 if forward else 16, streamed=True)
    if is_wide and depth > 192:  # Triton shares a tile's columns out among warps only if it takes one product
        tile = Tile(64, 128, 256, 256, 3 if adds else 4, 1, streamed=True)
    elif may_be_wide and not (forward or adds):
        tile = Tile(64, 128, block_depth, 128, 3, 2, streamed=True)
    else:
        side = 32 if columns <= 32 or (depth <= 16 and columns % 64) else 64
        stages = 4 if forward and (adds or depth > 192) else 3
        tile = Tile(64, side, block_depth, 128, 5 if side == 32 and depth <= 32 else stages, 3, streamed=True)
    whole_depth = ceil_div(depth, tile.depth) * tile.depth * (1 + paired)
    shared = _streamed_shared_bytes(problem, tile, whole_depth, tile.stages if adds and not paired else 1)
    if shared > _HOPPER_SHARED_BYTES:
        return tile._replace(stages=tile.stages - 1, programs_per_processor=1)
    return tile._replace(programs_per_processor=min(tile.programs_per_processor, _HOPPER_SHARED_BYTES // shared))


def _spread(problem: ConvProblem, stage: str, tile: Tile) -> Tile:
    """A deep product over few pixels would leave most processors idle while a few walk its depth."""
    (columns, depth), device = _sides(problem, stage), problem.device
    rows = rows_of(problem.output if stage == "forward" else problem.input)
    is_deep = depth >= 64 and depth * math.prod(problem.weight[2:]) >= 512
    is_one_product = stage == "forward" or (stage == "data_gradient" and max(problem.stride) == 1)
    if not (is_one_product and is_deep and columns >= 64 and problem.dtype.itemsize == 2 and device.is_gpu):
        return tile
    if problem.epilogue and rows * columns <= 1024 * device.processors:  # inference on an image or two
        return fitted(problem, Tile(64, 16, fitting_block(depth, 64, 128), 128, 4, 2))
    return fitted(problem, Tile(64, 64, 64, 128, 4, 3, True)) if rows * columns <= 8192 * device.processors else tile


def usual_tile(problem: ConvProblem, stage: str) -> Tile:
    columns, depth = _sides(problem, stage)
    # A streamed tile of 64 columns, which registers allow beside moments, would read a deep input too often.
    rereads = stage == "forward" and problem.moments and depth > 192 and columns > fitting_block(columns, 64, 128) == 64
    if streams(problem, stage) and not rereads:
        return streamed_tile(problem, stage)
    return _spread(problem, stage, TILES[stage](problem))


def _streamed_candidates(problem: ConvProblem, stage: str) -> list[Tile]:
    tile, columns = streamed_tile(problem, stage), power_of_two(_sides(problem, stage)[0])
    found = [tile._replace(columns=side) for side in (tile.columns // 2, 2 * tile.columns) if 32 <= side <= columns]
    found += [tile._replace(stages=stages) for stages in (max(2, tile.stages - 1), tile.stages + 1)]
    found += [tile._replace(programs_per_processor=count) for count in (2, 3, 4, 8, 16)]
    return [tile, *found, tile._replace(rows=2 * tile.rows, threads=256, registers=0)]


def candidates(problem: ConvProblem, stage: str) -> list[Tile]:
    """The rules' tile, then its neighbours, for each kernel that can serve."""
    tile = TILES[stage](problem)
    roomy = tile._replace(threads=256, registers=0)
    found = [
        roomy._replace(rows=2 * tile.rows),
        roomy._replace(columns=2 * tile.columns),
        tile._replace(rows=tile.rows // 2),
        tile._replace(columns=tile.columns // 2),
        tile._replace(depth=2 * tile.depth),
        tile._replace(depth=tile.depth // 2),
        tile._replace(stages=tile.stages + 1),
        tile._replace(stages=max(2, tile.stages - 1)),
        tile._replace(threads=384 - tile.threads, registers=0),
    ]
    if stage == "weight_gradient" or (stage == "forward" and problem.moments):
        share = tile.programs_per_processor
        found += [tile._replace(programs_per_processor=count) for count in (max(1, share // 2), 2 * share)]
    if stage != "weight_gradient":
        found.append(tile._replace(transposed=not tile.transposed))

    seen, filters = geometry(problem), problem.weight[0]
    rows, columns, depth = {
        "forward": (256, filters, seen.depth),
        "data_gradient": (256, problem.input[1], filters),
        "weight_gradient": (filters, math.prod(seen.taps) * seen.depth, 256),
    }[stage]

    def is_sensible(other: Tile) -> bool:
        """No side is mostly idle, and the accumulator and the operands in flight fit."""
        sides = zip(other[:3], tile[:3], (rows, columns, depth), strict=True)
        return (
            all(16 <= side <= max(usual, min(power_of_two(most), 256)) for side, usual, most in sides)
            and other.rows * other.columns <= 128 * other.threads
            and other.stages * _stage_bytes(problem, other) <= problem.device.shared_bytes
        )

    streamed = _streamed_candidates(problem, stage) if streams(problem, stage) else []
    return list(dict.fromkeys([usual_tile(problem, stage), *streamed, tile, *filter(is_sensible, found)]))
