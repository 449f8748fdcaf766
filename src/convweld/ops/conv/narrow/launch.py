"""The narrow kernels as plans. `conv.passes` lists their roles."""

import math
from typing import Any

from convweld.ops.common.sizes import ceil_div, grid_dividers, in_three_axes, volume_dividers
from convweld.ops.conv.configs import steps_a_program
from convweld.ops.conv.narrow import configs, kernels
from convweld.ops.conv.narrow.configs import Tile
from convweld.ops.conv.parts import summed
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form, table_form
from convweld.runtime.steps import Plan, Step, same

_FEWEST_STEPS = 8  # a shorter program would spend more on its weights than on its pixels


def _tile(problem: ConvProblem, stage: str) -> Tile:
    found = configs.tile(problem, stage)
    assert found
    return found


def _arguments(problem: ConvProblem, stage: str, tile: Tile) -> dict[str, Any]:
    """For the data gradient, dy stands for x."""
    turned = stage == "data_gradient"
    source, target = (problem.output, problem.input) if turned else (problem.input, problem.output)
    axes = zip(problem.padding, problem.weight[2:], strict=True)
    padding = [taps - 1 - before if turned else before for (before, _), taps in axes]
    names = ("planes", "height", "width", "out_planes", "out_height", "out_width")
    return dict(zip(names, (*in_three_axes(source[2:]), *in_three_axes(target[2:])), strict=True)) | {
        "PADDING": in_three_axes(padding, 0), "PLANE_TAPS": configs.plane_taps(problem), "STAGES": tile.stages,
        "CHUNKS": configs.lanes(problem, stage), "num_warps": problem.device.warps(tile.threads),
    }  # fmt: skip


def _steps(problem: ConvProblem, tile: Tile, walks: int, steps: int) -> int:
    return steps_a_program(tile.programs_per_processor * problem.device.processors, walks, steps, _FEWEST_STEPS)


def _sliding(problem: ConvProblem, stage: str, tile: Tile) -> Launch:
    forward, (depth, columns) = stage == "forward", configs.sides(problem, stage)
    given, segments = _arguments(problem, stage, tile), problem.segments if forward else 1
    places = problem.input[0] // segments * given["out_planes"] * given["out_width"]
    walks = segments * ceil_div(places, tile.pixels) * ceil_div(columns, tile.side)
    part_lines = _steps(problem, tile, walks, given["out_height"])
    return Launch(
        kernels.narrow_sliding, problem.device, (walks * ceil_div(given["out_height"], part_lines),), **given,
        places=places, **grid_dividers(given["out_planes"], given["out_width"]), part_lines=part_lines,
        FORWARD=forward, DEPTH=depth, COLUMNS=columns, STACKED=tile.joined > 1,
        BLOCK_PLACES=tile.pixels, BLOCK_COLUMNS=tile.side,
    )  # fmt: skip


def forward(problem: ConvProblem, tile: Tile | None = None) -> Plan:
    tile, filters = tile or _tile(problem, "forward"), problem.weight[0]
    launch, buffers = _sliding(problem, "forward", tile), {"y": map_form(problem.output, problem.dtype)}
    if problem.moments:
        buffers["moments"] = table_form(launch.grid[0] // ceil_div(filters, tile.side), 3, filters)
    step = Step(launch, ("x", "w", None, "y", "moments"))
    return Plan("narrow_sliding", ("x", "w"), ("y", "moments"), buffers, (step,))


def data_gradient(problem: ConvProblem, tile: Tile | None = None) -> Plan:
    launch = _sliding(problem, "data_gradient", tile or _tile(problem, "data_gradient"))
    in_place = (Step(same, ("onto",), "dx"),) if problem.accumulates and problem.overwrites else ()
    steps = (*in_place, Step(launch, ("dy", "w", "onto", "dx", None)))
    return Plan("narrow_sliding", ("dy", "w", "onto"), ("dx",), {"dx": map_form(problem.input, problem.dtype)}, steps)


def weight_gradient(problem: ConvProblem, tile: Tile | None = None) -> Plan:
    tile, (filters, channels) = tile or _tile(problem, "weight_gradient"), problem.weight[:2]
    given = _arguments(problem, "weight_gradient", tile)
    grid = given["planes"], given["height"], given["out_width"]
    rows, tiles = problem.input[0] * math.prod(grid), ceil_div(3 * channels, tile.joined * tile.side)
    steps = ceil_div(rows, tile.pixels)
    launch = Launch(
        kernels.narrow_weight_gradient, problem.device, (tiles, ceil_div(steps, _steps(problem, tile, tiles, steps))),
        **given, rows=rows, **volume_dividers(*grid), CHANNELS=channels, FILTERS=filters,
        WINDOW_CHUNKS=tile.joined, BLOCK_ROWS=tile.pixels, BLOCK_WINDOW=tile.side,
    )  # fmt: skip
    return summed(problem, Step(launch, ("x", "dy", "parts")), (3, channels))
