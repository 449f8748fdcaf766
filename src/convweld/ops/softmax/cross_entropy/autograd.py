"""The plans under autograd: as a Function for eager calls, and as library operators for torch.compile."""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import has_no_memory
from convweld.ops.softmax.cross_entropy import reference
from convweld.ops.softmax.cross_entropy.passes import planned
from convweld.ops.softmax.cross_entropy.problem import OP, Settings, loss_shape, saved_length
from convweld.ops.softmax.problem import exact_dtype
from convweld.runtime.context import Call, Context, state


def run_forward(
    logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings, saves: bool, context: Context
) -> tuple[Tensor, Any]:
    given = logits, target, weight, settings
    return planned("forward", *given, saves, context.backend).perform(context, *given)


def _run_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    settings: Settings,
    grad: Tensor,
    saved: Tensor,
    context: Context,
) -> Tensor:
    given = logits, target, weight, settings
    return planned("backward", *given, True, context.backend).perform(context, *given, grad.resolve_neg(), saved)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, settings: Settings, context: Context
    ) -> Tensor:
        loss, saved = run_forward(logits, target, weight, settings, True, context)
        ctx.save_for_backward(logits, target, weight, saved)
        ctx.settings, ctx.context = settings, context
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, target, weight, saved = ctx.saved_tensors
        if torch.is_grad_enabled() or has_no_memory(grad):
            ctx.context.note(Call(OP, "backward", "reference", "plain", "the gradient is differentiated or batched"))
            found = reference.gradient(logits, target, weight, ctx.settings, grad)
        else:
            found = _run_backward(logits, target, weight, ctx.settings, grad, saved, ctx.context)
        return found, None, None, None, None


@torch.library.custom_op("convweld::cross_entropy", mutates_args=())
def forward_op(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    """The loss, and what backward needs."""
    settings = Settings(ignore_index, reduction, smoothing, dtype)
    return run_forward(logits, target, weight, settings, True, state.context._replace(backend=backend))


@forward_op.register_fake
def _(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    dtype: torch.dtype,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    loss = logits.new_empty(loss_shape(logits.shape, reduction), dtype=dtype)
    return loss, logits.new_empty(saved_length(logits.shape), dtype=exact_dtype(logits.dtype))


@torch.library.custom_op("convweld::cross_entropy_backward", mutates_args=())
def backward_op(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    saved: Tensor,
    grad: Tensor,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    backend: str | None,
) -> Tensor:
    settings = Settings(ignore_index, reduction, smoothing, grad.dtype)
    return _run_backward(logits, target, weight, settings, grad, saved, state.context._replace(backend=backend))


@backward_op.register_fake
def _(logits: Tensor, target: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(target if target.is_floating_point() else logits, dtype=logits.dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, weight, *settings, ctx.backend = inputs
    ctx.settings = Settings(*settings)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(logits, target, weight, output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (logits, target, weight, saved), settings = ctx.saved_tensors, ctx.settings
    if torch.is_grad_enabled():
        found = reference.gradient(logits, target, weight, settings, grad)
    else:
        options = settings.ignore_index, settings.reduction, settings.smoothing
        found = backward_op(logits, target, weight, saved, grad, *options, ctx.backend)
    return found, *[None] * 7


forward_op.register_autograd(_differentiate, setup_context=_keep)
