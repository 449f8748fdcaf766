"""Our dense convolution kernels as plans. `passes` lists their roles."""

import math
from collections.abc import Sequence
from typing import Any

from convweld.ops.common.sizes import alignment, ceil_div, fitting_block, grid_dividers, in_three_axes
from convweld.ops.common.tensors import Pair, Shape
from convweld.ops.conv import choice, configs
from convweld.ops.conv.geometry import gather_arguments, geometry, is_pointwise, packed_forms, skips_pixels
from convweld.ops.conv.kernels import pointwise, product, stem, weight
from convweld.ops.conv.parts import summed
from convweld.ops.conv.problem import STEM_CHANNELS, ConvProblem, keeps_mask
from convweld.ops.norm.problem import Tail
from convweld.runtime.launcher import Launch
from convweld.runtime.memory import Form, map_form, table_form
from convweld.runtime.steps import Plan, Step, Stride, same


def options(problem: ConvProblem, tile: configs.Tile) -> dict[str, int]:
    chosen = {"num_warps": problem.device.warps(tile.threads), "num_stages": tile.stages}
    return chosen | {"maxnreg": tile.registers} if tile.registers and problem.device.capability == 90 else chosen


def _blocks(tile: configs.Tile) -> dict[str, int]:
    return {
        "TRANSPOSED": tile.transposed,
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.columns,
        "BLOCK_DEPTH": tile.depth,
    }


def _pack(problem: ConvProblem, shape: Shape, corner: Sequence[int], packed: Form) -> Plan:
    (planes, height, width), (front, top, left) = in_three_axes(shape[2:]), in_three_axes(corner, 0)
    packed_planes, packed_height, packed_width = in_three_axes(packed.shape[2:])
    rows, block = shape[0] * math.prod(packed.shape[2:]), 512
    launch = Launch(
        stem.conv_pack_stem, problem.device, (ceil_div(rows, block),),
        rows=rows, channels=shape[1], planes=planes, height=height, width=width, front=front, top=top, left=left,
        packed_planes=packed_planes, packed_height=packed_height, packed_width=packed_width,
        by_planes=grid_dividers(packed_planes, 1)["by_height"], **grid_dividers(packed_height, packed_width),
        HAS_DEPTH=len(shape) == 5, PIXEL=STEM_CHANNELS, BLOCK_ROWS=block, num_warps=problem.device.warps(128),
    )  # fmt: skip
    step = Step(launch, ("x", "out", *(Stride("x", axis) for axis in (0, 1, 2, -2, -1))))
    return Plan("conv_pack_stem", ("x",), ("out",), {"out": packed}, (step,))


def pack_images(problem: ConvProblem) -> Plan:
    return _pack(problem, problem.input, [before for before, _ in problem.padding], packed_forms(problem)[0])


def pack_filters(problem: ConvProblem) -> Plan:
    return _pack(problem, problem.weight, (0, 0), packed_forms(problem)[1])


def _streaming(kernel: Any, problem: ConvProblem, tile: configs.Tile, sides: Pair, **own: Any) -> Launch:
    columns, depth = sides
    rows, tiles = math.prod(problem.output) // problem.weight[0], ceil_div(columns, tile.columns)
    tiles *= problem.segments
    parts = configs.parts(problem, tile, tiles, ceil_div(rows // problem.segments, tile.rows))
    return Launch(
        kernel, problem.device, (parts * tiles,), rows=rows, parts=parts, COLUMNS=columns, DEPTH=depth,
        OUT_PITCH=problem.pitch or columns, STAGES=tile.stages, BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns,
        BLOCK_DEPTH=tile.depth, **own, **options(problem, tile),
    )  # fmt: skip


def _segments(problem: ConvProblem) -> dict[str, int]:
    return {"sample_rows": math.prod(problem.output[2:]), "BY_SAMPLE": problem.segments > 1}


def _forward_step(problem: ConvProblem, tile: configs.Tile) -> Step:
    tail = problem.epilogue.tail if problem.epilogue else Tail()
    acts = {"ACT": tuple(tail.act), "AFTER": tuple(tail.after)}
    norm = ("statistics", "residual", "residual_statistics")
    if tile.streamed and problem.epilogue:
        launch = _streaming(pointwise.pointwise_normalized, problem, tile, problem.weight[:2], **acts)
        return Step(launch, ("x", "w", *norm, "shortcut_w", "mask", "y"))
    if tile.streamed:
        launch = _streaming(pointwise.pointwise_forward, problem, tile, problem.weight[:2], **_segments(problem))
        return Step(launch, ("x", "w", "y", "moments"))
    arguments = gather_arguments(problem)
    column_tiles = problem.segments * ceil_div(problem.weight[0], tile.columns)
    parts = ceil_div(arguments["rows"] // problem.segments, tile.rows)
    if problem.moments:
        parts = configs.parts(problem, tile, column_tiles, parts)
    launch = Launch(
        product.conv_forward, problem.device, (parts * column_tiles,), **arguments, parts=parts, **acts,
        FLATTENED=tile.flattened, OUT_PITCH=problem.pitch, **_segments(problem), **_blocks(tile),
        **options(problem, tile),
    )  # fmt: skip
    return Step(launch, ("x", "w", "y", "moments", *norm, "mask"))


def forward(problem: ConvProblem, tile: configs.Tile | None = None) -> Plan:
    """In a pair, the residual is the shortcut convolution's input, and `shortcut_w` its weight."""
    step, norm = _forward_step(problem, tile or choice.tile(problem, "forward")), problem.epilogue
    buffers = {"y": map_form(problem.output, norm.out_dtype if norm else problem.dtype, problem.pitch)}
    if problem.moments:
        buffers["moments"] = table_form(problem.segments * step.run.arguments["parts"], 3, problem.weight[0])
    if norm and keeps_mask(problem):
        buffers["mask"] = norm.mask
    reads = ("x", "w", "statistics", "residual", "residual_statistics", "shortcut_w")
    return Plan(step.run.kernel.__name__, reads, ("y", "mask" if norm else "moments"), buffers, (step,))


def _data_gradient_launch(problem: ConvProblem, tile: configs.Tile) -> Launch:
    seen, (batch, channels, height, width) = geometry(problem), problem.input
    if tile.streamed:
        return _streaming(pointwise.pointwise_data_gradient, problem, tile, (channels, problem.weight[0]))
    lines, places = ceil_div(height, problem.stride[0]), ceil_div(width, problem.stride[1])
    rows, taps, padding = batch * lines * places, problem.weight[2:], tuple(pair[0] for pair in problem.padding)
    phases = 1 if skips_pixels(problem) else math.prod(problem.stride)
    return Launch(
        product.conv_data_gradient, problem.device,
        (ceil_div(rows, tile.rows) * phases * ceil_div(channels, tile.columns),),
        rows=rows, filters=problem.weight[0], channels=channels,
        tap_elements=seen.pixel, line_elements=seen.line_taps * seen.pixel,
        height=height, width=width, out_height=problem.output[2], out_width=problem.output[3],
        **grid_dividers(lines, places), TAPS=taps, STRIDE=problem.stride, PADDING=padding,
        GATHERED=not is_pointwise(problem), PHASES=phases, TF32=problem.tf32, OUT_PITCH=problem.pitch,
        ALIGN_IN=alignment(channels), ALIGN_OUT=alignment(problem.weight[0]),
        **_blocks(tile), **options(problem, tile),
    )  # fmt: skip


def data_gradient(problem: ConvProblem, tile: configs.Tile | None = None) -> Plan:
    """`onto` has dx's pitch, and is dx itself if the problem overwrites it."""
    tile = tile or choice.tile(problem, "data_gradient")
    if problem.masked:  # a tile spans whole words of the mask
        tile = tile._replace(columns=max(tile.columns, 32))
    launch, reads = _data_gradient_launch(problem, tile), ("dy", "w", "onto", "mask")
    in_place = (Step(same, ("onto",), "dx"),) if problem.accumulates and problem.overwrites else ()
    buffers = {"dx": map_form(problem.input, problem.dtype, problem.pitch)}
    return Plan(launch.kernel.__name__, reads, ("dx",), buffers, (*in_place, Step(launch, (*reads, "dx"))))


def weight_products(problem: ConvProblem, tile: configs.Tile | None = None) -> Step:
    """Writes "parts"; and as many parts of dy's sums for each filter, if the plan has a buffer "sums"."""
    tile = tile or choice.tile(problem, "weight_gradient")
    seen, arguments, filters = geometry(problem), gather_arguments(problem), problem.weight[0]
    block_depth = fitting_block(seen.depth, 16, tile.columns)
    block_taps, taps = tile.columns // block_depth, math.prod(seen.taps)
    tiles = ceil_div(filters, tile.rows) * ceil_div(taps, block_taps) * ceil_div(seen.depth, block_depth)
    # A part of fewer than four steps would spend more on its float32 tile than on its operands.
    parts = configs.parts(problem, tile, tiles, ceil_div(arguments["rows"], 4 * tile.depth))
    part_rows = ceil_div(arguments["rows"], parts * tile.depth) * tile.depth
    launch = Launch(
        weight.conv_weight_gradient, problem.device, (tiles, ceil_div(arguments["rows"], part_rows)), **arguments,
        part_rows=part_rows, BLOCK_ROWS=tile.depth, BLOCK_FILTERS=tile.rows, BLOCK_TAPS=block_taps,
        BLOCK_DEPTH=block_depth, **options(problem, tile),
    )  # fmt: skip
    return Step(launch, ("x", "dy", "parts", "sums"))


def weight_gradient(problem: ConvProblem, tile: configs.Tile | None = None) -> Plan:
    seen = geometry(problem)
    return summed(problem, weight_products(problem, tile), (seen.line_taps, seen.pixel))
