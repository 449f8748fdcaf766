"""The passes of a planned chain that can be tuned."""

from dataclasses import replace

from convweld.ops.conv import tuning as conv_tuning
from convweld.ops.conv.passes import PASSES
from convweld.ops.conv.problem import is_stem
from convweld.ops.depthwise import tuning as depthwise_tuning
from convweld.ops.depthwise.passes import in_unit
from convweld.ops.unit.plan import ChainPlan, LayerPlan
from convweld.runtime.tuner import Trial


def _of_layer(layer: LayerPlan, differentiable: bool, masked: bool) -> list[Trial]:
    problem, stages = layer.step.conv, list(PASSES) if differentiable else ["forward"]
    if problem is None or layer.conv is None:
        return []
    if problem.is_depthwise:
        stages = ["forward", "gradients"] if layer.gradients else stages
        return depthwise_tuning.trials(in_unit(problem), stages) if layer.conv.forward.call.backend == "triton" else []
    if layer.fold:
        problem = layer.fold.problem.with_epilogue
        stages = stages[layer.fold.problem.paired :]  # a pair's one forward kernel follows the rules
    elif layer.epilogue:
        problem = replace(problem, moments=False, epilogue=layer.step.norm)
    # Images seldom need a gradient, and a folded layer has a kernel of its own for it.
    if differentiable and (is_stem(problem) or layer.fold):
        stages.remove("data_gradient")
    return conv_tuning.trials(problem, stages, masked)


def trials(plan: ChainPlan) -> list[Trial]:
    found = []
    for layer in plan.layers:
        reads_x = layer is plan.main[0] or (layer is plan.shortcut and plan.shares_input)
        found += _of_layer(layer, plan.problem.differentiable, plan.masks_input and reads_x)
    return found
