"""The grouped kernels, bound to a problem. `ConvPasses` says how each pass is called."""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.sizes import ceil_div, grid_dividers
from convweld.ops.common.tensors import empty_nhwc
from convweld.ops.conv.launch import WeightGradientInParts
from convweld.ops.conv.problem import ConvProblem
from convweld.ops.grouped import configs, kernels
from convweld.runtime.launcher import Launch


def _arguments(problem: ConvProblem, tile: configs.Tile) -> dict[str, Any]:
    (_, channels, height, width), (_, _, out_height, out_width) = problem.input, problem.output
    return {
        "channels": channels, "height": height, "width": width, "out_height": out_height, "out_width": out_width,
        "top": problem.padding[0][0], "left": problem.padding[1][0],
        "GROUP": problem.weight[1], "BUNDLE": configs.bundle(problem, tile), "BLOCK": tile.lanes,
        "num_warps": problem.device.warps(tile.threads),
    }  # fmt: skip


def _bundles(problem: ConvProblem, tile: configs.Tile) -> int:
    return ceil_div(problem.input[1], configs.bundle(problem, tile))


def _sliding(problem: ConvProblem, tile: configs.Tile, forward: bool) -> Launch:
    given = _arguments(problem, tile)
    if not forward:
        given |= {"height": given["out_height"], "width": given["out_width"], "top": 2 - given["top"]}
        given |= {"out_height": problem.input[2], "out_width": problem.input[3], "left": 2 - given["left"]}
    places, lines = problem.input[0] * given["out_width"], given["out_height"]
    walks = _bundles(problem, tile) * ceil_div(places, tile.pixels)
    part_lines = configs.part_steps(problem, tile, walks, lines)
    return Launch(
        kernels.grouped_sliding, problem.device, (walks * ceil_div(lines, part_lines),), **given, places=places,
        part_lines=part_lines, FORWARD=forward, STRIDE=problem.stride[0], STAGES=tile.stages, BLOCK_PLACES=tile.pixels,
    )  # fmt: skip


class Forward:
    kernel = "grouped_sliding"

    def __init__(self, problem: ConvProblem) -> None:
        tile = configs.tile(problem, "forward")
        self._shape, self._launch = problem.output, _sliding(problem, tile, forward=True)
        parts = self._launch.grid[0] // _bundles(problem, tile)
        self._moments = (parts, 3, problem.weight[0]) if problem.moments else None

    def __call__(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
        y = empty_nhwc(self._shape, x.dtype, x.device)
        moments = x.new_empty(self._moments, dtype=torch.float32) if self._moments else None
        self._launch(x, w, y, moments)
        return y, moments


def _strided(problem: ConvProblem, tile: configs.Tile) -> Launch:
    given, bundles = _arguments(problem, tile), _bundles(problem, tile)
    lines, places = ceil_div(given["height"] + given["top"], 2), ceil_div(given["width"] + given["left"], 2)
    cells = problem.input[0] * lines * places
    steps = ceil_div(cells, tile.pixels)
    parts = ceil_div(steps, configs.part_steps(problem, tile, bundles, steps))
    return Launch(
        kernels.grouped_strided_data_gradient, problem.device, (bundles * parts,), **given, cells=cells,
        **grid_dividers(lines, places), parts=parts, STAGES=tile.stages, BLOCK_CELLS=tile.pixels,
    )  # fmt: skip


class DataGradient:
    def __init__(self, problem: ConvProblem) -> None:
        tile = configs.tile(problem, "data_gradient")
        slides = problem.stride == (1, 1)
        self._launch = _sliding(problem, tile, forward=False) if slides else _strided(problem, tile)
        self._shape, self._no_moments = problem.input, (None,) * slides
        self.kernel = self._launch.kernel.__name__

    def __call__(self, dy: Tensor, w: Tensor, onto: None) -> Tensor:
        dx = empty_nhwc(self._shape, dy.dtype, dy.device)
        self._launch(dy, w, dx, *self._no_moments)
        return dx


class WeightGradient(WeightGradientInParts):
    kernel = "grouped_weight_gradient"

    def __init__(self, problem: ConvProblem) -> None:
        tile = configs.tile(problem, "weight_gradient")
        given = _arguments(problem, tile)
        rows = problem.input[0] * given["height"] * given["out_width"]
        squares = _bundles(problem, tile) * ceil_div(given["BUNDLE"], tile.lanes) ** 2
        part_rows = configs.part_steps(problem, tile, squares, ceil_div(rows, tile.pixels)) * tile.pixels
        parts = ceil_div(rows, part_rows)
        product = Launch(
            kernels.grouped_weight_gradient, problem.device, (squares, parts), **given, rows=rows,
            **grid_dividers(given["height"], given["out_width"]), part_rows=part_rows, STRIDE=problem.stride[0],
            BLOCK_ROWS=tile.pixels, num_stages=tile.stages,
        )  # fmt: skip
        super().__init__(problem, product, parts, (problem.weight[3], problem.weight[1]))
