"""The registered kernels, and the step from a call's description to its plan."""

import torch
from torch import Tensor

from convweld.ops.softmax import reference, vendor
from convweld.ops.softmax.problem import DTYPES, OPS, Ints, Operand, Problem, dense_strides, other_dims, reduced_shape
from convweld.runtime.device import describe
from convweld.runtime.errors import InputError
from convweld.runtime.plans import cache
from convweld.runtime.registry import Deferred, Kernel, Stage, registry

for _op in OPS:
    for _stage in ("forward", "backward"):
        registry.register(Kernel(_op, _stage, "triton", _op, Deferred("convweld.ops.softmax.launch:build"), DTYPES))
        registry.register(Kernel(_op, _stage, "vendor", "native", getattr(vendor, _stage), DTYPES))
        registry.register(Kernel(_op, _stage, "reference", "plain", getattr(reference, _stage), DTYPES))


def axes_of(dim: int | Ints | None, rank: int) -> Ints:
    """The axes in ascending order. None and () stand for all; a 0-d tensor accepts 0 and −1, and has none."""
    if dim is None or dim == ():
        return tuple(range(rank))
    count = max(rank, 1)
    axes: list[int] = []
    for given in dim if isinstance(dim, tuple) else (dim,):
        if not -count <= given < count:
            raise IndexError(
                f"dim: Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {given})"
            )
        if given % count in axes:
            raise InputError(f"dim {given % count} appears multiple times in the list of dims")
        axes.append(given % count)
    return tuple(sorted(axes)) if rank else ()


def forward(
    op: str,
    shape: Ints,
    strides: Ints,
    dtype: torch.dtype,
    device: torch.device,
    aligned: bool,
    dim: int | Ints | None,
    keepdim: bool,
    result_dtype: torch.dtype,
    keeps_exact: bool,
    backend: str | None,
) -> Stage:
    shape, rank = tuple(shape), len(shape)
    axes = axes_of(dim, rank)
    reduces = op == "logsumexp"
    result = Operand(dense_strides(shape, other_dims(rank, axes) if reduces else range(rank)), result_dtype)
    result_shape = reduced_shape(shape, axes, keepdim) if reduces else shape
    source = Operand(strides, dtype, aligned)
    problem = Problem(op, shape, axes, result_dtype, describe(device), source, result, result_shape, None, keeps_exact)
    return registry.plan(op, "forward", problem, backend, strict=True)


def _backward(
    op: str,
    shape: Ints,
    device: torch.device,
    axes: Ints,
    source: Operand,
    grad: Operand,
    exact_aligned: bool,  # only a part of the key
    input_dtype: torch.dtype,
    channels_last: bool,
    backend: str | None,
) -> Stage:
    shape, rank = tuple(shape), len(shape)
    if op == "logsumexp":
        grad = grad._replace(strides=dense_strides(shape, other_dims(rank, axes)))
    result = Operand(dense_strides(shape, (0, 2, 3, 1) if channels_last else range(rank)), input_dtype)
    problem = Problem(op, shape, axes, grad.dtype, describe(device), source, result, shape, grad)
    return registry.plan(op, "backward", problem, backend, strict=True)


def backward(
    op: str,
    source: Tensor,
    grad: Tensor,
    exact: Tensor | None,
    axes: Ints,
    input_dtype: torch.dtype,
    channels_last: bool,
    backend: str | None,
) -> Stage:
    """For logsumexp, `grad` and `exact` must be contiguous."""
    operands = [Operand(tensor.stride(), tensor.dtype, not tensor.data_ptr() & 15) for tensor in (source, grad)]
    exact_aligned = exact is None or not exact.data_ptr() & 15
    key = (op, source.shape, source.device, axes, *operands, exact_aligned, input_dtype, channels_last, backend)
    return cache.get(_backward, *key)
