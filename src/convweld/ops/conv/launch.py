"""Our convolution kernels, bound to a problem. `ConvPasses` says how each pass is called."""

import math

import torch
from torch import Tensor

from convweld.ops.batch_norm.launch import empty_mask
from convweld.ops.batch_norm.problem import Tail
from convweld.ops.common.sizes import alignment, ceil_div, fitting_block, grid_dividers
from convweld.ops.common.tensors import Pair, Shape, empty_nhwc
from convweld.ops.conv import choice, configs
from convweld.ops.conv.geometry import gather_arguments, geometry, is_pointwise
from convweld.ops.conv.kernels import product, stem, weight
from convweld.ops.conv.problem import STEM_CHANNELS, ConvProblem, keeps_mask
from convweld.runtime.device import Device
from convweld.runtime.launcher import Launch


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


class _Pack:
    def __init__(self, problem: ConvProblem, shape: Shape, corner: Pair, height: int, width: int) -> None:
        self._shape, self._dtype = (shape[0], STEM_CHANNELS, height, width), problem.dtype
        rows, block = shape[0] * height * width, 512
        self._launch = Launch(
            stem.conv_pack_stem, problem.device, (ceil_div(rows, block),),
            rows=rows, channels=shape[1], height=shape[2], width=shape[3], top=corner[0], left=corner[1],
            packed_height=height, packed_width=width, **grid_dividers(height, width),
            PIXEL=STEM_CHANNELS, BLOCK_ROWS=block, num_warps=problem.device.warps(128),
        )  # fmt: skip

    def __call__(self, source: Tensor) -> Tensor:
        packed = empty_nhwc(self._shape, self._dtype, source.device)
        self._launch(source, packed, *source.stride())
        return packed


class PrepareStem:
    def __init__(self, problem: ConvProblem) -> None:
        seen, corner = geometry(problem), (problem.padding[0][0], problem.padding[1][0])
        self._images = _Pack(problem, problem.input, corner, seen.height, seen.width)
        self._filters = _Pack(problem, problem.weight, (0, 0), seen.taps[0], seen.line_taps)

    def __call__(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return self._images(x), self._filters(w)


class Forward:
    def __init__(self, problem: ConvProblem, tile: configs.Tile | None = None) -> None:
        tile = tile or choice.tile(problem, "forward")
        arguments, tail = gather_arguments(problem), problem.epilogue.tail if problem.epilogue else Tail()
        column_tiles, parts = ceil_div(problem.weight[0], tile.columns), ceil_div(arguments["rows"], tile.rows)
        if problem.moments:
            parts = configs.parts(problem, tile, column_tiles, parts)
        self._masked = problem.epilogue if keeps_mask(problem) else None
        self._dtype = problem.epilogue.out_dtype if problem.epilogue else problem.dtype
        self._shape, self._moments = problem.output, (parts, 3, problem.weight[0]) if problem.moments else None
        self._launch = Launch(
            product.conv_forward, problem.device, (parts * column_tiles,), **arguments, parts=parts,
            ACT=tuple(tail.act), AFTER=tuple(tail.after), FLATTENED=tile.flattened,
            **_blocks(tile), **options(problem, tile),
        )  # fmt: skip

    def __call__(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
        y = empty_nhwc(self._shape, self._dtype, x.device)
        moments = torch.empty(self._moments, dtype=torch.float32, device=x.device) if self._moments else None
        self._launch(x, w, y, moments, None, None, None, None)
        return y, moments

    def normalized(
        self, x: Tensor, w: Tensor, statistics: Tensor, residual: Tensor | None, residual_statistics: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """For a problem with an epilogue: the output, and the mask if backward will need one."""
        out = empty_nhwc(self._shape, self._dtype, x.device)
        mask = empty_mask(self._masked, x.device) if self._masked else None
        self._launch(x, w, out, None, statistics, residual, residual_statistics, mask)
        return out, mask


class DataGradient:
    def __init__(self, problem: ConvProblem, tile: configs.Tile | None = None) -> None:
        tile = tile or choice.tile(problem, "data_gradient")
        seen, (batch, channels, height, width) = geometry(problem), problem.input
        lines, places = ceil_div(height, problem.stride[0]), ceil_div(width, problem.stride[1])
        rows, taps, padding = batch * lines * places, problem.weight[2:], tuple(pair[0] for pair in problem.padding)
        self._in_place = problem.accumulates and problem.overwrites
        # A strided 1×1 reaches only the first phase: adding onto a gradient leaves the others alone.
        phases = 1 if self._in_place and taps == (1, 1) and padding == (0, 0) else math.prod(problem.stride)
        self._shape = problem.input
        self._launch = Launch(
            product.conv_data_gradient, problem.device,
            (ceil_div(rows, tile.rows) * phases * ceil_div(channels, tile.columns),),
            rows=rows, filters=problem.weight[0], channels=channels,
            tap_elements=seen.pixel, line_elements=seen.line_taps * seen.pixel,
            height=height, width=width, out_height=problem.output[2], out_width=problem.output[3],
            **grid_dividers(lines, places), TAPS=taps, STRIDE=problem.stride, PADDING=padding,
            GATHERED=not is_pointwise(problem), PHASES=phases, TF32=problem.tf32,
            ALIGN_IN=alignment(channels), ALIGN_OUT=alignment(problem.weight[0]),
            **_blocks(tile), **options(problem, tile),
        )  # fmt: skip

    def __call__(self, dy: Tensor, w: Tensor, onto: Tensor | None) -> Tensor:
        dx = onto if self._in_place and onto is not None else empty_nhwc(self._shape, dy.dtype, dy.device)
        self._launch(dy, w, onto, dx)
        return dx


def sum_of_parts(device: Device, parts: int, shape: Shape, strides: Shape, stored: Pair | None = None) -> Launch:
    """Adds channels-last float32 parts into a tensor of this shape. A stem's lines have more (taps, channels)."""
    line_taps, pixel = stored or (shape[3], shape[1])
    elements = shape[0] * shape[2] * line_taps * pixel
    block_parts, block_elements = (64, 32) if parts > 32 else (4, 512)
    names = ("filter_stride", "channel_stride", "down_stride", "across_stride")
    return Launch(
        weight.conv_weight_gradient_sum, device, (ceil_div(elements, block_elements),),
        parts=parts, elements=elements, lines=shape[2], line_taps=line_taps, pixel=pixel, taps_across=shape[3],
        channels=shape[1], **dict(zip(names, strides, strict=True)), ALIGN=alignment(elements),
        BLOCK_PARTS=block_parts, BLOCK_ELEMENTS=block_elements, num_warps=device.warps(128),
    )  # fmt: skip


class WeightGradient:
    def __init__(self, problem: ConvProblem, tile: configs.Tile | None = None) -> None:
        tile = tile or choice.tile(problem, "weight_gradient")
        seen, arguments, filters = geometry(problem), gather_arguments(problem), problem.weight[0]
        block_depth = fitting_block(seen.depth, 16, tile.columns)
        block_taps, taps = tile.columns // block_depth, math.prod(seen.taps)
        tiles = ceil_div(filters, tile.rows) * ceil_div(taps, block_taps) * ceil_div(seen.depth, block_depth)
        # A part of fewer than four steps would spend more on its float32 tile than on its operands.
        parts = configs.parts(problem, tile, tiles, ceil_div(arguments["rows"], 4 * tile.depth))
        part_rows = ceil_div(arguments["rows"], parts * tile.depth) * tile.depth
        parts, elements = ceil_div(arguments["rows"], part_rows), filters * taps * seen.depth
        self._problem, self._parts = problem, (parts, elements)
        self._product = Launch(
            weight.conv_weight_gradient, problem.device, (tiles, parts), **arguments, part_rows=part_rows,
            BLOCK_ROWS=tile.depth, BLOCK_FILTERS=tile.rows, BLOCK_TAPS=block_taps, BLOCK_DEPTH=block_depth,
            **options(problem, tile),
        )  # fmt: skip
        stored = (seen.line_taps, seen.pixel)
        self._sum = sum_of_parts(problem.device, parts, problem.weight, problem.weight_strides, stored)

    def parts(self, x: Tensor, dy: Tensor) -> Tensor:
        parts = torch.empty(self._parts, dtype=torch.float32, device=x.device)
        self._product(x, dy, parts)
        return parts

    def __call__(self, x: Tensor, dy: Tensor) -> Tensor:
        problem = self._problem
        dw = torch.empty_strided(problem.weight, problem.weight_strides, dtype=problem.weight_dtype, device=x.device)
        self._sum(self.parts(x, dy), dw)
        return dw
