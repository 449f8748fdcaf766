"""Running a chain: the one entry point for modules and for fused models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.library import tf32_allowed
from convweld.ops.common.tensors import (
    CHANNELS_LAST,
    autocast_dtype,
    is_channels_last,
    is_plain,
    is_transformed,
    is_transformed_while_compiling,
)
from convweld.ops.unit import reference
from convweld.ops.unit.ahead import Followers, compile_onward
from convweld.ops.unit.autograd import Chain, node_with_mask, run_forward
from convweld.ops.unit.chain import Layer, Pattern
from convweld.ops.unit.plan import ChainPlan, plan_chain
from convweld.ops.unit.problem import ChainProblem, facts, layer_facts
from convweld.runtime import plans
from convweld.runtime.context import Call, Context, state

# Function.apply without its Python wrapper, which looks for torch.func transforms: `is_transformed` has done that.
_apply_chain = super(torch.autograd.Function, Chain).apply


def plan_for(
    pattern: Pattern,
    layers: Sequence[Layer],
    x: Tensor,
    z: Tensor | None,
    sample_scale: Tensor | None,
    differentiable: bool,
    masks_input: bool,
    named: str | None,
    followers: Followers,
) -> ChainPlan:
    autocast = autocast_dtype("cuda" if x.is_cuda else x.device.type)
    flags = (autocast, tf32_allowed(), differentiable, masks_input)
    given = [x, None if z is x else z, sample_scale]
    hint: list[Any] = [pattern, flags, named, x.shape, z is x]
    for weight, bias, window, norm, gate in layers:
        given += (weight, bias, *norm[:5], *gate[:4]) if gate else (weight, bias, *norm[:5])
        hint += (window, norm[5:9], norm.group is None, gate and gate[4:])
    key = (*hint, None if weight is None else weight.shape, *map(type, given))
    tensors = [tensor for tensor in given if tensor is not None]
    plan = plans.cache.recall(key, tensors)
    if plan is None:
        problem = ChainProblem(pattern, layer_facts(layers), facts(x), facts(z), z is x, facts(sample_scale), *flags)
        plan = plans.cache.get(plan_chain, problem, named)
        compile_onward(plan, followers, named)
        plans.cache.remember(key, tensors, plan)
    return plan


def _watcher(context: Context, reason: str) -> reference.Watcher | None:
    """Records the reference's stages. Its convolutions are PyTorch's, as the vendor back end's are."""

    def watch(op: str, output: Tensor) -> None:
        backend = "vendor" if op != "batch_norm" and context.backend == "vendor" else "reference"
        context.note(Call(op, "forward", backend, f"torch_{op}", reason))
        if output.grad_fn is not None:
            output.grad_fn.register_hook(lambda *_: context.note(Call(op, "backward", backend, "autograd", reason)))

    return watch if context.recordings else None


def run_chain(
    pattern: Pattern,
    layers: Sequence[Layer],
    x: Tensor,
    z: Any = None,
    sample_scale: Tensor | None = None,
    *,
    private: bool = False,
    followers: Followers = tuple,
) -> Tensor:
    """Run the layers, the shortcut's last, as `Pattern` describes. `private` promises that nothing else sees x."""
    if torch.compiler.is_compiling():
        if is_transformed_while_compiling() or any(layer.norm.group is not None for layer in layers):
            return reference.run(pattern, layers, x, z, sample_scale)
        from convweld.ops.unit.library import run_compiled  # importing it loads Dynamo

        return run_compiled(pattern, layers, x, z, sample_scale)
    context = state.context
    if not (is_plain(x) and (z is None or is_plain(z))) or is_transformed():
        watch = _watcher(context, "a tensor subclass, a number or a function transform needs standard operators")
        return reference.run(pattern, layers, x, z, sample_scale, watch)
    inputs = [x, z]
    for layer in layers:
        inputs += layer.parameters
    differentiable = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    earlier = node_with_mask(x) if private and differentiable else None
    plan = plan_for(
        pattern, layers, x, z, sample_scale, differentiable, earlier is not None, context.backend, followers
    )
    if not plan.main:
        if pattern.channels_last:
            x = x.contiguous(memory_format=CHANNELS_LAST)
        out = reference.run(pattern, layers, x, z, sample_scale, _watcher(context, plan.reason))
        return out.contiguous(memory_format=CHANNELS_LAST) if pattern.channels_last and out.dim() == 4 else out
    if differentiable:
        out = _apply_chain((plan, layers, sample_scale, context, earlier), *inputs)
    else:
        out = run_forward(plan, layers, x, z, sample_scale)[0]
    context.note(*plan.calls)
    return out if pattern.channels_last or is_channels_last(x) else out.contiguous()
