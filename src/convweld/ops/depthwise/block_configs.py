"""Pure rules: the tiles of the blocked kernels, which serve 3-D."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convweld.ops.common.sizes import ceil_div, power_of_two
from convweld.ops.depthwise.configs import MOST_PARTS, THREADS, channel_block
from convweld.ops.depthwise.problem import Axis, DepthwiseProblem, Filtering


class BlockChoice(NamedTuple):
    height: int  # outputs in a lane's block, rounded up to whole strides in a data gradient
    width: int
    registers: int  # a thread's limit, which sets how many programs share a processor
    ahead: int = 2  # input rows on their way into registers
    whole_filter: bool = False  # a program of the weight gradient takes every plane of taps, and not one


@dataclass(frozen=True)
class Block:
    """The compile-time shape of a blocked kernel's work."""

    height: int
    width: int
    rows: int  # of input, in a block's window
    first: int  # a row's loads start this many columns into the window: 0, or fewer, to start on a word
    loads: int  # words in a row of the window
    halo: int  # how many of them may lie left of the map
    ahead: int
    lanes: int
    channels: int  # in one lane
    pack: int  # channels in one word
    source_run: int  # columns in one word
    target_run: int
    channels_last: bool
    flat: bool  # lanes need not share their channels, so none is idle
    across_planes: bool  # neighbouring lanes lie in neighbouring planes, and else in one
    tap_planes: int  # of the filter, in one program
    overhangs: bool  # some block of a weight gradient reaches past the edge of dy


class Counts(NamedTuple):
    """The blocks along each axis of one image. In a data gradient, `planes` are those of one phase."""

    planes: int
    bands: int
    strips: int


class _Largest(NamedTuple):
    filtering: BlockChoice  # forward and the data gradient
    weight_gradient: BlockChoice


# By layout and by the most taps in a plane of the filter. Chosen by the registers that they compile to for Hopper.
_LARGEST = {
    "channels_last": {
        9: _Largest(BlockChoice(4, 8, 168), BlockChoice(2, 8, 255)),
        25: _Largest(BlockChoice(4, 8, 255), BlockChoice(4, 8, 255)),
        49: _Largest(BlockChoice(4, 8, 255), BlockChoice(4, 4, 255)),
        121: _Largest(BlockChoice(2, 4, 168), BlockChoice(2, 4, 255)),
    },
    # Neighbouring threads are a block's width apart, so blocks are one word wide.
    "nchw": {
        9: _Largest(BlockChoice(8, 4, 128), BlockChoice(8, 4, 168)),
        25: _Largest(BlockChoice(8, 4, 128), BlockChoice(8, 4, 168)),
        49: _Largest(BlockChoice(8, 4, 168), BlockChoice(8, 4, 168)),
        121: _Largest(BlockChoice(2, 4, 128), BlockChoice(2, 4, 255)),
    },
}


def _pack(problem: DepthwiseProblem) -> int:
    """Past 49 taps in a plane, the weight gradient has registers for only one channel."""
    paired = problem.channels_last and problem.dtype.itemsize == 2 and problem.input[1] % 2 == 0
    return 2 if paired and math.prod(problem.weight[3:]) <= 49 else 1


def _fitted(size: int, side: int, axis: Axis) -> int:
    """A block's side, or a smaller one that overhangs less. There are few answers, so that few kernels are compiled."""
    outputs = ceil_div(side, axis.dilation)
    if size == 8 and axis.up == 1 and outputs % 8 and outputs % 7 == 0:
        return 7
    size = min(size, power_of_two(outputs))
    while size > 2 and ceil_div(outputs, size) * size > 1.2 * ceil_div(outputs, size // 2) * (size // 2):
        size //= 2
    return size


def choose_block(problem: DepthwiseProblem, filtering: Filtering, stage: str) -> BlockChoice:
    rows, columns, of_weight = filtering.rows, filtering.columns, stage == "weight_gradient"
    largest = next(found for most, found in _LARGEST[problem.layout].items() if rows.taps * columns.taps <= most)
    choice = largest.weight_gradient if of_weight else largest.filtering
    height, width = choice.height, choice.width
    # A stride or a long row of taps widens the rows that wait in registers.
    if columns.down > 1 or columns.taps > 11:
        width //= 2
    if rows.down > 1:
        height = max(height // 2, 2)
    # A small map takes lower blocks, so that every processor has some.
    threads = math.prod(filtering.target) // (_pack(problem) * width)
    while height > 2 and problem.device.is_gpu and threads // height < 2 * THREADS * problem.device.processors:
        height //= 2
    return choice._replace(
        height=_fitted(height, filtering.target[3], rows),
        width=_fitted(width, filtering.target[4], columns),
        ahead=1 if columns.taps > 11 else choice.ahead,
        whole_filter=of_weight and problem.taps <= 27,
    )


def _run(problem: DepthwiseProblem, width: int, step: int) -> int:
    """The columns in a word of a map this wide, where neighbouring blocks are `step` apart."""
    adjacent = not problem.channels_last and problem.forward.columns.dilation == 1
    return math.gcd(4, width, step) if adjacent and problem.dtype.itemsize == 2 else 1


def block(problem: DepthwiseProblem, filtering: Filtering, choice: BlockChoice, stage: str) -> Block:
    rows, columns, of_weight = filtering.rows, filtering.columns, stage == "weight_gradient"
    height, width = ceil_div(choice.height, rows.up) * rows.up, ceil_div(choice.width, columns.up) * columns.up
    run = _run(problem, filtering.source[4], width * columns.down // columns.up)
    halo = ceil_div(columns.lead, run)
    first = columns.lead - halo * run
    channels, pack = problem.input[1], _pack(problem)
    flat = problem.channels_last and channels % 64 != 0 and not of_weight
    lane_channels = channel_block(problem, pack, flat)
    whole_filter = choice.whole_filter or not of_weight
    uneven = filtering.target[3] % (height * rows.dilation) or filtering.target[4] % (width * columns.dilation)
    return Block(
        height=height,
        width=width,
        rows=rows.reach(height),
        first=first,
        loads=ceil_div(columns.reach(width) - first, run),
        halo=halo,
        ahead=choice.ahead,
        lanes=THREADS * pack // lane_channels,
        channels=lane_channels,
        pack=pack,
        source_run=run,
        target_run=_run(problem, filtering.target[4], width),
        channels_last=problem.channels_last,
        flat=flat,
        across_planes=whole_filter and problem.weight[2] > 1,
        tap_planes=problem.weight[2] if whole_filter else 1,
        overhangs=of_weight and bool(uneven),
    )


def counts(filtering: Filtering, tile: Block) -> Counts:
    def along(side: int, size: int, axis: Axis) -> int:
        return min(axis.dilation, side) * ceil_div(ceil_div(side, axis.dilation), size)

    assert filtering.depth is not None
    depth, height, width = filtering.target[2:]
    bands, strips = along(height, tile.height, filtering.rows), along(width, tile.width, filtering.columns)
    return Counts(ceil_div(depth, filtering.depth.up), bands, strips)


def parts(problem: DepthwiseProblem, choice: BlockChoice, programs: int, items: int) -> int:
    """Among how many parts, of `programs` programs each, a weight gradient's items are shared."""
    resident = problem.device.processors * (65536 // (THREADS * choice.registers) if problem.device.is_gpu else 1)

    def cost(count: int) -> int:
        """The items that the GPU takes in turn. Summing a program's lanes counts as one."""
        return ceil_div(programs * count, resident) * (ceil_div(items, count) + 1)

    return min(range(1, min(items, MOST_PARTS) + 1), key=cost)
