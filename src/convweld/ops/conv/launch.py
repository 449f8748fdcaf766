"""Our convolution kernels, bound to a problem. `ConvPasses` says how each pass is called."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm.launch import empty_mask
from convweld.ops.batch_norm.problem import Tail
from convweld.ops.common.sizes import alignment, ceil_div, fitting_block, grid_dividers
from convweld.ops.common.tensors import Pair, Shape, empty_nhwc
from convweld.ops.conv import choice, configs
from convweld.ops.conv.geometry import gather_arguments, geometry, is_pointwise
from convweld.ops.conv.kernels import pointwise, product, stem, weight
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


def _streaming(kernel: Any, problem: ConvProblem, tile: configs.Tile, sides: Pair, **own: Any) -> Launch:
    columns, depth = sides
    rows, tiles = math.prod(problem.output) // problem.weight[0], ceil_div(columns, tile.columns)
    parts = configs.parts(problem, tile, tiles, ceil_div(rows, tile.rows))
    return Launch(
        kernel, problem.device, (parts * tiles,), rows=rows, parts=parts, COLUMNS=columns, DEPTH=depth,
        STAGES=tile.stages, BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, BLOCK_DEPTH=tile.depth,
        **own, **options(problem, tile),
    )  # fmt: skip


class Forward:
    def __init__(self, problem: ConvProblem, tile: configs.Tile | None = None) -> None:
        tile = tile or choice.tile(problem, "forward")
        tail = problem.epilogue.tail if problem.epilogue else Tail()
        acts = {"ACT": tuple(tail.act), "AFTER": tuple(tail.after)}
        if tile.streamed and problem.epilogue:
            self._launch = _streaming(pointwise.pointwise_normalized, problem, tile, problem.weight[:2], **acts)
        elif tile.streamed:
            self._launch = _streaming(pointwise.pointwise_forward, problem, tile, problem.weight[:2])
        else:
            arguments = gather_arguments(problem)
            column_tiles, parts = ceil_div(problem.weight[0], tile.columns), ceil_div(arguments["rows"], tile.rows)
            if problem.moments:
                parts = configs.parts(problem, tile, column_tiles, parts)
            self._launch = Launch(
                product.conv_forward, problem.device, (parts * column_tiles,), **arguments, parts=parts, **acts,
                FLATTENED=tile.flattened, **_blocks(tile), **options(problem, tile),
            )  # fmt: skip
        self.kernel, self._streamed = self._launch.kernel.__name__, tile.streamed
        self._masked = problem.epilogue if keeps_mask(problem) else None
        self._shape, self._dtype = problem.output, problem.epilogue.out_dtype if problem.epilogue else problem.dtype
        self._moments = (self._launch.arguments["parts"], 3, problem.weight[0]) if problem.moments else None

    def __call__(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor | None]:
        y = empty_nhwc(self._shape, self._dtype, x.device)
        moments = torch.empty(self._moments, dtype=torch.float32, device=x.device) if self._moments else None
        self._launch(x, w, y, moments, *(() if self._streamed else (None,) * 4))
        return y, moments

    def normalized(
        self,
        x: Tensor,
        w: Tensor,
        statistics: Tensor,
        residual: Tensor | None,
        residual_statistics: Tensor | None,
        shortcut_w: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """For a problem with an epilogue: the output, and the mask if backward will need one.

        A streamed tile also takes a shortcut's weight, and its input in the residual's place.
        """
        out = empty_nhwc(self._shape, self._dtype, x.device)
        mask = empty_mask(self._masked, x.device) if self._masked else None
        if self._streamed:
            self._launch(x, w, statistics, residual, residual_statistics, shortcut_w, mask, out)
        else:
            self._launch(x, w, out, None, statistics, residual, residual_statistics, mask)
        return out, mask


class DataGradient:
    def __init__(self, problem: ConvProblem, tile: configs.Tile | None = None) -> None:
        self._problem, self._tile = problem, tile or choice.tile(problem, "data_gradient")
        self._in_place = problem.accumulates and problem.overwrites
        self._plain = self._bind(self._tile)
        self.kernel = self._plain.kernel.__name__

    @cached_property
    def _masking(self) -> Launch:
        """A tile spans whole words of the mask."""
        return self._bind(self._tile._replace(columns=max(self._tile.columns, 32)))

    def _bind(self, tile: configs.Tile) -> Launch:
        problem = self._problem
        seen, (batch, channels, height, width) = geometry(problem), problem.input
        if tile.streamed:
            return _streaming(pointwise.pointwise_data_gradient, problem, tile, (channels, problem.weight[0]))
        lines, places = ceil_div(height, problem.stride[0]), ceil_div(width, problem.stride[1])
        rows, taps, padding = batch * lines * places, problem.weight[2:], tuple(pair[0] for pair in problem.padding)
        # A strided 1×1 reaches only the first phase: adding onto a gradient leaves the others alone.
        phases = 1 if self._in_place and taps == (1, 1) and padding == (0, 0) else math.prod(problem.stride)
        return Launch(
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

    def __call__(self, dy: Tensor, w: Tensor, onto: Tensor | None, mask: Tensor | None = None) -> Tensor:
        """With x's own mask, the gradient is zero where that says. Pixels that no tap reaches keep `onto` as it is."""
        dx = onto if self._in_place and onto is not None else empty_nhwc(self._problem.input, dy.dtype, dy.device)
        (self._plain if mask is None else self._masking)(dy, w, onto, mask, dx)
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


class WeightGradientInParts:
    """`launch` writes a float32 part for each share of the pixels. `stored` is a line's taps and channels in one."""

    _unused_outputs: tuple[None, ...] = ()

    def __init__(self, problem: ConvProblem, launch: Launch, parts: int, stored: Pair) -> None:
        self._problem, self._product = problem, launch
        self._parts = (parts, problem.weight[0] * problem.weight[2] * math.prod(stored))
        self._sum = sum_of_parts(problem.device, parts, problem.weight, problem.weight_strides, stored)

    def __call__(self, x: Tensor, dy: Tensor) -> Tensor:
        problem = self._problem
        dw = torch.empty_strided(problem.weight, problem.weight_strides, dtype=problem.weight_dtype, device=x.device)
        parts = x.new_empty(self._parts, dtype=torch.float32)
        self._product(x, dy, parts, *self._unused_outputs)
        self._sum(parts, dw)
        return dw


class WeightGradient(WeightGradientInParts):
    _unused_outputs = (None,)  # dy's sums

    def __init__(self, problem: ConvProblem, tile: configs.Tile | None = None) -> None:
        tile = tile or choice.tile(problem, "weight_gradient")
        seen, arguments, filters = geometry(problem), gather_arguments(problem), problem.weight[0]
        block_depth = fitting_block(seen.depth, 16, tile.columns)
        block_taps, taps = tile.columns // block_depth, math.prod(seen.taps)
        tiles = ceil_div(filters, tile.rows) * ceil_div(taps, block_taps) * ceil_div(seen.depth, block_depth)
        # A part of fewer than four steps would spend more on its float32 tile than on its operands.
        parts = configs.parts(problem, tile, tiles, ceil_div(arguments["rows"], 4 * tile.depth))
        part_rows = ceil_div(arguments["rows"], parts * tile.depth) * tile.depth
        parts = ceil_div(arguments["rows"], part_rows)
        launch = Launch(
            weight.conv_weight_gradient, problem.device, (tiles, parts), **arguments, part_rows=part_rows,
            BLOCK_ROWS=tile.depth, BLOCK_FILTERS=tile.rows, BLOCK_TAPS=block_taps, BLOCK_DEPTH=block_depth,
            **options(problem, tile),
        )  # fmt: skip
        super().__init__(problem, launch, parts, (seen.line_taps, seen.pixel))

    def parts_with_sums(self, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
        """The parts, and as many of dy's sums for each filter. An instance serves this call or the plain one."""
        parts = x.new_empty(self._parts, dtype=torch.float32)
        sums = parts.new_empty((len(parts), self._problem.weight[0]))
        self._product(x, dy, parts, sums)
        return parts, sums
