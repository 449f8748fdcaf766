"""Plans through PyTorch's convolution: in cuDNN or MIOpen, or, as the reference, in its native kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from convweld.ops.common.library import native_kernels
from convweld.ops.common.tensors import dense
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime.memory import Form
from convweld.runtime.steps import Plan, delivered


def pad_uneven(x: Tensor, padding: Any) -> tuple[Tensor, list[int]]:
    """PyTorch pads both ends of an axis alike. Returns `x` with any other padding applied, and what is left to do."""
    if all(before == after for before, after in padding):
        return x, [before for before, _ in padding]
    return functional.pad(x, [amount for pair in padding[::-1] for amount in pair]), [0] * len(padding)


def geometry(problem: DepthwiseProblem, even: list[int]) -> tuple[Any, ...]:
    """The arguments of `torch.convolution` that follow its tensors."""
    return problem.stride, even, problem.dilation, False, (0,) * len(even), problem.input[1]


def crop(problem: DepthwiseProblem, padded: Tensor, even: list[int]) -> Tensor:
    """Undo `pad_uneven`."""
    for axis, (before, _) in enumerate(problem.padding):
        padded = padded.narrow(2 + axis, before - even[axis], problem.input[2 + axis])
    return padded


def channel_sums(dy: Tensor) -> Tensor:
    return dy.sum((0, *range(2, dy.dim())))


def _widened(run: Callable[..., Tensor], dtype: torch.dtype | None, *operands: Tensor | None) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return run(*(None if operand is None else operand.float() for operand in operands)).to(dtype)


def _plan(
    problem: DepthwiseProblem,
    native: bool,
    run: Callable[..., Tensor],
    reads: tuple[str, ...],
    writes: tuple[str, ...],
    form: Form | None = None,
) -> Plan:
    """`run` gives the first of `writes`. With a form, it is copied to its destination if the problem has a pitch."""
    run = native_kernels()(run) if native and problem.device.is_gpu else run
    might_hang = problem.device.kind == "cpu" and problem.dtype == torch.float16  # see the function of that name
    sums_narrowly = native and writes[0] == "dw" and len(problem.input) == 5 and problem.dtype.itemsize == 2
    if might_hang or sums_narrowly:
        run = partial(_widened, run, form and form.dtype)
    steps = delivered(run, reads, writes[0], copied=bool(form and problem.pitch))
    return Plan("native" if native else "library", reads, writes, {writes[0]: form} if form else {}, steps)


def forward(problem: DepthwiseProblem, native: bool = False) -> Plan:
    def run(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        x, even = pad_uneven(x, problem.padding)
        return torch.convolution(x, w, bias, *geometry(problem, even)).contiguous(memory_format=problem.memory_format)

    return _plan(problem, native, run, ("x", "w", "bias"), ("y", "moments"), problem.written(problem.output))


def data_gradient(problem: DepthwiseProblem, native: bool = False) -> Plan:
    padded, even = pad_uneven(torch.empty(problem.input, device="meta"), problem.padding)

    def run(dy: Tensor, w: Tensor, onto: Tensor | None) -> Tensor:
        x = torch.empty(padded.shape, dtype=dy.dtype, device=dy.device, memory_format=problem.memory_format)
        dx = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry(problem, even), (True, False, False))[0]
        dx = crop(problem, dx, even)
        if onto is not None:
            return dense(onto + dx, dx.dtype, problem.memory_format)
        if dx.shape == padded.shape:
            return dx.contiguous(memory_format=problem.memory_format)
        return dx.clone(memory_format=problem.memory_format)

    return _plan(problem, native, run, ("dy", "w", "onto"), ("dx",), problem.written(problem.input))


def weight_gradient(problem: DepthwiseProblem, native: bool = False) -> Plan:
    def run(x: Tensor, dy: Tensor) -> Tensor:
        x, even = pad_uneven(x, problem.padding)
        w = x.new_empty(problem.weight)
        dw = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry(problem, even), (False, True, False))[1]
        if (dw.dtype, dw.stride()) == (problem.weight_dtype, problem.weight_strides):
            return dw
        return dw.new_empty_strided(problem.weight, problem.weight_strides, dtype=problem.weight_dtype).copy_(dw)

    return _plan(problem, native, run, ("x", "dy"), ("dw", "db"))


def bias_gradient(problem: DepthwiseProblem, native: bool = False) -> Plan:
    return _plan(problem, native, lambda dy: channel_sums(dy).to(problem.bias_dtype), ("dy",), ("db",))
