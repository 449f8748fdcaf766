"""Planning a chain: where each piece of work rides, and on which kernels."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from convweld.ops.batch_norm import passes as norm_passes
from convweld.ops.batch_norm.problem import Activation
from convweld.ops.common.tensors import FLOATS, compute_dtype
from convweld.ops.conv import passes as conv_passes
from convweld.ops.conv.problem import ConvPasses, ConvProblem, is_stem
from convweld.ops.depthwise import passes as depthwise_passes
from convweld.ops.fold.passes import folds, plan_fold
from convweld.ops.fold.problem import FoldProblem
from convweld.ops.unit.problem import ChainProblem, LayerFacts, Step, check
from convweld.runtime.context import Call
from convweld.runtime.device import describe, triton_refusals
from convweld.runtime.errors import BackendError
from convweld.runtime.replay import Replay

# The last two stand for plain tensors while torch.compile traces.
_OWN_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


class LayerPlan(NamedTuple):
    problem: ConvProblem | None
    conv: ConvPasses | None
    forward: Any  # batch_norm.launch.Forward
    backward: Any  # batch_norm.launch.Backward
    backward_calls: tuple[Call, ...]  # the norm's; for a folded layer, also its weight's and its input's
    epilogue: Any = None  # conv.launch.Forward, if the convolution applies the norm and its tail
    fold: Any = None  # fold.launch.Fold, if the convolution's output is never stored


@dataclass(frozen=True)
class ChainPlan:
    problem: ChainProblem
    main: tuple[LayerPlan, ...] = ()  # empty if the reference runs the chain
    shortcut: LayerPlan | None = None
    shares_input: bool = False  # z is x, and one convolution's data gradient takes the other gradient in
    calls: tuple[Call, ...] = ()
    reason: str = ""  # why the reference runs it
    # For forward (under None) and for each set of wanted gradients; None if the passes do more than a replay repeats.
    replays: defaultdict[Any, Replay] | None = None


def _unsupported(problem: ChainProblem, steps: list[Step]) -> str | None:
    last, z, scale = steps[len(problem.pattern.acts) - 1].norm, problem.z, problem.sample_scale
    if z and tuple(steps[-1].norm.shape if problem.pattern.shortcut else z.shape) != last.shape:
        return "the add broadcasts"
    if z and z.dtype not in FLOATS:
        return f"no kernel for {z.dtype}"
    if scale and (scale.shape != (last.shape[0], 1, 1, 1) or scale.strides[0] != 1):
        return "the scale is not one number a sample"
    for layer in problem.layers:
        tensors = [tensor for tensor in (layer.weight, layer.bias, *layer.norm) if tensor]
        if any(tensor.kind not in _OWN_TENSORS for tensor in tensors):
            return "a weight is a tensor subclass"
        if any(tensor.device != problem.x.device for tensor in tensors):
            return "num_batches_tracked is on another device"
        if any(len(tensor.shape) == 1 and tensor.shape[0] > 1 and tensor.strides != (1,) for tensor in tensors):
            return "a per-channel vector is strided"
        if bool(layer.norm[2]) != bool(layer.norm[3]):
            return "the norm has one running statistic without the other"
    return None


def _connect(problem: ChainProblem, steps: list[Step]) -> list[Step]:
    """Give the last layer its add, and let each earlier one write the dtype that the next one takes."""
    pattern, last = problem.pattern, len(problem.pattern.acts) - 1
    steps = list(steps)
    for index in range(last):
        if following := steps[index + 1].conv:
            steps[index] = steps[index]._replace(norm=replace(steps[index].norm, out_dtype=following.dtype))
    norm = steps[last].norm
    tail, out_dtype = norm.tail._replace(scaled=problem.sample_scale is not None), norm.out_dtype
    if problem.z:
        added = steps[-1].norm.out_dtype if pattern.shortcut else problem.z.dtype
        # A frozen shortcut that needs no gradient is finished in its own epilogue, and then is a plain residual.
        normed = pattern.shortcut and (problem.differentiable or problem.layers[-1].batch_statistics)
        residual = steps[-1].norm.dtype if normed else added
        tail = tail._replace(residual=residual, residual_normed=normed, after=pattern.after)
        out_dtype = out_dtype if pattern.adds_in_place else torch.promote_types(out_dtype, added)
    steps[last] = steps[last]._replace(norm=replace(norm, tail=tail, out_dtype=out_dtype))
    return steps


def _sharer(problem: ChainProblem, steps: list[Step]) -> int | None:
    """If z is x: the layer whose data gradient can be added onto the other path's."""
    first, last = steps[0].conv, steps[-1].conv
    if not problem.z_is_x or first is None or is_stem(first):
        return None
    if problem.pattern.shortcut:
        return len(steps) - 1 if last and not is_stem(last) and not last.is_depthwise else None
    same_dtypes = problem.x.dtype == compute_dtype(problem.x.dtype, problem.autocast) == steps[-1].norm.out_dtype
    return 0 if same_dtypes and not first.is_depthwise else None


def _folded(step: Step, facts: LayerFacts, named: str | None) -> Step:
    """The step with its convolution folded into its norm, where that serves."""
    # Frozen and with no gradient wanted, any convolution's epilogue does as much.
    if step.conv is None or facts.shared or not (facts.batch_statistics or step.norm.differentiable):
        return step
    tail = step.norm.tail
    # With nothing added, the activation is the one that the mask is kept for.
    norm = step.norm if tail.residual else replace(step.norm, tail=tail._replace(act=Activation(), after=tail.act))
    return Step(step.conv, norm, True) if folds(FoldProblem(step.conv, norm, facts.batch_statistics), named) else step


def decide(problem: ChainProblem, named: str | None) -> list[Step] | str:
    """Each layer's problems, or why the reference has to run the chain. Sizes may be symbolic: nothing is built."""
    pattern, device = problem.pattern, describe(problem.x.device)
    steps = check(problem, device)
    if named == "triton" and (reasons := triton_refusals(device, named=True)):
        raise BackendError(f"the triton back end cannot run a unit: {'; '.join(reasons)}")
    if reason := _unsupported(problem, steps):
        return reason
    steps = _connect(problem, steps)
    for step in steps:
        if (reason := norm_passes.why_reference(step.norm, named)) is not None:
            return reason
    if (sharer := _sharer(problem, steps)) is not None and (conv := steps[sharer].conv):
        # With nothing after the add, the residual's gradient is the incoming one, which belongs to the caller.
        overwrites = pattern.shortcut or pattern.after.name != "none"
        steps[sharer] = steps[sharer]._replace(conv=replace(conv, accumulates=True, overwrites=overwrites))
    main = len(pattern.acts)
    return [_folded(step, facts, named) for step, facts in zip(steps[:main], problem.layers, strict=False)] + steps[
        main:
    ]


def _plan_folded(step: Step, facts: LayerFacts, named: str | None) -> tuple[LayerPlan, list[Call]]:
    assert step.conv
    fold = plan_fold(FoldProblem(step.conv, step.norm, facts.batch_statistics))
    forward, backward = norm_passes.plan_passes(step.norm, named)
    conv = conv_passes.plan_passes(step.conv, "triton")
    forward_calls = [
        conv.forward.call,
        replace(forward.call, kernel="fold_moments" if facts.batch_statistics else "conv_forward"),
    ]
    backward_calls = (
        replace(backward.call, kernel="norm_mask_gradient"),
        replace(conv.weight_gradient.call, kernel="fold_weight_gradient"),
        replace(conv.data_gradient.call, kernel="fold_data_gradient"),
    )
    return LayerPlan(step.conv, conv, forward.run, backward.run, backward_calls, fold.output, fold), forward_calls


def _plan_layer(step: Step, facts: LayerFacts, named: str | None) -> tuple[LayerPlan, list[Call]]:
    conv, tail = step.conv, step.norm.tail
    forward, backward = norm_passes.plan_passes(step.norm, named)
    plan = LayerPlan(conv, None, forward.run, backward.run, (backward.call,))
    if conv is None:
        return plan, [forward.call]
    one_pass = not (facts.batch_statistics or step.norm.differentiable or tail.scaled or tail.pool)
    if one_pass and conv_passes.takes_epilogue(with_epilogue := replace(conv, epilogue=step.norm), named):
        passes = conv_passes.plan_passes(with_epilogue, named)
        norm_call = replace(forward.call, kernel=passes.forward.call.kernel)
        return plan._replace(conv=passes, epilogue=passes.forward.run), [passes.forward.call, norm_call]
    passes = (depthwise_passes if conv.is_depthwise else conv_passes).plan_passes(conv, named)
    return plan._replace(conv=passes), [passes.forward.call, forward.call]


def plan_chain(problem: ChainProblem, named: str | None) -> ChainPlan:
    steps = decide(problem, named)
    if isinstance(steps, str):
        return ChainPlan(problem, reason=steps)
    planned = [
        (_plan_folded if step.folded else _plan_layer)(step, facts, named)
        for step, facts in zip(steps, problem.layers, strict=True)
    ]
    layers, calls = [layer for layer, _ in planned], tuple(call for _, calls in planned for call in calls)
    repeatable = not any(facts.shared for facts in problem.layers) and all(
        call.backend != "reference" for call in calls
    )
    replays: defaultdict[Any, Replay] | None = defaultdict(Replay) if repeatable else None
    shortcut = layers.pop() if problem.pattern.shortcut else None
    shares_input = any(step.conv and step.conv.accumulates for step in steps)
    return ChainPlan(problem, tuple(layers), shortcut, shares_input, calls, replays=replays)
