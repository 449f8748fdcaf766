"""Running planned passes on a user's tensors, and the autograd node of eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import dense, has_no_memory
from convweld.ops.depthwise import reference
from convweld.ops.depthwise.passes import OP, Passes
from convweld.runtime.context import Call, Context, state

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def run_forward(passes: Passes, x: Tensor, w: Tensor, bias: Tensor | None, context: Context) -> Tensor:
    """`x` is dense and `w` is packed."""
    if bias is not None:
        bias = dense(bias, x.dtype, torch.contiguous_format)
    return passes.forward.perform(context, x, w, bias)[0]


def run_backward(passes: Passes, x: Any, w: Any, dy: Tensor, needed: Sequence[bool], context: Context) -> Gradients:
    """The needed gradients of input, weight and bias. The first needs only `w`, and the second only `x`."""
    dy = dense(dy, passes.problem.dtype, passes.problem.memory_format)
    dx = dw = db = None
    if needed[0]:
        dx = passes.data_gradient.perform(context, dy, w)
    if needed[1]:
        dw, db = passes.weight_gradient.perform(context, x, dy)
    if needed[2] and db is None and passes.bias_gradient is not None:
        db = passes.bias_gradient.perform(context, dy)
    return dx, dw, db if needed[2] else None


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, passes: Passes) -> Tensor:
        ctx.passes, ctx.context, ctx.packed = passes, state.context, passes.pack(weight)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return run_forward(passes, x, ctx.packed, bias, ctx.context)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        problem, needed = ctx.passes.problem, ctx.needs_input_grad
        if torch.is_grad_enabled() or has_no_memory(dy):
            ctx.context.note(Call(OP, "backward", "reference", "native", "the gradient needs standard operators"))
            return *reference.gradients(problem, x, weight, dy, needed), None
        # Saved-tensor hooks may hand back other strides or another alignment than they were given.
        x = None if x is None else dense(x, problem.dtype, problem.memory_format)
        return *run_backward(ctx.passes, x, ctx.packed, dy, needed, ctx.context), None
