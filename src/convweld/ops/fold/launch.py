"""A folded layer's launches. Batch norm's finalize runs between them."""

import torch
from torch import Tensor

from convweld.ops.batch_norm.launch import blank_gradients
from convweld.ops.batch_norm.problem import Norm
from convweld.ops.common.sizes import alignment, ceil_div, power_of_two
from convweld.ops.common.tensors import empty_nhwc
from convweld.ops.conv import configs as conv_configs
from convweld.ops.conv import launch as conv_launch
from convweld.ops.fold import configs
from convweld.ops.fold.kernels import backward, forward
from convweld.ops.fold.problem import FoldProblem
from convweld.runtime.launcher import Launch

_FLOAT = torch.float32


class Fold:
    def __init__(self, problem: FoldProblem) -> None:
        self.problem = problem
        device, rows, channels, filters = problem.device, problem.norm.rows, problem.channels, problem.filters
        sizes = {"rows": rows, "channels": channels, "filters": filters}
        align, warps, whole_row = alignment(channels), device.warps(128), max(16, power_of_two(channels))

        tile = configs.gram_tile(problem)
        tiles = ceil_div(channels, tile.rows) ** 2
        parts = conv_configs.parts(problem.conv, tile, tiles, ceil_div(rows, 4 * tile.depth))
        self._gram_shape = (parts, channels + 2, channels)
        self._gram = Launch(
            forward.fold_gram, device, (tiles, parts), rows=rows, channels=channels, ONE_TILE=tiles == 1, ALIGN=align,
            BLOCK_ROWS=tile.depth, BLOCK_CHANNELS=tile.rows, **conv_launch.options(problem.conv, tile),
        )  # fmt: skip
        self._gram_sum = conv_launch.sum_of_parts(device, parts, (channels + 2, channels, 1, 1), (channels, 1, 0, 0))
        self._moments = Launch(
            forward.fold_moments, device, (ceil_div(filters, 32), ceil_div(channels, 32)), **sizes,
            PRECISION="tf32x3" if device.kind == "cuda" else "ieee", ALIGN=align, BLOCK=32, num_warps=warps,
        )  # fmt: skip
        last_pass = problem.with_epilogue
        paired = conv_configs.streamed_tile(last_pass, "forward", paired=True) if problem.paired else None
        self.output = conv_launch.Forward(last_pass, paired)

        self._products = conv_launch.WeightGradient(problem.conv)
        self._weight_gradient = Launch(
            backward.fold_weight_gradient, device, (filters,), **sizes,
            filter_stride=problem.conv.weight_strides[0], channel_stride=problem.conv.weight_strides[1],
            ALIGN=align, BLOCK_PARTS=4096 // whole_row, BLOCK_CHANNELS=whole_row, num_warps=warps,
        )  # fmt: skip
        self._correction = Launch(
            backward.fold_correction, device, (ceil_div(channels, 16),), channels=channels, filters=filters,
            TF32=device.kind == "cuda", ALIGN=align, BLOCK_FILTERS=64 if device.capability >= 90 else 16,
            BLOCK_CHANNELS=whole_row, BLOCK_COLUMNS=16, num_warps=warps, num_stages=3,
        )  # fmt: skip
        tile = configs.data_gradient_tile(problem)
        self._data_gradient = Launch(
            backward.fold_data_gradient, device, (ceil_div(rows, tile.rows) * ceil_div(channels, tile.columns),),
            **sizes, ALIGN=alignment(channels, filters), BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns,
            BLOCK_DEPTH=tile.depth, **conv_launch.options(problem.conv, tile),
        )  # fmt: skip

    def moments(self, x: Tensor, w: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The unstored output's moments, and the spread that backward needs. None if the norm is frozen."""
        if not self.problem.batch_statistics:
            return None, None
        channels, filters = self.problem.channels, self.problem.filters
        parts = x.new_empty(self._gram_shape, dtype=_FLOAT)
        gram, spread = parts.new_empty(self._gram_shape[1:]), parts.new_empty((filters + 1, channels))
        moments = parts.new_empty((self._moments.grid[1], 3, filters))
        self._gram(x, parts)
        self._gram_sum(parts, gram)
        self._moments(gram, w, moments, spread)
        return moments, spread

    def weight_gradients(
        self,
        gradient: Tensor,
        x: Tensor,
        w: Tensor,
        statistics: Tensor,
        spread: Tensor | None,
        norm: Norm,
        conv_bias: Tensor | None,
    ) -> tuple[list[Tensor | None], Tensor, Tensor | None]:
        """From the masked gradient: the parameters' gradients; the matrix and terms for the input's."""
        conv, channels, filters = self.problem.conv, self.problem.channels, self.problem.filters
        products, sums = self._products.parts_with_sums(x, gradient)
        matrix = w.new_empty((filters + 2 * channels, channels))
        terms = None if spread is None else spread.new_empty(2 * filters + channels)
        dw = torch.empty_strided(conv.weight, conv.weight_strides, dtype=conv.weight_dtype, device=x.device)
        found = [dw, *blank_gradients(norm, conv_bias)]
        self._weight_gradient(products, sums, w, statistics, spread, matrix, terms, *found, len(products))
        return found, matrix, terms

    def data_gradient(
        self,
        gradient: Tensor,
        x: Tensor,
        w: Tensor,
        spread: Tensor | None,
        matrix: Tensor,
        terms: Tensor | None,
        onto: Tensor | None,
    ) -> Tensor:
        if spread is not None:
            self._correction(w, spread, matrix, terms)
        dx = empty_nhwc(self.problem.conv.input, x.dtype, x.device)
        self._data_gradient(gradient, x, matrix, terms, onto, dx)
        return dx
