"""The specification in standard operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convweld.ops.common.library import in_float32, might_hang
from convweld.ops.depthwise import vendor
from convweld.ops.depthwise.problem import DepthwiseProblem


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any) -> Tensor:
    """A depthwise convolution of any rank, with one entry an axis in `stride`, `padding` and `dilation`."""
    x, even = vendor.pad_uneven(x, padding)
    convolution: Any = (functional.conv1d, functional.conv2d, functional.conv3d)[len(padding) - 1]
    geometry = (stride, even, dilation, x.shape[-1 - len(padding)])
    if might_hang(x):
        return in_float32(lambda *operands: convolution(*operands, *geometry), x, weight, bias)
    return convolution(x, weight, bias, *geometry)


def gradients(
    problem: DepthwiseProblem, x: Tensor | None, weight: Tensor, dy: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The needed gradients of input, weight and bias, in operators that can be differentiated again."""
    if x is None:  # only its shape matters
        x = torch.empty(problem.input, dtype=problem.dtype, device=weight.device)
    padded, even = vendor.pad_uneven(x, problem.padding)
    geometry, mask = vendor.geometry(problem, even), (needed[0], needed[1], False)
    operands = [tensor.to(problem.dtype) for tensor in (dy, padded, weight)]
    operands = [tensor.float() for tensor in operands] if might_hang(operands[0]) else operands
    dx, dw, _ = torch.ops.aten.convolution_backward(*operands, None, *geometry, mask)
    dx = vendor.crop(problem, dx, even) if needed[0] else None
    return dx, dw if needed[1] else None, vendor.channel_sums(dy) if needed[2] else None
