"""Pure rules: which family of kernels serves a problem, and with what tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block, power_of_two
from convweld.ops.depthwise.problem import Axis, DepthwiseProblem, Filtering

MOST_PARTS = 1024  # of moments or of a weight gradient, so that adding them up stays quick
NARROW = 2**30  # counts below this leave room for a tile's overhang in 32 bits


def family(problem: DepthwiseProblem) -> str:
    """ "sliding", "banded" or "general". All passes of a problem use the same one."""
    images, filters, height, width = problem.output
    planes = (math.prod(problem.input[2:]), height * width)
    if max(planes) >= NARROW or filters >= 2**20:
        return "general"
    axes = (problem.forward.rows, problem.forward.columns)
    if problem.taps <= 49 and problem.multiplier == 1 and all(map(_slides, axes)):
        return "sliding" if images * max(problem.input[3], width) < NARROW else "general"
    dense = all(axis.down in (1, 2, 4) and axis.dilation <= 4 for axis in axes)
    if problem.taps > 49 and problem.dtype.itemsize == 2 and dense:
        return "banded" if images * max(problem.input[2], height) < NARROW else "general"
    return "general"


def _slides(axis: Axis) -> bool:
    return axis.down <= 2 and 1 in (axis.down, axis.dilation) and axis.taps <= 32


def slots(taps: int) -> int:
    """How many partial sums a channel has: its taps and its bias, in eights."""
    return ceil_div(taps + 1, 8) * 8


class StripChoice(NamedTuple):
    width: int  # steps of the column axis in a strip
    vector: int  # channels a thread
    channels: int  # channels a program
    threads: int
    steps: int  # steps of rows fetched ahead
    fixed: bool = False
    registers: int = 0
    unroll: int = 0
    flat: bool = False


@dataclass(frozen=True)
class Strip:
    """The compile-time shape of a sliding kernel's work."""

    width: int  # output columns
    first: int  # the strip loads `loads` columns of its window, from this one on
    loads: int
    lanes: int
    channels: int
    vector: int
    pack: int  # channels in one loaded word
    steps: int
    channels_last: bool
    fixed: int
    unroll: int
    flat: bool


def strip(problem: DepthwiseProblem, filtering: Filtering, choice: StripChoice) -> Strip:
    columns = filtering.columns
    width, first = choice.width * columns.up, 0
    last = columns.reach(width)
    spanned = choice.width * columns.down
    if columns.dilation == 1 and filtering.target[3] <= width and filtering.source[3] <= spanned:
        # One strip spans the image, so its padding is known while compiling, and costs nothing.
        if max(columns.lead, 0) < min(last, columns.lead + spanned):
            first, last = max(columns.lead, 0), min(last, columns.lead + spanned)
    return Strip(
        width=width,
        first=first,
        loads=last - first,
        lanes=choice.threads * choice.vector // choice.channels,
        channels=choice.channels,
        vector=choice.vector,
        pack=2 if problem.dtype.itemsize == 2 and choice.vector > 1 else 1,
        steps=choice.steps,
        unroll=choice.unroll or choice.steps,
        flat=choice.flat,
        channels_last=problem.channels_last,
        fixed=problem.input[1] if choice.fixed else 0,
    )


def choose_strip(problem: DepthwiseProblem, stage: str) -> StripChoice:
    channels = problem.input[1]
    if not problem.channels_last:
        return StripChoice(1, 1, 1, 128, 2)
    vector = min(alignment(channels), 2)
    return StripChoice(4 if problem.taps <= 25 else 2, vector, fitting_block(channels, 8, 64), 128, 1)


class Walk(NamedTuple):
    """How a sliding kernel's work is shared among programs."""

    strips: int  # lanes an image
    segments: int
    segment_steps: int
    items: int
    parts: int  # programs a block of channels


def walk(
    problem: DepthwiseProblem, filtering: Filtering, tile: Strip, stage: str, segments: int = 0, most: int = 0
) -> Walk:
    rows, columns = filtering.rows, filtering.columns
    images, channels, height, width = filtering.target
    strips = min(columns.dilation, width) if width <= columns.dilation else columns.dilation
    strips *= ceil_div(ceil_div(width, columns.dilation), tile.width)
    steps = ceil_div(ceil_div(height, rows.dilation), rows.up)
    if stage == "weight_gradient":
        inside = ceil_div(ceil_div(filtering.source[2] + rows.lead, rows.dilation), rows.down)
        steps = max(max(steps, inside) - min(rows.lead // rows.dilation // rows.down, rows.depth - 1), 1)
    whole = ceil_div(images * strips, tile.lanes) * rows.dilation
    resident = ceil_div(problem.device.processors * 4, ceil_div(channels, tile.channels))
    segments = segments or max(1, min(resident // whole, steps // (2 * rows.depth)))
    segment_steps = ceil_div(steps, segments)
    segments = ceil_div(steps, segment_steps)
    items = whole * segments
    most = most or min(MOST_PARTS, resident if stage == "weight_gradient" else 8 * resident)
    return Walk(strips, segments, segment_steps, items, ceil_div(items, ceil_div(items, most)))


class Window(NamedTuple):
    """The input columns that a banded kernel's tile of output columns reads."""

    start: int
    chunks: int
    block_in: int
    block_out: int


def pitch(width: int) -> int:
    """The row length of the planes that the banded kernels read, whose loads need 8 aligned bytes."""
    return width if width % 4 == 0 else ceil_div(width, 8) * 8


def window(filtering: Filtering, widest: int = 64) -> Window:
    columns, width = filtering.columns, filtering.target[3]
    if width <= widest:
        block_out = max(16, 8 * columns.up, power_of_two(width))
    else:
        block_out = max(32, fitting_block(width, 32, widest))
    start = -ceil_div(columns.pad, columns.up * 8) * 8
    end = ((block_out - 1) * columns.down + (columns.taps - 1) * columns.dilation - columns.pad) // columns.up + 1
    if width <= block_out:  # one tile, which need not cover the padding
        start, end = max(start, 0), min(end, power_of_two(filtering.source[3]))
    block_in = fitting_block(max(end - start, 1), 16, 64)
    return Window(start, ceil_div(max(end - start, 1), block_in), block_in, block_out)


class Product(NamedTuple):
    """The rest of a banded kernel's launch."""

    lines: int
    threads: int
    stages: int
    tap_rows: int = 1


def choose_product(problem: DepthwiseProblem, span: Window, stage: str) -> Product:
    if stage == "weight_gradient":
        return Product(64, 128, 3 if problem.device.kind != "hip" else 2, 128 // span.block_in)
    return Product(128, 128, 3 if problem.device.kind != "hip" else 2)


def general_block(problem: DepthwiseProblem, channels: int) -> tuple[int, int]:
    """Pixels and channels in a general kernel's tile."""
    block = fitting_block(channels, min(8, power_of_two(channels)), 64) if problem.channels_last else 1
    return 512 // block, block
