"""A chain as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import Activation
from convweld.ops.batch_norm.reference import through_mask
from convweld.ops.common.tensors import nhwc
from convweld.ops.conv.geometry import unpack_stem
from convweld.ops.unit import launch, reference
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.launch import Kept
from convweld.ops.unit.plan import ChainPlan, LayerPlan
from convweld.runtime.context import Call, Context
from convweld.runtime.replay import with_strides

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def run_forward(
    plan: ChainPlan, layers: Sequence[Layer], x: Tensor, z: Tensor | None, sample_scale: Tensor | None
) -> Sequence[Any]:
    if plan.replays is None:
        return launch.forward(plan, layers, x, z, sample_scale)
    inputs = [x, z, sample_scale]
    for weight, bias, _, norm in layers:
        inputs += (weight, bias, *norm[:5])
    return plan.replays[None](inputs, launch.forward, plan, layers, x, z, sample_scale)


def run_backward(
    plan: ChainPlan,
    layers: Sequence[Layer],
    kept: Sequence[Tensor | None],
    gradient: Tensor,
    needed: tuple[bool, ...],
    context: Context,
) -> Sequence[Tensor | None]:
    gradient = nhwc(gradient, plan.main[-1].backward.problem.out_dtype)
    arguments = (plan, layers, kept, gradient, needed, context)
    if plan.replays is None or context.recordings:
        return launch.backward(*arguments)
    return plan.replays[needed]((gradient, *kept), launch.backward, *arguments)


class Chain(torch.autograd.Function):
    """apply((plan, layers, sample_scale, context), x, z, *parameters), with each layer's four parameters in turn."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, z: Tensor | None, *parameters: Tensor | None) -> Tensor:
        plan, layers, sample_scale, _ = call
        out, *kept = run_forward(plan, layers, x, z, sample_scale)
        # The inputs are for a second derivative. Each is kept only where stock would keep it, or where that derivative
        # has to flow to it, since the caller may change it in place otherwise.
        reads_z = (
            z is not None and z.requires_grad and (plan.shortcut or plan.main[-1].forward.problem.tail.rereads_residual)
        )
        ctx.save_for_backward(x if x.requires_grad else None, z if reads_z else None, *parameters, *kept)
        # Hooks on saved tensors, as for offloading, may hand them back in another layout.
        hooked = _saved_tensor_hooks(True) is not None
        ctx.call = (*call, [tensor is not None and tensor.stride() for tensor in kept] if hooked else None)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, layers, _, context, strides = ctx.call
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kept = saved[len(needed) :]
        if torch.is_grad_enabled():
            inputs = list(saved[: len(needed)])
            return None, *_differentiable_backward(
                plan, layers, inputs, launch.unflatten(kept), gradient, needed, context
            )
        if strides:
            kept = [
                with_strides(tensor, stride) if stride else None for tensor, stride in zip(kept, strides, strict=True)
            ]
        return None, *run_backward(plan, layers, kept, gradient, needed, context)


def input_of(plan: LayerPlan, state: Kept) -> Tensor:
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
    """Backward under create_graph=True: differentiate the reference, run again with no statistic advanced."""
    pattern, autocast, tail = plan.problem.pattern, plan.problem.autocast, kept[len(plan.main) - 1]
    if inputs[0] is None:
        inputs[0] = input_of(plan.main[0], kept[0])
    if inputs[1] is None:
        inputs[1] = input_of(plan.shortcut, kept[-1]) if plan.shortcut else tail.residual
    # Aliases, so that a tensor that comes in twice, or that another input depends on, gets each gradient once.
    inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
    replayed = []
    for index, layer in enumerate(layers):
        if layer.norm.batch_statistics:
            layer = layer._replace(norm=layer.norm._replace(running_mean=None, running_var=None, counter=None))
        replayed.append(layer.with_parameters(tuple(inputs[2 + 4 * index : 6 + 4 * index])))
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
