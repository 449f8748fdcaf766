"""The specification, in plain PyTorch: arithmetic in float32 or wider, and one rounding at the end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convweld.ops.softmax.problem import Ints, Problem, exact_dtype, reduced_shape


def gradient(op: str, source: Tensor, grad: Tensor, exact: Tensor | None, axes: Ints) -> Tensor:
    """The input's gradient, not yet rounded. It can be differentiated again."""
    wide = exact_dtype(grad.dtype)
    source, grad = source.to(wide), grad.to(wide)
    if op == "softmax":
        return source * (grad - (source * grad).sum(axes, keepdim=True))
    if op == "log_softmax":
        return grad - source.exp() * grad.sum(axes, keepdim=True)
    kept = reduced_shape(source.shape, axes, keepdim=True)
    value = torch.logsumexp(source, axes, keepdim=True) if exact is None else exact.reshape(kept)
    return grad.reshape(kept) * (source - value).exp()


def as_result(problem: Problem, value: Tensor) -> Tensor:
    """`value` with the dtype and strides that every back end gives its result."""
    if value.dtype is problem.result.dtype and value.stride() == problem.result_strides:
        return value
    return value.new_empty_strided(problem.result_shape, problem.result_strides, dtype=problem.result.dtype).copy_(
        value
    )


def forward(problem: Problem) -> Callable[[Tensor], Any]:
    wide, axes = exact_dtype(problem.dtype), problem.axes
    keepdim = len(problem.result_shape) == len(problem.shape)

    def run(x: Tensor) -> Any:
        x = x.to(problem.dtype).to(wide)
        if problem.op != "logsumexp":
            return as_result(problem, getattr(torch, problem.op)(x, axes[0] if axes else 0))
        value = torch.logsumexp(x, axes, keepdim).contiguous()
        return (as_result(problem, value), value.clone()) if problem.keeps_exact else as_result(problem, value)

    return run


def backward(problem: Problem) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    return lambda source, grad, exact: as_result(problem, gradient(problem.op, source, grad, exact, problem.axes))
