"""A chain as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm.problem import Activation
from convweld.ops.batch_norm.reference import through_mask
from convweld.ops.common.tensors import nhwc
from convweld.ops.conv.geometry import unpack_stem
from convweld.ops.unit import reference
from convweld.ops.unit.backward import backward
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.forward import Kept, forward, unflatten
from convweld.ops.unit.plan import ChainPlan, LayerPlan
from convweld.runtime.context import Call, Context
from convweld.runtime.replay import with_strides

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _gate_tensors(layers: Sequence[Layer]) -> list[Tensor | None]:
    return [tensor for layer in layers if layer.gate for tensor in layer.gate[:4]]


def run_forward(
    plan: ChainPlan, layers: Sequence[Layer], x: Tensor, z: Tensor | None, sample_scale: Tensor | None
) -> Sequence[Any]:
    if plan.replays is None:
        return forward(plan, layers, x, z, sample_scale)
    inputs = [x, z, sample_scale, *_gate_tensors(layers)]
    for weight, bias, _, norm, _ in layers:
        inputs += (weight, bias, *norm[:5])
    return plan.replays[None](inputs, forward, plan, layers, x, z, sample_scale)


def run_backward(
    plan: ChainPlan,
    layers: Sequence[Layer],
    kept: Sequence[Tensor | None],
    gradient: Tensor,
    needed: tuple[bool, ...],
    context: Context,
    masked: bool = False,
    input_mask: Tensor | None = None,
) -> Sequence[Tensor | None]:
    gradient = nhwc(gradient, plan.main[-1].step.norm.out_dtype)
    arguments = (plan, layers, kept, gradient, needed, context, masked, input_mask)
    if plan.replays is None or context.recordings:
        return backward(*arguments)
    inputs = (gradient, input_mask, *kept, *_gate_tensors(layers))
    return plan.replays[needed, masked, input_mask is None](inputs, backward, *arguments)


def node_with_mask(x: Tensor) -> Any:
    """The node of the chain that made x, if it would like x's gradient with its mask applied.

    That is not x's true gradient, so the caller must be x's only reader. Applying the mask twice does no harm, and the
    node applies it to any gradient but the very tensor that it is handed as `masked_gradient`.
    """
    node: Any = x.grad_fn
    return node if type(node) is _NODE and node.call[0].offers_mask and node.call[-1] is None else None


def _mask_of(node: Any) -> Tensor:
    plan = node.call[0]
    return unflatten(node.saved_tensors[plan.starts[-1] :])[len(plan.main) - 1].mask  # type: ignore[return-value]


class Chain(torch.autograd.Function):
    """apply((plan, layers, sample_scale, context, earlier), x, z, *parameters), with each layer's parameters in turn.

    `earlier` comes from `node_with_mask`.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, z: Tensor | None, *parameters: Tensor | None) -> Tensor:
        plan, layers, sample_scale = call[:3]
        out, *kept = run_forward(plan, layers, x, z, sample_scale)
        # The inputs are for a second derivative. Each is kept only where stock would keep it, or where that derivative
        # has to flow to it, since the caller may change it in place otherwise.
        reads_z = z is not None and z.requires_grad and (plan.shortcut or plan.main[-1].step.norm.tail.rereads_residual)
        ctx.save_for_backward(x if x.requires_grad else None, z if reads_z else None, *parameters, *kept)
        # Hooks on saved tensors, as for offloading, may hand them back in another layout.
        hooked = _saved_tensor_hooks(True) is not None
        ctx.call = (*call, [tensor is not None and tensor.stride() for tensor in kept] if hooked else None)
        ctx.masked_gradient = None
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, layers, _, context, earlier, strides = ctx.call
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        kept = saved[len(needed) :]
        masked, ctx.masked_gradient = ctx.masked_gradient is gradient, None
        if torch.is_grad_enabled():
            inputs = list(saved[: len(needed)])
            return None, *_differentiable_backward(plan, layers, inputs, unflatten(kept), gradient, needed, context)
        if strides:
            kept = [
                with_strides(tensor, stride) if stride else None for tensor, stride in zip(kept, strides, strict=True)
            ]
        input_mask = _mask_of(earlier) if plan.masks_input else None
        found = run_backward(plan, layers, kept, gradient, needed, context, masked, input_mask)
        if plan.masks_input:
            earlier.masked_gradient = found[0]
        return None, *found


_NODE = Chain._backward_cls


def input_of(plan: LayerPlan, state: Kept) -> Tensor:
    """A layer's input as its kernels saw it."""
    if (conv := plan.step.conv) is None:
        return state.y
    return state.x if state.x.shape == conv.input else unpack_stem(conv, state.x)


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
        replayed.append(layer.with_parameters(inputs[plan.starts[index] : plan.starts[index + 1]]))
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
