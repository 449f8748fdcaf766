"""PyTorch's native kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convweld.ops.softmax.problem import Problem, exact_dtype, reduced_shape
from convweld.ops.softmax.reference import as_result


def forward(problem: Problem) -> Callable[[Tensor], Any]:
    if problem.op != "logsumexp":
        native, dim = getattr(torch, problem.op), problem.axes[0] if problem.axes else 0
        return lambda x: as_result(problem, native(x, dim, problem.dtype))
    keepdim = len(problem.result_shape) == len(problem.shape)

    def run(x: Tensor) -> Any:
        result = as_result(problem, torch.logsumexp(x.to(problem.dtype), problem.axes, keepdim))
        return (result, result.to(exact_dtype(problem.dtype), copy=True)) if problem.keeps_exact else result

    return run


def backward(problem: Problem) -> Callable[[Tensor, Tensor, Any], Tensor]:
    if problem.op != "logsumexp":
        native, dim = getattr(torch, f"_{problem.op}_backward_data"), problem.axes[0] if problem.axes else 0
        return lambda output, grad, _: as_result(problem, native(grad, output, dim, problem.dtype))
    kept = reduced_shape(problem.shape, problem.axes, keepdim=True)
    return lambda x, grad, exact: as_result(problem, (x - exact.view(kept)).exp_().mul_(grad.view(kept)))
