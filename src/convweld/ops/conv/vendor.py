"""Convolution's plans through PyTorch: in cuDNN or MIOpen, or, as the reference, in its native kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.ops.common.library import native_kernels
from convweld.ops.common.tensors import empty_nhwc, nhwc
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime.memory import Form, map_form
from convweld.runtime.steps import Plan, Step, delivered


class _Calls:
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

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return nhwc(torch.convolution(self._padded(x), w, None, *self._window), x.dtype)

    def data_gradient(self, dy: Tensor, w: Tensor, onto: Tensor | None) -> Tensor:
        unread = empty_nhwc(self._padded_shape, dy.dtype, dy.device)
        dx = self._backward(dy, unread, w, (True, False, False))[0]
        if any(self._surplus):
            dx = dx[:, :, : self._problem.input[2], : self._problem.input[3]]
        dx = nhwc(dx, dy.dtype)
        return dx if onto is None else dx.add_(onto)

    def weight_gradient(self, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        unread = empty_nhwc(self._problem.weight, x.dtype, x.device)
        dw.copy_(self._backward(dy, self._padded(x), unread, (False, True, False))[1])


def _call(problem: ConvProblem, stage: str, native: bool) -> tuple[str, Callable[..., Tensor]]:
    call = getattr(_Calls(problem), stage)
    return (f"native_{stage}", native_kernels()(call)) if native else (f"library_{stage}", call)


def forward(problem: ConvProblem, native: bool = False) -> Plan:
    name, call = _call(problem, "forward", native)
    steps = delivered(call, ("x", "w"), "y", copied=bool(problem.pitch))
    return Plan(
        name, ("x", "w"), ("y", "moments"), {"y": map_form(problem.output, problem.dtype, problem.pitch)}, steps
    )


def data_gradient(problem: ConvProblem, native: bool = False) -> Plan:
    (name, call), reads = _call(problem, "data_gradient", native), ("dy", "w", "onto")
    steps = delivered(call, reads, "dx", copied=bool(problem.pitch))
    return Plan(name, reads, ("dx",), {"dx": map_form(problem.input, problem.dtype, problem.pitch)}, steps)


def weight_gradient(problem: ConvProblem, native: bool = False) -> Plan:
    name, call = _call(problem, "weight_gradient", native)
    dw = Form(problem.weight, problem.weight_strides, problem.weight_dtype)
    return Plan(name, ("x", "dy"), ("dw",), {"dw": dw}, (Step(call, ("x", "dy", "dw")),))
