"""Convolution's plans through PyTorch: in the vendor's libraries or, as the reference, in its native kernels."""

import operator
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.ops.common.library import might_overrun, native_kernels
from convweld.ops.common.rows import rows_of
from convweld.ops.conv.geometry import is_product
from convweld.ops.conv.problem import ConvProblem
from convweld.ops.layout.api import conform, copier
from convweld.runtime.memory import Form, allocate, map_form
from convweld.runtime.steps import Plan, Step, delivered

# Every call into the library asks for several forms, and the host would work each out again.
_dense_form = lru_cache(maxsize=4096)(map_form)


def _seen_as(dense: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A channels-last tensor in this shape, with strides from which PyTorch can tell its layout."""
    strides = _dense_form(shape, dense.dtype).strides
    return dense if (dense.shape, dense.stride()) == (shape, strides) else dense.as_strided(shape, strides)


def _channels_last(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    return _seen_as(conform(result, _dense_form(result.shape, result.dtype)), shape)


class _Convolutions:
    """PyTorch pads evenly, so an uneven padding's surplus, at the end of each axis, is copied in."""

    def __init__(self, problem: ConvProblem) -> None:
        befores, surpluses = (
            [before for before, _ in problem.padding],
            [after - before for before, after in problem.padding],
        )
        self._problem, self._copy = problem, copier(map_form(problem.weight, problem.dtype))
        self._surplus = [amount for surplus in reversed(surpluses) for amount in (0, surplus)]
        self._padded_shape = (*problem.input[:2], *map(operator.add, problem.input[2:], surpluses))
        self._window = (problem.stride, befores, problem.dilation, False, [0] * len(befores), problem.groups)

    def _padded(self, x: Tensor) -> Tensor:
        x = _seen_as(x, self._problem.input)
        return F.pad(x, self._surplus) if any(self._surplus) else x

    def _backward(self, dy: Tensor, x: Tensor, w: Tensor, wanted: tuple[bool, bool, bool]) -> tuple[Tensor, ...]:
        dy = _seen_as(dy, self._problem.output)
        if might_overrun(w):
            dy, x, w = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (dy, x, w))
        return torch.ops.aten.convolution_backward.default(dy, x, w, None, *self._window, wanted)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        y = torch.convolution(self._padded(x), _seen_as(w, self._problem.weight), None, *self._window)
        return _channels_last(y, self._problem.unfolded_output)

    def data_gradient(self, dy: Tensor, w: Tensor, onto: Tensor | None) -> Tensor:
        # PyTorch wants an input only for its shape, and `onto` has that.
        lends = not (any(self._surplus) or self._problem.pitch)
        form = _dense_form(self._padded_shape, dy.dtype)
        unread = _seen_as(onto, form.shape) if onto is not None and lends else allocate(form, dy.device)
        dx = self._backward(dy, unread, _seen_as(w, self._problem.weight), (True, False, False))[0]
        if any(self._surplus):
            dx = dx[tuple(map(slice, self._problem.input))]
        dx = _channels_last(dx, self._problem.unfolded_input)
        return dx if onto is None else dx.add_(onto)

    def weight_gradient(self, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        unread = allocate(_dense_form(self._problem.weight, x.dtype), x.device)
        found = self._backward(dy, self._padded(x), unread, (False, True, False))[1]
        self._copy(dw, found.reshape(dw.shape) if self._problem.folded else found)


class _Products:
    """A linear layer or a 1×1 convolution, whose maps are matrices with a row a pixel."""

    def __init__(self, problem: ConvProblem) -> None:
        self._problem, self._rows = problem, rows_of(problem.input)
        # Only cuBLAS gives a product in float32, and from float16 not with every setting.
        self._widens = problem.device.kind == "cuda" and problem.dtype == torch.bfloat16

    def _matrix(self, dense: Tensor, pitch: int = 0) -> Tensor:
        return dense.as_strided((self._rows, dense.shape[1]), (pitch or dense.shape[1], 1))

    def _weights(self, dense: Tensor) -> Tensor:
        return _seen_as(dense, self._problem.weight[:2])

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return _seen_as(torch.mm(self._matrix(x), self._weights(w).T), self._problem.unfolded_output)

    def data_gradient(self, dy: Tensor, w: Tensor, onto: Tensor | None) -> Tensor:
        problem, operands = self._problem, (self._matrix(dy), self._weights(w))
        if onto is None:
            return _seen_as(torch.mm(*operands), problem.unfolded_input)
        if problem.overwrites and not problem.pitch:
            self._matrix(onto).addmm_(*operands)
            return onto
        return _seen_as(torch.addmm(self._matrix(onto, problem.pitch), *operands), problem.unfolded_input)

    def weight_gradient(self, x: Tensor, dy: Tensor, dw: Tensor) -> None:
        operands = self._matrix(dy).T, self._matrix(x)
        if not self._widens:
            dw.copy_(torch.mm(*operands).view(dw.shape))
        elif dw.dtype == torch.float32 and dw.is_contiguous():
            torch.mm(*operands, out_dtype=torch.float32, out=self._weights(dw))
        else:
            dw.copy_(torch.mm(*operands, out_dtype=torch.float32).view(dw.shape))


def _call(problem: ConvProblem, stage: str, native: bool) -> tuple[str, Callable[..., Tensor]]:
    multiplies = problem.is_linear if native else is_product(problem)
    call = getattr((_Products if multiplies else _Convolutions)(problem), stage)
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
