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


# A tile has more elements, and more threads, if one row does.
FORWARD = Tile(2048, 128)
BACKWARD = Tile(1024, 128, programs_per_processor=4, stages=3)


def _launch(kernel: Any, problem: LayerNormProblem, tile: Tile, **arguments: Any) -> Launch:
    rows, channels = rows_of(problem.shape), problem.shape[1]
    block_channels = max(power_of_two(channels), 16)
    block_rows, growth = max(tile.elements // block_channels, 1), min(max(block_channels // tile.elements, 1), 4)
    resident = max(tile.programs_per_processor // growth, 1) * problem.device.processors
    programs = min(ceil_div(rows, block_rows), resident if tile.programs_per_processor else rows)
    return Launch(
        kernel, problem.device, (programs,), rows=rows, channels=channels, **arguments, ACT=tuple(problem.act),
        ALIGN=alignment(channels), BLOCK_ROWS=block_rows, BLOCK_CHANNELS=block_channels,
        num_warps=problem.device.warps(tile.threads * growth),
    )  # fmt: skip


def forward(problem: LayerNormProblem) -> Plan:
    """It is always given its output, and writes the statistics if it is given a destination for them."""
    reads, writes = (*_OPERANDS, "eps"), ("statistics", "out")
    step = Step(_launch(kernels.layer_norm_apply, problem, FORWARD), reads + writes)
    return Plan("layer_norm_apply", reads, writes, {}, (step,))


def input_gradient(problem: LayerNormProblem) -> Plan:
    """It writes each gradient for which it is given a destination."""
    reads, pipelined = (
        ("gradient", *_OPERANDS, "statistics"),
        problem.device.kind == "cuda" and problem.shape[1] <= 2048,
    )
    launch = _launch(kernels.layer_norm_gradient, problem, BACKWARD, STAGES=BACKWARD.stages if pipelined else 1)
    total = over_parts(
        norm_parameter_gradients, NormProblem(problem.device, problem.dtype, problem.shape, problem.dtype)
    )
    steps = Step(launch, (*reads, "dy", "shares")), Step(total, ("shares", *PARAMETER_GRADIENTS, Length("shares")))
    buffers = {"shares": table_form(launch.grid[0], 3, problem.shape[1])}
    return Plan("layer_norm_gradient", reads, ("dy", *PARAMETER_GRADIENTS), buffers, steps)
