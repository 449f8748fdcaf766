"""The dilated kernels as plans. `conv.passes` lists their roles."""

import itertools
import math
from typing import Any

from convweld.ops.common.rows import rows_of
from convweld.ops.common.sizes import ceil_div, grid_dividers
from convweld.ops.conv.configs import Tile, parts
from convweld.ops.conv.dilated import configs, kernels
from convweld.ops.conv.launch import options
from convweld.ops.conv.parts import summed
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form, table_form
from convweld.runtime.steps import Plan, Step, same

_GROUP_PIXELS = 2**14  # about a tile for each processor


def _arguments(problem: ConvProblem, tile: Tile) -> dict[str, Any]:
    names = ("samples", "height", "width", "dilation_down", "dilation_across")
    sides = problem.input[2:]
    given = (problem.input[0], *sides, *map(min, problem.dilation, sides))
    return dict(zip(names, given, strict=True)) | options(problem, tile)


def _product(problem: ConvProblem, tile: Tile, forward: bool) -> Launch:
    (samples, _, *sides), (columns, depth) = problem.input, problem.weight[:2][:: 1 if forward else -1]
    groups = ceil_div(samples, ceil_div(_GROUP_PIXELS, math.prod(sides)))
    group, rectangles = ceil_div(samples, groups), itertools.product(*map(configs.bands, sides, problem.dilation))
    group_tiles = sum(ceil_div(group * lines * places, tile.rows) for lines, places in rectangles)
    return Launch(
        kernels.dilated_product, problem.device,
        (ceil_div(samples, group) * group_tiles * ceil_div(columns, tile.columns),), **_arguments(problem, tile),
        depth=depth, columns=columns, group=group, group_tiles=group_tiles, FORWARD=forward,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, BLOCK_DEPTH=tile.depth,
    )  # fmt: skip


def forward(problem: ConvProblem, tile: Tile | None = None) -> Plan:
    tile, filters = tile or configs.tile(problem, "forward"), problem.weight[0]
    launch, buffers = _product(problem, tile, forward=True), {"y": map_form(problem.output, problem.dtype)}
    if problem.moments:
        buffers["moments"] = table_form(launch.grid[0] // ceil_div(filters, tile.columns), 3, filters)
    step = Step(launch, ("x", "w", None, "y", "moments"))
    return Plan("dilated_product", ("x", "w"), ("y", "moments"), buffers, (step,))


def data_gradient(problem: ConvProblem, tile: Tile | None = None) -> Plan:
    launch = _product(problem, tile or configs.tile(problem, "data_gradient"), forward=False)
    in_place = (Step(same, ("onto",), "dx"),) if problem.accumulates and problem.overwrites else ()
    steps = (*in_place, Step(launch, ("dy", "w", "onto", "dx", None)))
    return Plan("dilated_product", ("dy", "w", "onto"), ("dx",), {"dx": map_form(problem.input, problem.dtype)}, steps)


def weight_gradient(problem: ConvProblem, tile: Tile | None = None) -> Plan:
    tile, (filters, channels) = tile or configs.tile(problem, "weight_gradient"), problem.weight[:2]
    sides, tiles = problem.input[2:], ceil_div(filters, tile.rows) * ceil_div(channels, tile.columns)
    shorter = grid_dividers(*(max(side - dilation, 1) for side, dilation in zip(sides, problem.dilation, strict=True)))
    grid = (tiles, parts(problem, tile, 9 * tiles, ceil_div(rows_of(problem.input), 16 * tile.depth)), 9)
    launch = Launch(
        kernels.dilated_weight_gradient, problem.device, grid, **_arguments(problem, tile),
        channels=channels, filters=filters, **grid_dividers(*sides),
        by_shorter_height=shorter["by_height"], by_shorter_width=shorter["by_width"],
        BLOCK_ROWS=tile.depth, BLOCK_FILTERS=tile.rows, BLOCK_CHANNELS=tile.columns,
    )  # fmt: skip
    return summed(problem, Step(launch, ("x", "dy", "parts")), (3, channels))
