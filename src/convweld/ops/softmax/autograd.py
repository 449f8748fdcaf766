"""The plans under autograd: as a Function for eager calls, and as library operators for torch.compile."""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import CHANNELS_LAST, is_channels_last, is_plain
from convweld.ops.softmax import plans, reference
from convweld.ops.softmax.problem import Ints, exact_dtype, reduced_shape
from convweld.runtime.context import Call, Context, state
from convweld.runtime.plans import cache
from convweld.runtime.registry import Stage
from convweld.runtime.torch_compat import has_storage, is_transformed


def _run_backward(
    op: str,
    source: Tensor,
    grad: Tensor,
    exact: Tensor | None,
    axes: Ints,
    input_dtype: torch.dtype,
    channels_last: bool,
    context: Context,
) -> Tensor:
    grad = grad.resolve_neg()
    if exact is not None:
        grad, exact = grad.contiguous(), exact.contiguous()
    stage = plans.backward(op, source, grad, exact, axes, input_dtype, channels_last, context.backend)
    return stage.perform(context, source, grad, exact)


class Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stage: Stage, dim: int | Ints | None, context: Context) -> Tensor:
        op = stage.call.op
        if op == "logsumexp":
            result, exact = stage.perform(context, x)
            ctx.save_for_backward(x, exact)
        else:
            result = stage.perform(context, x)
            ctx.save_for_backward(result, None)
        ctx.facts = (op, plans.axes_of(dim, x.dim()), x.dtype, is_channels_last(x), context)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        op, axes, input_dtype, channels_last, context = ctx.facts
        source, exact = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain(grad) or is_transformed() or not has_storage(grad):
            context.note(Call(op, "backward", "reference", "plain", "the gradient is differentiated or batched"))
            return reference.gradient(op, source, grad, None, axes).to(input_dtype), None, None, None
        return _run_backward(op, source, grad, exact, axes, input_dtype, channels_last, context), None, None, None


def _run_forward(op: str, x: Tensor, axes: Ints, keepdim: bool, dtype: torch.dtype, backend: str | None) -> Any:
    layout = (x.shape, x.stride(), x.dtype, x.device, not x.data_ptr() & 15)
    stage = cache.get(plans.forward, op, *layout, axes, keepdim, dtype, op == "logsumexp", backend)
    return stage.perform(state.context, x)


@torch.library.custom_op("convweld::softmax", mutates_args=())
def softmax_op(x: Tensor, axes: list[int], dtype: torch.dtype, log: bool, backend: str | None) -> Tensor:
    return _run_forward("log_softmax" if log else "softmax", x, tuple(axes), False, dtype, backend)


@softmax_op.register_fake
def _(x: Tensor, axes: list[int], dtype: torch.dtype, log: bool, backend: str | None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


@torch.library.custom_op("convweld::logsumexp", mutates_args=())
def logsumexp_op(
    x: Tensor, axes: list[int], dtype: torch.dtype, keepdim: bool, backend: str | None
) -> tuple[Tensor, Tensor]:
    """The result, and the same before rounding."""
    return _run_forward("logsumexp", x, tuple(axes), keepdim, dtype, backend)


@logsumexp_op.register_fake
def _(x: Tensor, axes: list[int], dtype: torch.dtype, keepdim: bool, backend: str | None) -> tuple[Tensor, Tensor]:
    shape = reduced_shape(x.shape, tuple(axes), keepdim)
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=exact_dtype(dtype))


@torch.library.custom_op("convweld::softmax_backward", mutates_args=())
def backward_op(
    op: str,
    source: Tensor,
    grad: Tensor,
    exact: Tensor | None,
    axes: list[int],
    input_dtype: torch.dtype,
    channels_last: bool,
    backend: str | None,
) -> Tensor:
    context = state.context._replace(backend=backend)
    return _run_backward(op, source, grad, exact, tuple(axes), input_dtype, channels_last, context)


@backward_op.register_fake
def _(
    op: str,
    source: Tensor,
    grad: Tensor,
    exact: Tensor | None,
    axes: list[int],
    input_dtype: torch.dtype,
    channels_last: bool,
    backend: str | None,
) -> Tensor:
    layout = CHANNELS_LAST if channels_last else torch.contiguous_format
    return torch.empty_like(source, dtype=input_dtype, memory_format=layout)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, axes, _, log, backend = inputs
    if isinstance(output, Tensor):
        op = "log_softmax" if log else "softmax"
        ctx.save_for_backward(output, None)
    else:
        op = "logsumexp"
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(x, output[1])
    ctx.facts = (op, axes, x.dtype, is_channels_last(x), backend)


def _differentiate(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    op, axes, input_dtype, channels_last, backend = ctx.facts
    source, exact = ctx.saved_tensors
    if torch.is_grad_enabled():
        found = reference.gradient(op, source, grad, None, tuple(axes)).to(input_dtype)
    else:
        found = backward_op(op, source, grad, exact, axes, input_dtype, channels_last, backend)
    return found, None, None, None, None


softmax_op.register_autograd(_differentiate, setup_context=_keep)
logsumexp_op.register_autograd(_differentiate, setup_context=_keep)
