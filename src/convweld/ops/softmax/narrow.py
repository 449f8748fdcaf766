"""A softmax whose result is as narrow as its input, and whose gradient is as exact as if it were in float32."""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import has_no_memory
from convweld.ops.layout.api import conform
from convweld.ops.softmax.api import softmax
from convweld.runtime.context import entered, state
from convweld.runtime.memory import form_of


class NarrowSoftmax(torch.autograd.Function):
    """It keeps the input, and backward takes the softmax again. From rounded probabilities, the gradient of a row with
    one large one would lose all its digits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.dim, ctx.context = dim, state.context
        return softmax(x, dim, x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,), twice = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad(), entered(ctx.context):
            x = x.view_as(x)
            wide = softmax(x, ctx.dim, torch.float32)
        gradient = gradient.float() if has_no_memory(gradient) else conform(gradient, form_of(wide))
        return torch.autograd.grad(wide, x, gradient, create_graph=twice)[0], None
