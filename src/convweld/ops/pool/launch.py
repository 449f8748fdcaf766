"""Plans for a norm whose tail ends in a max-pool."""

from typing import Any

import torch

from convweld.ops.common.sizes import ceil_div, grid_dividers
from convweld.ops.norm.configs import Tile
from convweld.ops.norm.launch import over_rows
from convweld.ops.norm.problem import NormProblem
from convweld.ops.pool import kernels
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form
from convweld.runtime.steps import Plan, Step

_POOLING = Tile(512, 64)
_UNPOOLING = Tile(256, 32)


def _over_windows(kernel: Any, problem: NormProblem, tile: Tile, height: int, width: int) -> Launch:
    """Bind a kernel whose rows are the pixels of a height × width grid."""
    assert problem.tail.pool
    size, stride, padding = problem.tail.pool
    return over_rows(
        kernel, problem, problem.shape[0] * height * width, tile,
        height=problem.shape[2], width=problem.shape[3], out_height=problem.output[2], out_width=problem.output[3],
        **grid_dividers(height, width), SIZE=size, STRIDE=stride, PADDING=padding,
    )  # fmt: skip


def forward(problem: NormProblem) -> Plan:
    buffers = {"out": map_form(problem.output, problem.out_dtype, problem.pitch)}
    if problem.differentiable:
        buffers["winners"] = map_form(problem.output, torch.uint8)
        buffers["winning_y"] = map_form(problem.output, problem.dtype)
    launch = _over_windows(kernels.norm_pool, problem, _POOLING, *problem.output[2:])
    reads, writes = ("y", "statistics"), ("winners", "winning_y", "out")
    return Plan("norm_pool", reads, writes, buffers, (Step(launch, reads + writes),))


def input_gradient(problem: NormProblem) -> Plan:
    assert problem.tail.pool
    _, strides, paddings = problem.tail.pool
    cells = (ceil_div(problem.shape[2 + axis] + paddings[axis], strides[axis]) for axis in (0, 1))
    launch = _over_windows(kernels.norm_pool_input_gradient, problem, _UNPOOLING, *cells)
    reads, buffers = ("gradient", "y", "statistics", "winners", "terms"), {"dy": problem.y_gradient}
    return Plan("norm_pool_input_gradient", reads, ("dy",), buffers, (Step(launch, (*reads, "dy")),))
