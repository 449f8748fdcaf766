"""The grouped kernels as plans. `conv.passes` lists their roles."""

from typing import Any

from convweld.ops.common.sizes import ceil_div, grid_dividers
from convweld.ops.conv.configs import chunks
from convweld.ops.conv.grouped import choice, configs, kernels
from convweld.ops.conv.parts import summed
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import map_form, table_form
from convweld.runtime.steps import Plan, Step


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
        part_lines=part_lines, FORWARD=forward, STRIDE=problem.stride[0], OUT_PITCH=problem.pitch,
        CHUNKS=chunks(3 * given["BUNDLE"]), STACKED=problem.stride[0] == 1 and tile.lanes <= 32,
        STAGES=tile.stages, BLOCK_PLACES=tile.pixels,
    )  # fmt: skip


def forward(problem: ConvProblem, tile: configs.Tile | None = None) -> Plan:
    tile = tile or choice.tile(problem, "forward")
    launch, reads, writes = _sliding(problem, tile, forward=True), ("x", "w"), ("y", "moments")
    buffers = {"y": map_form(problem.output, problem.dtype, problem.pitch)}
    if problem.moments:
        buffers["moments"] = table_form(launch.grid[0] // _bundles(problem, tile), 3, problem.weight[0])
    return Plan("grouped_sliding", reads, writes, buffers, (Step(launch, reads + writes),))


def _strided(problem: ConvProblem, tile: configs.Tile) -> Launch:
    given, bundles = _arguments(problem, tile), _bundles(problem, tile)
    lines, places = ceil_div(given["height"] + given["top"], 2), ceil_div(given["width"] + given["left"], 2)
    cells = problem.input[0] * lines * places
    steps = ceil_div(cells, tile.pixels)
    parts = ceil_div(steps, configs.part_steps(problem, tile, bundles, steps))
    return Launch(
        kernels.grouped_strided_data_gradient, problem.device, (bundles * parts,), **given, cells=cells,
        **grid_dividers(lines, places), parts=parts, OUT_PITCH=problem.pitch,
        STAGES=tile.stages, BLOCK_CELLS=tile.pixels,
    )  # fmt: skip


def data_gradient(problem: ConvProblem, tile: configs.Tile | None = None) -> Plan:
    tile = tile or choice.tile(problem, "data_gradient")
    if problem.stride == (1, 1):
        step = Step(_sliding(problem, tile, forward=False), ("dy", "w", "dx", None))
    else:
        step = Step(_strided(problem, tile), ("dy", "w", "dx"))
    buffers = {"dx": map_form(problem.input, problem.dtype, problem.pitch)}
    return Plan(step.run.kernel.__name__, ("dy", "w"), ("dx",), buffers, (step,))


def weight_gradient(problem: ConvProblem, tile: configs.Tile | None = None) -> Plan:
    tile = tile or choice.tile(problem, "weight_gradient")
    given = _arguments(problem, tile)
    rows = problem.input[0] * given["height"] * given["out_width"]
    squares = _bundles(problem, tile) * ceil_div(given["BUNDLE"], tile.lanes) ** 2
    part_rows = configs.part_steps(problem, tile, squares, ceil_div(rows, tile.pixels)) * tile.pixels
    launch = Launch(
        kernels.grouped_weight_gradient, problem.device, (squares, ceil_div(rows, part_rows)), **given, rows=rows,
        **grid_dividers(given["height"], given["out_width"]), part_rows=part_rows, STRIDE=problem.stride[0],
        BLOCK_ROWS=tile.pixels, num_stages=tile.stages,
    )  # fmt: skip
    return summed(problem, Step(launch, ("x", "dy", "parts")), (problem.weight[3], problem.weight[1]))
