"""A chain as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import Activation
from convweld.ops.batch_norm.reference import through_mask
from convweld.ops.conv.geometry import unpack_stem
from convweld.ops.unit import launch, reference
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.launch import Kept
from convweld.ops.unit.plan import ChainPlan, LayerPlan
from convweld.runtime.context import Call, Context


def _groups(tensors: Sequence[Any], size: int) -> list[tuple[Any, ...]]:
    return [tuple(tensors[start : start + size]) for start in range(0, len(tensors), size)]


class Chain(torch.autograd.Function):
    """apply((plan, layers, sample_scale, context), x, z, *parameters), with each layer's four parameters in turn."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, z: Tensor | None, *parameters: Tensor | None) -> Tensor:
        ctx.plan, ctx.layers, sample_scale, ctx.context = call
        out, kept = launch.forward(ctx.plan, ctx.layers, x, z, sample_scale)
        # The inputs are for a second derivative. Each is kept only where stock would keep it, or where that derivative
        # has to flow to it, since the caller may change it in place otherwise.
        reads_z = z is not None and z.requires_grad and (ctx.plan.shortcut or kept[-1].residual is not None)
        inputs = (x if x.requires_grad else None, z if reads_z else None)
        ctx.save_for_backward(*inputs, *parameters, *[tensor for state in kept for tensor in state])
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kept = list(map(Kept._make, _groups(saved[len(needed) :], len(Kept._fields))))
        if not torch.is_grad_enabled():
            return None, *launch.backward(ctx.plan, ctx.layers, kept, gradient, needed, ctx.context)
        inputs = list(saved[: len(needed)])
        return None, *_differentiable_backward(ctx.plan, ctx.layers, inputs, kept, gradient, needed, ctx.context)


def _input_of(plan: LayerPlan, state: Kept) -> Tensor:
    """A layer's input as its kernels saw it."""
    if plan.problem is None:
        return state.y
    return state.x if state.x.shape == plan.problem.input else unpack_stem(plan.problem, state.x)


def _differentiable_backward(
    plan: ChainPlan,
    layers: Sequence[Layer],
    inputs: list[Any],
    kept: Sequence[Kept],
    gradient: Tensor,
    needed: Sequence[bool],
    context: Context,
) -> list[Tensor | None]:
    """Backward under create_graph=True: the reference runs forward again, advancing no statistic, and is differentiated."""
    pattern, autocast, tail = plan.problem.pattern, plan.problem.autocast, kept[len(plan.main) - 1]
    if inputs[0] is None:
        inputs[0] = _input_of(plan.main[0], kept[0])
    if inputs[1] is None:
        inputs[1] = _input_of(plan.shortcut, kept[-1]) if plan.shortcut else tail.residual
    # Aliases, so that a tensor that comes in twice, or that another input depends on, gets each gradient once.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    replayed = []
    for layer, parameters in zip(layers, _groups(inputs[2:], 4), strict=True):
        if layer.norm.batch_statistics:
            layer = layer._replace(norm=layer.norm._replace(running_mean=None, running_var=None, counter=None))
        replayed.append(layer.with_parameters(parameters))
    found: list[Tensor | None] = [None] * len(needed)
    if plan.problem.z and inputs[1] is None:  # the add is linear on either side of the mask, so z's value is not needed
        gradient = gradient if tail.mask is None else through_mask(gradient, tail.mask, pattern.after)
        found[1], pattern = gradient if needed[1] else None, pattern._replace(after=Activation())
    with torch.autocast(gradient.device.type, autocast, enabled=autocast is not None):
        out = reference.run(pattern, replayed, inputs[0], inputs[1], tail.sample_scale)
    places = [place for place, tensor in enumerate(inputs) if needed[place] and tensor is not None]
    if places:
        gradients = torch.autograd.grad(
            out, [inputs[place] for place in places], gradient.to(out.dtype), create_graph=True
        )
        for place, value in zip(places, gradients, strict=True):
            found[place] = value
    context.note(*(Call(call.op, "backward", "reference", "autograd", "create_graph=True") for call in plan.calls))
    return found
