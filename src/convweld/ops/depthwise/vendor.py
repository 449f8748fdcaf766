"""The passes through PyTorch's convolution, which reaches cuDNN or MIOpen. Signatures are those of `launch`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convweld.ops.depthwise.problem import DepthwiseProblem


def pad_uneven(x: Tensor, padding: Any) -> tuple[Tensor, list[int]]:
    """PyTorch pads both ends of an axis alike. Returns `x` with any other padding applied, and what is left to do."""
    if all(before == after for before, after in padding):
        return x, [before for before, _ in padding]
    return functional.pad(x, [amount for pair in padding[::-1] for amount in pair]), [0] * len(padding)


def geometry(problem: DepthwiseProblem, even: list[int]) -> tuple[Any, ...]:
    """The arguments of `torch.convolution` that follow its tensors."""
    return problem.stride, even, problem.dilation, False, (0, 0), problem.input[1]


def crop(problem: DepthwiseProblem, padded: Tensor, even: list[int]) -> Tensor:
    """Undo `pad_uneven`."""
    top, left = problem.padding[0][0] - even[0], problem.padding[1][0] - even[1]
    return padded.narrow(2, top, problem.input[2]).narrow(3, left, problem.input[3])


def forward(problem: DepthwiseProblem) -> Callable[..., Any]:
    def run(x: Tensor, w: Tensor, bias: Tensor | None = None) -> tuple[Tensor, None]:
        x, even = pad_uneven(x, problem.padding)
        y = torch.convolution(x, w, bias, *geometry(problem, even))
        return y.contiguous(memory_format=problem.memory_format), None

    return run


def data_gradient(problem: DepthwiseProblem) -> Callable[..., Any]:
    padded, even = pad_uneven(torch.empty(problem.input, device="meta"), problem.padding)

    def run(dy: Tensor, w: Tensor, onto: Tensor | None = None) -> Tensor:
        x = torch.empty(padded.shape, dtype=dy.dtype, device=dy.device, memory_format=problem.memory_format)
        dx = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry(problem, even), (True, False, False))[0]
        dx = crop(problem, dx, even)
        if onto is not None:
            return onto + dx
        if dx.shape == padded.shape:
            return dx.contiguous(memory_format=problem.memory_format)
        return dx.clone(memory_format=problem.memory_format)

    return run


def weight_gradient(problem: DepthwiseProblem) -> Callable[..., Any]:
    def run(x: Tensor, dy: Tensor) -> tuple[Tensor, None]:
        x, even = pad_uneven(x, problem.padding)
        w = x.new_empty(problem.weight)
        dw = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry(problem, even), (False, True, False))[1]
        return dw.new_empty_strided(problem.weight, problem.weight_strides, dtype=problem.weight_dtype).copy_(dw), None

    return run


def bias_gradient(problem: DepthwiseProblem) -> Callable[..., Any]:
    def run(dy: Tensor) -> Tensor:
        return dy.sum((0, 2, 3)).to(problem.bias_dtype)

    return run
