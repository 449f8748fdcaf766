"""Plans for a norm whose tail ends in a max-pool, and for a max-pool by itself."""

import math
from typing import Any

import torch

from convweld.ops.common.rows import tiling
from convweld.ops.common.sizes import ceil_div, in_three_axes, volume_dividers
from convweld.ops.norm.configs import Tile
from convweld.ops.norm.launch import over_rows
from convweld.ops.norm.problem import NormProblem
from convweld.ops.pool.kernels.after_norm import norm_pool, norm_pool_input_gradient
from convweld.ops.pool.kernels.alone import max_pool, max_pool_input_gradient
from convweld.ops.pool.problem import MaxPool
from convweld.ops.resample.problem import WindowProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form
from convweld.runtime.steps import Plan, Step

_POOLING = Tile(512, 64)
_UNPOOLING = Tile(256, 32)


def _geometry(pool: MaxPool, shape: Any, grid: Any) -> dict[str, Any]:
    """For a kernel that pools a map of this shape, and whose rows are the pixels of a grid with those sides."""
    names = ("depth", "height", "width", "out_depth", "out_height", "out_width")
    sides = (*in_three_axes(shape[2:]), *in_three_axes(pool.output(shape)[2:]))
    size, stride, padding = in_three_axes(pool.size), in_three_axes(pool.stride), in_three_axes(pool.padding, 0)
    window = {"SIZE": size, "STRIDE": stride, "PADDING": padding, "HAS_DEPTH": size[0] > 1 or stride[0] > 1}
    return dict(zip(names, sides, strict=True)) | volume_dividers(*in_three_axes(grid)) | window


def _over_windows(kernel: Any, problem: NormProblem, tile: Tile, grid: Any) -> Launch:
    assert problem.tail.pool
    rows = problem.shape[0] * math.prod(grid)
    return over_rows(kernel, problem, rows, tile, **_geometry(problem.tail.pool, problem.shape, grid))


def forward(problem: NormProblem) -> Plan:
    buffers = {"out": map_form(problem.output, problem.out_dtype, problem.pitch)}
    if problem.differentiable:
        buffers["winners"] = map_form(problem.output, torch.uint8)
        buffers["winning_y"] = map_form(problem.output, problem.dtype)
    launch = _over_windows(norm_pool, problem, _POOLING, problem.output[2:])
    reads, writes = ("y", "statistics"), ("winners", "winning_y", "out")
    return Plan("norm_pool", reads, writes, buffers, (Step(launch, reads + writes),))


def input_gradient(problem: NormProblem) -> Plan:
    assert problem.tail.pool
    axes = zip(problem.shape[2:], problem.tail.pool.axes, strict=True)
    cells = [ceil_div(side + padding, stride) for side, (_, stride, padding) in axes]
    launch = _over_windows(norm_pool_input_gradient, problem, _UNPOOLING, cells)
    reads, buffers = ("gradient", "y", "statistics", "winners", "terms"), {"dy": problem.y_gradient}
    return Plan("norm_pool_input_gradient", reads, ("dy",), buffers, (Step(launch, (*reads, "dy")),))


def _alone(kernel: Any, problem: WindowProblem[MaxPool], shape: Any, taps: int, **pitches: int) -> Launch:
    """Bind a kernel that writes a map of this shape, and whose taps go in equal rounds of at most nine."""
    tiles = tiling(problem.device, shape, 1024, problem.x, problem.z, problem.out)
    return Launch(
        kernel, problem.device, tiles.grid, **tiles.arguments, **_geometry(problem.settings, problem.input, shape[2:]),
        x_pitch=problem.x.pitch, out_pitch=problem.out.pitch, **pitches,
        TAPS=ceil_div(taps, ceil_div(taps, 9)), num_stages=1,
    )  # fmt: skip


def forward_alone(problem: WindowProblem[MaxPool]) -> Plan:
    """It writes the winners if it is given a destination for them."""
    launch = _alone(max_pool, problem, problem.output, math.prod(problem.settings.size))
    buffers = {"out": map_form(problem.output, problem.dtype, problem.out.pitch)}
    return Plan("max_pool", ("x",), ("winners", "out"), buffers, (Step(launch, ("x", "winners", "out")),))


def input_gradient_alone(problem: WindowProblem[MaxPool]) -> Plan:
    windows = math.prod(ceil_div(size, stride) for size, stride, _ in problem.settings.axes)
    z_pitch = problem.z.pitch if problem.z else 0
    launch = _alone(max_pool_input_gradient, problem, problem.input, windows, z_pitch=z_pitch)
    reads, buffers = ("x", "winners", "z"), {"out": map_form(problem.input, problem.dtype, problem.out.pitch)}
    return Plan("max_pool_input_gradient", reads, ("out",), buffers, (Step(launch, (*reads, "out")),))
