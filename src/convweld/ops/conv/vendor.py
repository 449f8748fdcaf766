"""Convolution passes through PyTorch: in cuDNN or MIOpen, or, as the reference, in its native kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.ops.common.library import native_kernels
from convweld.ops.common.tensors import empty_nhwc, nhwc
from convweld.ops.conv.problem import ConvProblem


class _Pass:
    """PyTorch pads evenly, so an uneven padding's surplus, at the bottom and right, is copied in."""

    def __init__(self, problem: ConvProblem) -> None:
        (top, bottom), (left, right) = problem.padding
        batch, channels, height, width = problem.input
        self._problem = problem
        self._surplus = (0, right - left, 0, bottom - top)
        self._padded_shape = (batch, channels, height + bottom - top, width + right - left)
        self._window = (problem.stride, (top, left), problem.dilation, False, (0, 0), problem.groups)

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, self._surplus) if any(self._surplus) else x

    def _backward(self, dy: Tensor, x: Tensor, w: Tensor, wanted: tuple[bool, bool, bool]) -> tuple[Tensor, ...]:
        return torch.ops.aten.convolution_backward.default(dy, x, w, None, *self._window, wanted)


class Forward(_Pass):
    def __call__(self, x: Tensor, w: Tensor) -> tuple[Tensor, None]:
        return nhwc(torch.convolution(self._padded(x), w, None, *self._window), x.dtype), None


class DataGradient(_Pass):
    def __call__(self, dy: Tensor, w: Tensor, onto: Tensor | None) -> Tensor:
        unread = empty_nhwc(self._padded_shape, dy.dtype, dy.device)
        dx = self._backward(dy, unread, w, (True, False, False))[0]
        if any(self._surplus):
            dx = dx[:, :, : self._problem.input[2], : self._problem.input[3]]
        dx = nhwc(dx, dy.dtype)
        return dx if onto is None else dx.add_(onto)


class WeightGradient(_Pass):
    def __call__(self, x: Tensor, dy: Tensor) -> Tensor:
        problem = self._problem
        found = self._backward(dy, self._padded(x), empty_nhwc(problem.weight, x.dtype, x.device), (False, True, False))
        dw = torch.empty_strided(problem.weight, problem.weight_strides, dtype=problem.weight_dtype, device=x.device)
        return dw.copy_(found[1])


@dataclass(frozen=True)
class Native:
    """Builds a pass that runs with the vendor's library turned off."""

    build: Callable[[ConvProblem], Any]

    def __call__(self, problem: ConvProblem) -> Any:
        return native_kernels()(self.build(problem))
