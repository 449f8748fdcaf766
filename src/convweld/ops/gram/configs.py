"""Pure rules: where the Gram form is possible, where it pays, and its tile shapes."""

import torch

from convweld.ops.common.sizes import fitting_block, power_of_two
from convweld.ops.conv import configs as conv_configs
from convweld.ops.conv.configs import Tile, fitted
from convweld.ops.conv.geometry import is_pointwise
from convweld.ops.gram.problem import GramProblem

MOST_CHANNELS = 256  # the small kernels hold a whole row of the weight, or column of a C×C matrix, in registers


def pays(problem: GramProblem) -> bool:
    """It spares five passes over the output and adds C×C work and two passes over the input."""
    rows, filters, channels = problem.norm.rows, problem.filters, problem.channels
    spills_from_l2 = rows * filters * problem.dtype.itemsize >= problem.device.l2_bytes // 2
    return filters >= (3 if problem.is_smooth else 2) * channels and rows >= 192 * channels and spills_from_l2


def _fits_thin_kernels(problem: GramProblem) -> bool:
    return conv_configs.streams(problem.conv, "forward") and problem.channels <= 128


def _can_be_remade(problem: GramProblem) -> bool:
    """Whether one kernel can make the activation's input again, beside the weight's gradient."""
    return _fits_thin_kernels(problem) and not (problem.norm.tail.residual or problem.norm.tail.learns)


def refusals(problem: GramProblem) -> list[str]:
    tail, reasons = problem.norm.tail, conv_configs.refusals(problem.conv)
    if not is_pointwise(problem.conv) or problem.channels > MOST_CHANNELS:
        reasons.append(f"not a 1×1 convolution at stride 1 from at most {MOST_CHANNELS} channels")
    if tail.act.name != "none" or tail.scaled or tail.pool or (problem.is_smooth and not _can_be_remade(problem)):
        reasons.append("backward needs more than a mask")
    if problem.norm.out_dtype != problem.dtype or tail.residual not in (None, problem.dtype):
        reasons.append("the output or the residual has another dtype")
    return reasons or ([] if pays(problem) else ["too small or too narrow to gain"])


def pairs(main: GramProblem, shortcut: GramProblem) -> bool:
    """Whether one kernel can hold both layers' weights, which a shortcut needs to take this form too."""
    return main.channels == shortcut.channels <= 128 and conv_configs.streams(main.conv, "forward")


def gram_tile(problem: GramProblem) -> Tile:
    side = max(16, min(power_of_two(problem.channels), 128))
    if side == 128:
        return fitted(problem.conv, Tile(side, side, 64, 256, 4, 1))
    return fitted(problem.conv, Tile(side, side, 128, 128, 3, 2) if side == 64 else Tile(side, side, 256, 128, 2, 4))


def smooth_tile(problem: GramProblem) -> Tile:
    """Rows are filters, columns a chunk of channels, and the depth is pixels."""
    chunk = fitting_block(problem.channels, 16, 128)
    if problem.channels > 64:
        return Tile(64, chunk, 32, 128, 4, 3)
    return Tile(64, chunk, 64, 128, 3, 16) if problem.channels <= 16 else Tile(64, chunk, 64, 128, 3, 3, registers=168)


def data_gradient_tile(problem: GramProblem) -> Tile:
    columns = fitting_block(problem.channels, 16, 128)
    depth, stages = (32, 4) if problem.channels <= 32 else (64, 3)
    if 16 < problem.channels < 32:  # a third faster, on Hopper
        depth, stages = 16, 6
    if problem.channels == MOST_CHANNELS and problem.dtype == torch.bfloat16:  # so that g is read once
        return fitted(problem.conv, Tile(128, MOST_CHANNELS, 64, 256, 4))
    # float16 has two loops, which need more registers. With 64 columns, shared memory limits the programs first.
    registers = 168 if problem.dtype == torch.float16 and columns == 64 else 128
    return fitted(problem.conv, Tile(128, columns, depth, 256 if columns == 128 else 128, stages, registers=registers))
