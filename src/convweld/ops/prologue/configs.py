"""Pure rules: where a layer can take a prologue, where that pays, and its tile shapes."""

from typing import NamedTuple

from convweld.ops.common.sizes import ceil_div
from convweld.ops.conv import configs as conv_configs
from convweld.ops.conv.geometry import is_pointwise
from convweld.ops.norm.problem import Tail
from convweld.ops.prologue.problem import PrologueProblem

MOST_FILTERS = 128  # a program holds them all
ALIGNMENT = 8  # of channels and filters, for wide loads
_MOST_SAMPLE_CUTS = 32  # the gate's kernels add a sample's sums one after another


class Tile(NamedTuple):
    rows: int
    channels: int
    threads: int
    stages: int
    programs_per_processor: int
    transposed: bool = False  # forward's product, as in the general kernel


class Shares(NamedTuple):
    cuts: int  # into which each segment's rows are cut
    pieces: int  # of all segments
    programs: int  # for each tile of channels


def pays(problem: PrologueProblem) -> bool:
    """It spares six passes over the input, and reads the output's gradient more often."""
    spills_from_l2 = problem.norm.rows * problem.channels * problem.dtype.itemsize >= problem.device.l2_bytes // 2
    return problem.channels >= problem.filters and spills_from_l2


def refusals(problem: PrologueProblem) -> list[str]:
    norm, conv = problem.norm, problem.conv
    reasons = conv_configs.refusals(conv)
    if not is_pointwise(conv) or problem.filters > MOST_FILTERS:
        reasons.append(f"not a 1×1 convolution at stride 1 with at most {MOST_FILTERS} filters")
    if problem.channels % ALIGNMENT or problem.filters % ALIGNMENT:
        reasons.append(f"channels or filters that are no multiple of {ALIGNMENT}")
    if norm.tail != Tail(norm.tail.act) or norm.tail.learns:
        reasons.append("more than a plain activation follows the norm")
    if norm.settings.by_sample or not norm.settings.batch_statistics:
        reasons.append("the statistics are not the batch's")
    if not norm.dtype == norm.out_dtype == conv.dtype:
        reasons.append("the maps have several dtypes")
    if not conv_configs.keeps_weights_shared(problem.device):
        reasons.append("the kernels are written for Hopper")
    return reasons or ([] if pays(problem) else ["too small to gain"])


def forward_tile(problem: PrologueProblem) -> Tile:
    """These three were measured on Hopper. A gate's pieces are whole samples, and even out only if they are many."""
    if problem.channels <= 32 and problem.filters <= 16:
        return Tile(32, 32, 32, 4, 16) if problem.gate else Tile(128, 32, 128, 4, 3)
    if problem.filters <= 32:
        return Tile(128, 32, 128, 4, 12 if problem.gate else 3, transposed=True)
    if problem.filters <= 64 and problem.channels < 128:
        return Tile(128, 32, 128, 4, 2, transposed=True)
    return Tile(64, 64, 128, 4, 2, transposed=True)


def weight_gradient_tile(problem: PrologueProblem) -> Tile:
    """It is bound by arithmetic, so idle channels count."""
    if problem.filters <= 32 and problem.channels % 64:
        return Tile(64, 32, 64, 3, 16) if problem.gate else Tile(32, 32, 64, 4, 10 if problem.filters <= 16 else 6)
    if problem.gate and problem.filters > 96:  # more rows would spill registers
        return Tile(32, 64, 128, 4, 2)
    return Tile(64, 64, 128, 3, 2)


def data_gradient_tile(problem: PrologueProblem) -> Tile:
    if problem.channels <= 32:
        return Tile(32, 32, 64, 4, 40 if problem.gate else 10)
    is_light = problem.filters <= 64 and problem.channels % 64 == 0
    return Tile(32, 64, 128, 4, 16 if problem.gate else 4 if is_light else 3)


def shares(problem: PrologueProblem, tile: Tile, channel_tiles: int) -> Shares:
    programs = max(1, tile.programs_per_processor * problem.device.processors // channel_tiles)
    most = ceil_div(problem.norm.rows // problem.segments, tile.rows)
    cuts = max(1, min(programs // problem.segments, most, _MOST_SAMPLE_CUTS if problem.gate else most))
    pieces = problem.segments * cuts
    return Shares(cuts, pieces, ceil_div(pieces, ceil_div(pieces, programs)))
