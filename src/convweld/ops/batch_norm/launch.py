"""Batch norm's two passes as bound launches.

An instance serves one norm of one plan: every call must bring the same dtypes, and None in the same places.
"""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from convweld.ops.batch_norm import configs
from convweld.ops.batch_norm.kernels import backward, forward, pool
from convweld.ops.batch_norm.problem import STATISTICS, Norm, NormProblem
from convweld.ops.batch_norm.ranks import gather_moments
from convweld.ops.common.sizes import alignment, ceil_div, grid_dividers
from convweld.ops.common.tensors import empty_nhwc
from convweld.runtime.launcher import Launch

_FLOAT = torch.float32


def _over_rows(kernel: Any, problem: NormProblem, rows: int, tile: configs.Tile, **arguments: Any) -> Launch:
    """Bind a kernel that walks a map of `rows` pixels, giving it those of the usual arguments that it takes."""
    layout = configs.lay_out(problem, rows, tile)
    usual = {
        "rows": rows,
        "channels": problem.channels,
        "sample_rows": rows // problem.shape[0],
        "parts": layout.grid[0],
        "STAGES": tile.stages if problem.device.kind == "cuda" else 1,
        "ACT": tuple(problem.tail.act),
        "AFTER": tuple(problem.tail.after),
        "ALIGN": alignment(problem.channels),
        "BLOCK_ROWS": layout.rows,
        "BLOCK_CHANNELS": layout.channels,
    }
    arguments |= {name: value for name, value in usual.items() if name in kernel.arg_names}
    return Launch(kernel, problem.device, (layout.grid[0] * layout.grid[1],), **arguments, num_warps=layout.warps)


def _over_parts(kernel: Any, problem: NormProblem, **arguments: Any) -> Launch:
    """Bind a kernel that merges per-channel parts. Their number comes with each call."""
    parts, channels = configs.finalize_block(problem)
    return Launch(
        kernel, problem.device, (ceil_div(problem.channels, channels),), channels=problem.channels, **arguments,
        BLOCK_PARTS=parts, BLOCK_CHANNELS=channels, num_warps=problem.device.warps(256),
    )  # fmt: skip


def _over_windows(kernel: Any, problem: NormProblem, tile: configs.Tile, height: int, width: int) -> Launch:
    """Bind a pooling kernel whose rows are the pixels of a height × width grid."""
    assert problem.tail.pool
    size, stride, padding = problem.tail.pool
    return _over_rows(
        kernel, problem, problem.shape[0] * height * width, tile,
        height=problem.shape[2], width=problem.shape[3], out_height=problem.output[2], out_width=problem.output[3],
        **grid_dividers(height, width), SIZE=size, STRIDE=stride, PADDING=padding,
    )  # fmt: skip


def empty_mask(problem: NormProblem, device: torch.device) -> Tensor:
    return torch.empty(problem.mask_shape, dtype=torch.uint8, device=device)


def blank_gradients(norm: Norm, conv_bias: Tensor | None) -> list[Tensor | None]:
    """For the convolution's bias, γ and β."""
    return [None if given is None else torch.empty_like(given) for given in (conv_bias, norm.weight, norm.bias)]


class Forward:
    def __init__(self, problem: NormProblem) -> None:
        self.problem = problem
        self._moments = _over_rows(forward.norm_moments, problem, problem.rows, configs.MOMENTS)
        self._merge = _over_parts(forward.norm_merge, problem)
        self._finalize = _over_parts(forward.norm_finalize, problem, CUMULATIVE=problem.cumulative)
        if problem.tail.pool:
            self.kernel = "norm_pool"
            self._apply = _over_windows(pool.norm_pool, problem, configs.POOLING, *problem.output[2:])
        else:
            self.kernel = "norm_apply"
            self._apply = _over_rows(forward.norm_apply, problem, problem.rows, configs.elementwise_tile(problem))

    def moments(self, y: Tensor) -> Tensor:
        moments = y.new_empty((self._moments.arguments["parts"], 3, self.problem.channels), dtype=_FLOAT)
        self._moments(y, moments)
        return moments

    def statistics(self, y: Tensor, moments: Tensor | None, norm: Norm, conv_bias: Tensor | None) -> Tensor:
        """Finalize, and advance the running statistics. A frozen norm takes only its device from `y`."""
        channels, device, parts = self.problem.channels, y.device, 0
        if norm.batch_statistics:
            if moments is None:
                moments = self.moments(y)
            if norm.group is not None:
                moments = self._of_all_ranks(moments, norm.group)
            parts = moments.shape[0]
            if self.problem.cumulative and norm.counter is not None:
                norm.counter.add_(1)
        statistics = torch.empty((STATISTICS, channels), dtype=_FLOAT, device=device)
        self._finalize(moments, statistics, *norm[:5], conv_bias, norm.momentum or 0.0, norm.eps, parts)
        return statistics

    def _of_all_ranks(self, moments: Tensor, group: dist.ProcessGroup) -> Tensor:
        merged = moments.new_empty((1, *moments.shape[1:]))
        self._merge(moments, merged, moments.shape[0])
        return gather_moments(merged, group)

    def apply(
        self,
        y: Tensor,
        statistics: Tensor,
        residual: Tensor | None,
        residual_statistics: Tensor | None,
        sample_scale: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output; then, if backward will need them, the mask or the pool's winners, and the winners' y."""
        problem, device = self.problem, y.device
        out = empty_nhwc(problem.output, problem.out_dtype, device)
        mask = winning_y = None
        if problem.tail.pool:
            if problem.differentiable:
                mask, winning_y = torch.empty_like(out, dtype=torch.uint8), torch.empty_like(out, dtype=y.dtype)
            self._apply(y, statistics, mask, winning_y, out)
        else:
            if problem.differentiable and problem.tail.keeps_mask:
                mask = empty_mask(problem, device)
            self._apply(y, statistics, residual, residual_statistics, sample_scale, mask, out)
        return out, mask, winning_y


# What backward reads beside the gradient, in its kernels' order: y, its statistics, the residual if it is reread,
# the residual's statistics, the samples' scales, and the mask.
Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class Backward:
    def __init__(self, problem: NormProblem) -> None:
        self.problem = problem
        batch, _, height, width = problem.output
        self._sums = _over_rows(
            backward.norm_gradient_sums, problem, batch * height * width, configs.sums_tile(problem)
        )
        self._finalize = _over_parts(backward.norm_gradient_finalize, problem)
        if problem.tail.pool:
            self.kernel = "norm_pool_input_gradient"
            _, strides, paddings = problem.tail.pool
            cells = (ceil_div(problem.shape[2 + axis] + paddings[axis], strides[axis]) for axis in (0, 1))
            self._gradient = _over_windows(pool.norm_pool_input_gradient, problem, configs.UNPOOLING, *cells)
        else:
            self.kernel = "norm_input_gradient"
            self._gradient = self._elementwise(backward.norm_input_gradient)

    def sums(self, gradient: Tensor, operands: Operands, winning_y: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Per-channel parts for this norm and for the residual's."""
        if winning_y is not None:
            operands = (winning_y, operands[1], None, None, None, None)
        shape = (self._sums.arguments["parts"], 2, self.problem.channels)
        sums = torch.empty(shape, dtype=_FLOAT, device=gradient.device)
        residual_sums = torch.empty_like(sums) if self.problem.tail.residual_normed else None
        self._sums(gradient, *operands, sums, residual_sums)
        return sums, residual_sums

    def _elementwise(self, kernel: Any) -> Launch:
        return _over_rows(kernel, self.problem, self.problem.rows, configs.elementwise_tile(self.problem))

    @cached_property
    def _mask(self) -> Launch:
        return self._elementwise(backward.norm_mask_gradient)

    @cached_property
    def _gradient_and_output(self) -> Launch:
        return self._elementwise(backward.norm_input_gradient)

    def masked(self, gradient: Tensor, mask: Tensor) -> Tensor:
        """For a folded layer: the gradient before its activation."""
        masked = torch.empty_like(gradient)
        self._mask(gradient, mask, masked)
        return masked

    def finalize(
        self, sums: Tensor, statistics: Tensor, norm: Norm, conv_bias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        """The terms of the input's gradient, then the gradients of the convolution's bias, γ and β."""
        terms = None
        if norm.batch_statistics:
            terms = torch.empty((2, self.problem.channels), dtype=_FLOAT, device=sums.device)
        gradients = blank_gradients(norm, conv_bias)
        self._finalize(sums, statistics, terms, *gradients, sums.shape[0])
        if norm.group is not None and terms is not None:
            dist.all_reduce(terms, group=norm.group)
        return terms, *gradients

    def input_gradients(
        self, gradient: Tensor, operands: Operands, terms: Tensor | None, residual_terms: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of y and of the residual. Where nothing follows the add, the latter is `gradient` itself."""
        tail = self.problem.tail
        at_y = torch.empty_like(operands[0])
        if tail.pool:
            self._gradient(gradient, *operands[:2], operands[5], terms, at_y)
            return at_y, None
        written = tail.residual_normed or tail.after.name != "none"
        at_residual = torch.empty_like(at_y, dtype=tail.residual) if written else None
        self._gradient(gradient, *operands, terms, residual_terms, at_y, at_residual, None)
        return at_y, gradient if tail.residual and not written else at_residual

    def input_gradient_and_output(
        self, gradient: Tensor, operands: Operands, terms: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """For a tail that is an activation alone: the gradient of y, and forward's output once more."""
        at_y, out = torch.empty_like(operands[0]), torch.empty_like(operands[0], dtype=self.problem.out_dtype)
        self._gradient_and_output(gradient, *operands, terms, None, at_y, None, out)
        return at_y, out
