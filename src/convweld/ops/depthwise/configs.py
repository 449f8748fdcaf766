"""Pure rules: which family of kernels serves a problem, and with what tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block, power_of_two
from convweld.ops.depthwise.problem import Axis, DepthwiseProblem, Filtering
from convweld.runtime.device import Device

MOST_PARTS = 1024  # of moments or of a weight gradient, so that adding them up stays quick
NARROW = 2**30  # counts below this leave room for a tile's overhang in 32 bits


def family(problem: DepthwiseProblem) -> str:
    """Which of "sliding", "banded", "blocked" and "general" runs every pass of the problem."""
    if problem.forward.depth is not None:
        return "blocked" if _fits_blocks(problem) else "general"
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


def _fits_blocks(problem: DepthwiseProblem) -> bool:
    """A plane of the filter has to fit in registers. The depth axis is a loop, and may be anything."""
    rows, columns = problem.forward.rows, problem.forward.columns
    voxels = [shape[0] * math.prod(shape[2:]) for shape in (problem.input, problem.output)]
    narrow = max(*voxels, math.prod(problem.weight)) < NARROW and problem.weight[0] < 2**20
    small = rows.taps * columns.taps <= 121 and _slides(rows) and _slides(columns)
    return narrow and small and problem.multiplier == 1 and not problem.pitch


def _slides(axis: Axis) -> bool:
    return axis.down <= 2 and 1 in (axis.down, axis.dilation) and axis.taps <= 32


# By a float16 NCHW filter's taps: the widest image on which cuDNN is faster at any batch size. Measured on Hopper.
_VENDORS_WIDEST: dict[tuple[int, ...], int] = {(3, 3): 20, (5, 5): 10}
_FEWEST_PIXELS = 20_000  # in NCHW a program keeps to one channel, and fewer pixels there leave its lanes idle


def vendor_advantages(problem: DepthwiseProblem) -> list[str]:
    if problem.device.kind == "hip":
        return ["the Triton depthwise kernels have not been measured on ROCm"]
    widest = _VENDORS_WIDEST.get(problem.weight[2:])
    if widest is None:
        return []
    batch, channels, height, width = problem.input
    # Only these reach cuDNN's kernels for NCHW. PyTorch runs the others on its own, which are slower than ours.
    plain = problem.stride == problem.dilation == (1, 1) and problem.multiplier == 1 and channels >= 32 and width >= 7
    if not plain or problem.dtype != torch.float16 or problem.channels_last:
        return []
    is_small = width <= widest or batch * height * width < _FEWEST_PIXELS
    return ["the vendor is faster on small float16 maps in NCHW"] if is_small else []


def slots(taps: int) -> int:
    """How many partial sums a channel has: its taps and its bias, in eights."""
    return ceil_div(taps + 1, 8) * 8


class StripChoice(NamedTuple):
    width: int  # steps of the column axis in a strip
    vector: int  # channels a thread
    steps: int  # steps of rows on their way into registers
    registers: int  # a thread's limit, which sets how many programs share a processor
    prefetch: int = 0  # how many steps ahead the L2 cache is asked for rows; 0 for never


@dataclass(frozen=True)
class Strip:
    """The compile-time shape of a sliding kernel's work."""

    width: int  # output columns
    first: int  # the strip loads `loads` columns of its window, from this one on
    loads: int
    lanes: int
    channels: int  # in one program
    pack: int  # channels in one loaded word
    steps: int
    prefetch: int
    channels_last: bool
    pitch: int  # every channel if they are last, so that the next column lies at a constant offset; else 0
    flat: bool  # lanes need not share their channels, so none is idle


THREADS = 128

# For square 16-bit kernels in channels-last, by (taps, stride) and pass: the choice for wide images, then for those of
# at most 14 outputs a row, where a walk is too short for fetching far ahead. Measured on Hopper.
_STRIPS = {
    (3, 1): {
        "forward": (StripChoice(7, 2, 2, 128),) * 2,
        "data_gradient": (StripChoice(7, 2, 2, 128),) * 2,
        "weight_gradient": (StripChoice(7, 2, 2, 168),) * 2,
    },
    (3, 2): {
        "forward": (StripChoice(7, 2, 1, 168),) * 2,
        "data_gradient": (StripChoice(4, 2, 2, 128),) * 2,
        "weight_gradient": (StripChoice(7, 2, 1, 168),) * 2,
    },
    (5, 1): {
        "forward": (StripChoice(7, 2, 1, 255, 3), StripChoice(7, 2, 1, 168)),
        "data_gradient": (StripChoice(7, 2, 2, 255), StripChoice(7, 2, 1, 168)),
        "weight_gradient": (StripChoice(7, 2, 1, 255, 3), StripChoice(7, 2, 1, 168)),
    },
    (5, 2): {
        "forward": (StripChoice(4, 2, 1, 168, 3), StripChoice(7, 2, 1, 255)),
        "data_gradient": (StripChoice(4, 2, 1, 168, 3), StripChoice(7, 2, 1, 255)),
        "weight_gradient": (StripChoice(7, 2, 1, 255),) * 2,
    },
    (7, 1): {
        "forward": (StripChoice(4, 2, 1, 255, 3), StripChoice(7, 1, 1, 168)),
        "data_gradient": (StripChoice(4, 2, 1, 255, 3), StripChoice(7, 1, 1, 168)),
        "weight_gradient": (StripChoice(4, 2, 1, 255), StripChoice(7, 1, 1, 168)),
    },
}


def joins_gradients(problem: DepthwiseProblem) -> bool:
    """Whether one kernel makes both gradients. With more taps, multiply-adds set the speed, and registers run out."""
    small = problem.weight[2:] == (3, 3) and problem.dilation == (1, 1) and problem.stride in ((1, 1), (2, 2))
    packed = problem.channels_last and problem.dtype.itemsize == 2 and problem.input[1] % 2 == 0
    return small and packed and not problem.accumulates and family(problem) == "sliding"


def choose_strip(problem: DepthwiseProblem, filtering: Filtering, stage: str) -> StripChoice:
    rows, columns = filtering.rows, filtering.columns
    stride = problem.stride[1]
    if stage == "gradients":
        return StripChoice(7, 2, 2, 255) if stride == 1 else StripChoice(2, 2, 2, 168)
    if not problem.channels_last:
        # Neighbouring threads are a strip apart, so wide strips scatter the stores. The weight gradient has none.
        width = (4 if stage == "weight_gradient" or columns.taps > 7 else 2) // stride
        if columns.dilation > 1 and columns.taps <= 5 and rows.taps <= 5:  # walks are short, so fetch little ahead
            return StripChoice(2, 1, 1, 255)
        width = 1 if columns.dilation > 1 or rows.taps > 16 else width
        return StripChoice(width, 1, 2 if problem.taps > 9 or width > 1 else 4, 255)

    vector = min(alignment(problem.input[1]), 2)
    outputs = ceil_div(ceil_div(filtering.target[3], columns.dilation), columns.up)
    square = rows.taps == columns.taps and problem.stride[0] == stride
    if square and problem.dtype.itemsize == 2 and vector == 2 and (measured := _STRIPS.get((columns.taps, stride))):
        choice = measured[stage][outputs <= 14]
        # A strip of 4 has more halo than one of 7, but may fit a narrow image better.
        if choice.width == 7 and outputs <= 48 and ceil_div(outputs, 4) * 4.6 < ceil_div(outputs, 7) * 7:
            return choice._replace(width=min(4, power_of_two(outputs)))
        return choice

    steps = 2 if problem.taps <= 9 else 1

    def registers(width: int) -> int:
        """About how many a thread needs: for the filter, the open rows, the row in hand and the rows on their way."""
        loads = columns.reach(width * columns.up) * rows.down
        held = problem.taps + rows.depth * rows.up * width * columns.up + loads
        return vector * held + steps * loads * ceil_div(vector * problem.dtype.itemsize, 4) + 32

    width = min(next((width for width in (4 // stride, 2) if registers(width) <= 224), 1), power_of_two(outputs))
    needed = registers(width) + 32 * (stage == "weight_gradient")
    return StripChoice(width, vector, steps, next((limit for limit in (128, 168) if needed <= limit), 255))


def strip_candidates(usual: StripChoice) -> list[StripChoice]:
    """The rules' choice, then its neighbours. Few, since each takes seconds to compile."""
    found = [usual._replace(width=width) for width in (2, 4, 7) if usual.width // 2 <= width <= 2 * usual.width]
    found += [usual._replace(steps=3 - usual.steps), usual._replace(prefetch=0 if usual.prefetch else 3)]
    found += [usual._replace(registers=limit) for limit in (128, 168, 255) if abs(limit - usual.registers) < 100]
    return list(dict.fromkeys([usual, *found]))


def _sums_lanes(problem: DepthwiseProblem, stage: str) -> bool:
    return stage in ("weight_gradient", "gradients") or (stage == "forward" and problem.moments)


def channel_block(problem: DepthwiseProblem, vector: int, flat: bool) -> int:
    """The channels of a lane, with `vector` of them to a thread."""
    channels = problem.input[1]
    if not problem.channels_last:
        return 1
    if flat:
        return math.gcd(channels, 32)
    # 64 channels, unless they would leave more threads idle than 32.
    return min(power_of_two(channels), 64 if vector == 2 and -channels % 64 < 32 else 32)


def strip(problem: DepthwiseProblem, filtering: Filtering, choice: StripChoice, stage: str) -> Strip:
    columns, channels = filtering.columns, problem.input[1]
    width, first = choice.width * columns.up, 0
    last = columns.reach(width)
    spanned = choice.width * columns.down
    if columns.dilation == 1 and filtering.target[3] <= width and filtering.source[3] <= spanned:
        # One strip spans the image, so its padding is known while compiling, and costs nothing.
        if max(columns.lead, 0) < min(last, columns.lead + spanned):
            first, last = max(columns.lead, 0), min(last, columns.lead + spanned)

    flat = problem.channels_last and channels % 64 != 0 and not _sums_lanes(problem, stage)
    block = channel_block(problem, choice.vector, flat)
    undilated = columns.dilation == filtering.rows.dilation == 1
    return Strip(
        width=width,
        first=first,
        loads=last - first,
        lanes=THREADS * choice.vector // block,
        channels=block,
        pack=2 if problem.dtype.itemsize == 2 and choice.vector == 2 else 1,
        steps=choice.steps,
        prefetch=choice.prefetch if problem.device.kind == "cuda" and undilated else 0,
        channels_last=problem.channels_last,
        pitch=channels if problem.channels_last else 0,
        flat=flat,
    )


class Walk(NamedTuple):
    """How a sliding kernel's work is shared among programs."""

    strips: int  # lanes an image
    segments: int
    segment_steps: int
    items: int
    parts: int  # programs a block of channels


def walk(problem: DepthwiseProblem, filtering: Filtering, choice: StripChoice, tile: Strip, stage: str) -> Walk:
    rows, columns = filtering.rows, filtering.columns
    images, channels, height, width = filtering.target
    strips = min(columns.dilation, width) * ceil_div(ceil_div(width, columns.dilation), tile.width)
    steps = ceil_div(ceil_div(height, rows.dilation), rows.up)
    of_weight = stage == "weight_gradient"
    if of_weight:
        inside = ceil_div(ceil_div(filtering.source[2] + rows.lead, rows.dilation), rows.down)
        steps = max(max(steps, inside) - min(rows.lead // rows.dilation // rows.down, rows.depth - 1), 1)
    uncut = ceil_div(images * strips, tile.lanes) * rows.dilation
    each_processor = 65536 // (THREADS * (choice.registers if problem.channels_last else 64))
    if not problem.device.is_gpu:
        each_processor = 1
    resident = max(1, problem.device.processors * each_processor // ceil_div(channels, tile.channels))
    # A program that ends by summing many taps over its lanes should last; the others may come and go.
    lasting = (of_weight or stage == "gradients") and problem.channels_last
    most_parts = min(resident if lasting else 2**30 // channels, MOST_PARTS if _sums_lanes(problem, stage) else 2**20)

    def cost(count: int) -> float:
        """The steps that the GPU takes in turn, with each image cut into this many segments."""
        length = ceil_div(ceil_div(steps, count), tile.steps) * tile.steps + 1
        length += 0 if count == 1 else 1 if of_weight else rows.depth - 1
        waves = uncut * count / resident
        return length * (math.ceil(waves) if lasting or waves <= 1 else waves + 0.5)

    # A strided 3×3 data gradient is mostly writes, which go faster in short walks.
    fewest = (
        min(ceil_div(steps, 14), 64)
        if rows.up > 1 and problem.taps <= 9 and problem.channels_last and not lasting
        else 1
    )
    segment_steps = ceil_div(steps, min(range(fewest, min(steps, 64) + 1), key=cost))
    segments = ceil_div(steps, segment_steps)
    items = uncut * segments
    return Walk(strips, segments, segment_steps, items, ceil_div(items, ceil_div(items, most_parts)))


class Window(NamedTuple):
    """The input columns that a banded kernel's tile of output columns reads."""

    start: int
    chunks: int
    block_in: int
    block_out: int


def pitch(width: int) -> int:
    """The row length of the planes that the banded kernels read, whose loads need 8 aligned bytes."""
    return width if width % 4 == 0 else ceil_div(width, 8) * 8


def window(filtering: Filtering) -> Window:
    columns, width = filtering.columns, filtering.target[3]
    if width <= 64:
        block_out = max(16, 8 * columns.up, power_of_two(width))
    else:
        block_out = fitting_block(width, 32, 64)
    start = -ceil_div(columns.pad, columns.up * 8) * 8
    end = ((block_out - 1) * columns.down + (columns.taps - 1) * columns.dilation - columns.pad) // columns.up + 1
    if width <= block_out:  # one tile, which need not cover the padding
        start, end = max(start, 0), min(end, power_of_two(filtering.source[3]))
    block_in = fitting_block(max(end - start, 1), 16, 64)
    return Window(start, ceil_div(max(end - start, 1), block_in), block_in, block_out)


def pipeline_stages(device: Device) -> int:
    return 3 if device.shared_bytes > 80 * 1024 else 2


def general_block(problem: DepthwiseProblem, channels: int) -> tuple[int, int]:
    """Pixels and channels in a general kernel's tile."""
    block = fitting_block(channels, min(8, power_of_two(channels)), 64) if problem.channels_last else 1
    return 512 // block, block
