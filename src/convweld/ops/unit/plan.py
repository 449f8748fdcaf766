"""Planning a chain: the kernels for each of its steps."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from convweld.ops.batch_norm import passes as norm_passes
from convweld.ops.batch_norm.problem import ZEROING, Activation
from convweld.ops.conv import passes as conv_passes
from convweld.ops.conv.problem import ConvPasses, is_stem
from convweld.ops.depthwise import passes as depthwise_passes
from convweld.ops.fold.passes import plan_fold
from convweld.ops.fold.problem import FoldProblem
from convweld.ops.gate import passes as gate_passes
from convweld.ops.unit.problem import ChainProblem, LayerFacts, Step
from convweld.ops.unit.steps import decide
from convweld.runtime.context import Call
from convweld.runtime.replay import Replay


class LayerPlan(NamedTuple):
    step: Step
    conv: ConvPasses | None
    forward: Any  # batch_norm.launch.Forward
    backward: Any  # batch_norm.launch.Backward
    backward_call: Call  # the norm's
    epilogue: Any = None  # conv.launch.Forward, if the convolution applies the norm and its tail
    fold: Any = None  # fold.launch.Fold, if the convolution's output is never stored
    gate: Any = None  # gate.launch.Gated
    gradients: Any = None  # depthwise.launch.sliding.Gradients, if the step is joined


@dataclass(frozen=True)
class ChainPlan:
    problem: ChainProblem
    main: tuple[LayerPlan, ...] = ()  # empty if the reference runs the chain
    shortcut: LayerPlan | None = None
    starts: tuple[int, ...] = ()  # of each layer's parameters, in a list that has x and z first; then its length
    shares_input: bool = False  # z is x, and one convolution's data gradient takes the other gradient in
    offers_mask: bool = False  # backward spares a pass if the output's gradient comes with the mask applied
    masks_input: bool = False  # and this chain can do that for the one before it
    calls: tuple[Call, ...] = ()
    reason: str = ""  # why the reference runs it
    # For forward (under None) and for each kind of backward; None if the passes do more than a replay repeats.
    replays: defaultdict[Any, Replay] | None = None

    @property
    def layers(self) -> tuple[LayerPlan, ...]:
        return (*self.main, self.shortcut) if self.shortcut else self.main


def _plan_folded(step: Step, facts: LayerFacts, paired: bool, named: str | None) -> tuple[LayerPlan, list[Call]]:
    assert step.conv
    fold = plan_fold(FoldProblem(step.conv, step.norm, facts.batch_statistics, not step.masked_by_next, paired))
    forward, backward = norm_passes.plan_passes(step.norm, named)
    conv = conv_passes.plan_passes(step.conv, "triton")
    calls = [
        replace(conv.forward.call, kernel=fold.output.kernel),
        replace(forward.call, kernel="fold_moments" if facts.batch_statistics else fold.output.kernel),
    ]
    return LayerPlan(step, conv, forward.run, backward.run, backward.call, fold.output, fold), calls


def _plan_layer(step: Step, facts: LayerFacts, before: Activation, named: str | None) -> tuple[LayerPlan, list[Call]]:
    conv, tail = step.conv, step.norm.tail
    forward, backward = norm_passes.plan_passes(step.norm, named)
    plan, calls = LayerPlan(step, None, forward.run, backward.run, backward.call), [forward.call]
    if step.gate:
        gate_call = Call("squeeze_excite", "forward", "triton", "gate_apply")
        calls = [replace(forward.call, kernel=gate_call.kernel), gate_call]
        backward_call = replace(backward.call, kernel="gate_input_gradient")
        plan = plan._replace(gate=gate_passes.KERNEL.build(step.gate), backward_call=backward_call)
    if conv is None:
        return plan, calls
    one_pass = not (facts.batch_statistics or step.norm.differentiable or tail.scaled or tail.pool or step.gate)
    if one_pass and conv_passes.takes_epilogue(with_epilogue := replace(conv, epilogue=step.norm), named):
        passes = conv_passes.plan_passes(with_epilogue, named)
        norm_call = replace(forward.call, kernel=passes.forward.call.kernel)
        return plan._replace(conv=passes, epilogue=passes.forward.run), [passes.forward.call, norm_call]
    passes = (depthwise_passes if conv.is_depthwise else conv_passes).plan_passes(conv, named)
    gradients = depthwise_passes.plan_gradients(conv, before) if step.joined else None
    return plan._replace(conv=passes, gradients=gradients), [passes.forward.call, *calls]


def _takes_mask(layer: LayerPlan) -> bool:
    conv = layer.step.conv
    if layer.conv is None or conv is None or layer.fold or conv.groups > 1 or is_stem(conv):
        return False
    return layer.conv.data_gradient.call.backend == "triton"


def plan_chain(problem: ChainProblem, named: str | None) -> ChainPlan:
    steps, last = decide(problem, named), len(problem.pattern.acts) - 1
    if isinstance(steps, str):
        return ChainPlan(problem, reason=steps)
    planned, before = [], Activation()
    for index, (step, facts) in enumerate(zip(steps, problem.layers, strict=True)):
        if step.folded:
            paired = index >= last and problem.pattern.shortcut and steps[-1].folded
            planned.append(_plan_folded(step, facts, paired, named))
        else:
            planned.append(_plan_layer(step, facts, before, named))
        before = step.norm.tail.after if step.masked_by_next else Activation()
    layers, calls = [layer for layer, _ in planned], tuple(call for _, calls in planned for call in calls)
    repeatable = not any(facts.shared for facts in problem.layers) and all(
        call.backend != "reference" for call in calls
    )
    shares_input = any(step.conv and step.conv.accumulates for step in steps)
    readers = [layers[0], *layers[last + 1 :]] if problem.z_is_x else layers[:1]
    return ChainPlan(
        problem,
        main=tuple(layers[: last + 1]),
        shortcut=layers[-1] if problem.pattern.shortcut else None,
        starts=tuple(itertools.accumulate((8 if step.gate else 4 for step in steps), initial=2)),
        shares_input=shares_input,
        offers_mask=steps[last].folded and steps[last].norm.tail.after.name in ZEROING,
        masks_input=problem.masks_input and shares_input == problem.z_is_x and all(map(_takes_mask, readers)),
        calls=calls,
        replays=defaultdict(Replay) if repeatable else None,
    )
