"""Layer norm's plans."""

from typing import Any

from convweld.ops.common.rows import rows_of
from convweld.ops.common.sizes import alignment, ceil_div, power_of_two
from convweld.ops.layer_norm import kernels
from convweld.ops.layer_norm.problem import LayerNormProblem
from convweld.ops.norm.configs import Tile
from convweld.ops.norm.kernels.by_sample import norm_parameter_gradients
from convweld.ops.norm.launch import PARAMETER_GRADIENTS, over_parts
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import table_form
from convweld.runtime.steps import Length, Plan, Step

_OPERANDS = ("y", "conv_bias", "weight", "bias")


# One warp a program, so that a row's sums need no barrier. A tile has more elements, and more warps, if one row does.
FORWARD = Tile(512, 32, programs_per_processor=16, stages=4)
BACKWARD = Tile(512, 32, programs_per_processor=12, stages=3)


def _launch(kernel: Any, problem: LayerNormProblem, tile: Tile) -> Launch:
    rows, channels, device = rows_of(problem.shape), problem.shape[1], problem.device
    block_channels = max(power_of_two(channels), 16)
    block_rows, growth = max(tile.elements // block_channels, 1), max(block_channels // tile.elements, 1)
    programs = min(ceil_div(rows, block_rows), max(tile.programs_per_processor // growth, 1) * device.processors)
    stages = tile.stages if device.kind == "cuda" and block_channels <= 2048 else 1
    return Launch(
        kernel, device, (programs,), rows=rows, channels=channels, STAGES=stages, ACT=tuple(problem.act),
        ALIGN=alignment(channels), BLOCK_ROWS=block_rows, BLOCK_CHANNELS=block_channels,
        num_warps=device.warps(tile.threads * growth),
    )  # fmt: skip


def forward(problem: LayerNormProblem) -> Plan:
    """It is always given its output, and writes the statistics if it is given a destination for them."""
    reads, writes = (*_OPERANDS, "eps"), ("statistics", "out")
    step = Step(_launch(kernels.layer_norm_apply, problem, FORWARD), reads + writes)
    return Plan("layer_norm_apply", reads, writes, {}, (step,))


def input_gradient(problem: LayerNormProblem) -> Plan:
    """It writes each gradient for which it is given a destination."""
    reads, launch = ("gradient", *_OPERANDS, "statistics"), _launch(kernels.layer_norm_gradient, problem, BACKWARD)
    total = over_parts(
        norm_parameter_gradients, NormProblem(problem.device, problem.dtype, problem.shape, problem.dtype)
    )
    steps = Step(launch, (*reads, "dy", "shares")), Step(total, ("shares", *PARAMETER_GRADIENTS, Length("shares")))
    buffers = {"shares": table_form(launch.grid[0], 3, problem.shape[1])}
    return Plan("layer_norm_gradient", reads, ("dy", *PARAMETER_GRADIENTS), buffers, steps)
