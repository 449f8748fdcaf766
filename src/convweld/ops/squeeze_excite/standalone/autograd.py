"""Two nodes with the user's own small network between them, that write the map's gradient in one pass.

That gradient is g · scale + d(mean) / pixels. `Scale` learns g first, and `Squeeze` learns d(mean) last.
So `Squeeze` has two more outputs, which hold no data and which only `Scale` takes: as their "gradients" it sends g and
the scale back.
"""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import has_no_memory
from convweld.runtime.context import Context
from convweld.runtime.registry import Stage


def _needs_standard_operators(*gradients: Tensor | None) -> bool:
    return torch.is_grad_enabled() or any(each is not None and has_no_memory(each) for each in gradients)


class Squeeze(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stages: tuple[Stage, Stage], context: Context) -> tuple[Tensor, Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.stage, ctx.context = stages[1], context
        mean = stages[0].run.sums(x, None)
        return mean, x.new_empty_strided(x.shape, (0, 0, 0, 0)), torch.empty_like(mean)

    @staticmethod
    def backward(ctx: Any, at_mean: Any, gradient: Any, scale: Any) -> tuple[Tensor | None, None, None]:
        if at_mean is None and gradient is None:
            return None, None, None
        if not _needs_standard_operators(at_mean, gradient):
            ctx.context.note(ctx.stage.call)
            return ctx.stage.run.scale(gradient, scale, at_mean), None, None
        shape = ctx.stage.run.problem.shape
        spread = 0 if at_mean is None else (at_mean / (shape[2] * shape[3])).expand(shape)
        return spread if gradient is None else gradient * scale + spread, None, None  # type: ignore[return-value]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, for_gradient: Tensor, for_scale: Tensor, run: Any) -> Tensor:
        ctx.save_for_backward(x, scale)
        ctx.run = run
        return run.scale(x, scale, None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        standard = _needs_standard_operators(gradient)
        at_scale = (gradient * x).sum((2, 3), keepdim=True) if standard else ctx.run.sums(gradient, x)
        return None, at_scale, gradient, scale, None
