"""Running a planned chain, forward and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from convweld.ops.common.tensors import nhwc
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.plan import ChainPlan, LayerPlan
from convweld.runtime.context import Context


class Kept(NamedTuple):
    """What one layer's backward reads."""

    x: Any  # the convolution's prepared operands
    w: Any
    y: Tensor
    statistics: Tensor


class KeptTail(NamedTuple):
    """What the last layer's backward reads besides."""

    residual: Tensor | None  # only if the tail rereads it
    sample_scale: Tensor | None
    mask: Tensor | None
    winning_y: Tensor | None


def _up_to_statistics(plan: LayerPlan, layer: Layer, source: Tensor) -> Kept:
    if plan.conv is None:
        x = w = moments = None
        y = nhwc(source, source.dtype)
    else:
        assert layer.weight is not None
        x, w = plan.conv.prepare(source, layer.weight)
        y, moments = plan.conv.forward.run(x, w)
    return Kept(x, w, y, plan.forward.statistics(y, moments, layer.norm, layer.bias))


def _in_epilogue(plan: LayerPlan, layer: Layer, source: Tensor, residual: Tensor | None) -> Tensor:
    assert plan.conv and layer.weight is not None
    statistics = plan.forward.statistics(source, None, layer.norm, layer.bias)
    return plan.conv.forward.run(*plan.conv.prepare(source, layer.weight), statistics, residual)[0]


def _finished(plan: LayerPlan, layer: Layer, source: Tensor, kept: list[Kept] | None) -> Tensor:
    """The output of a layer that nothing is added to."""
    if plan.in_epilogue:
        return _in_epilogue(plan, layer, source, None)
    state = _up_to_statistics(plan, layer, source)
    if kept is not None:
        kept.append(state)
    return plan.forward.apply(state.y, state.statistics, None, None, None)[0]


def forward(
    plan: ChainPlan, layers: Sequence[Layer], x: Tensor, z: Tensor | None, sample_scale: Tensor | None
) -> tuple[Tensor, list[Kept], KeptTail | None]:
    """The output, and for a differentiable plan what backward needs: each layer's, the shortcut last, and the tail's."""
    kept: list[Kept] = []
    if plan.shares_input:
        assert plan.main[0].problem
        x = z = nhwc(x, plan.main[0].problem.dtype)
    for layer_plan, layer in zip(plan.main[:-1], layers, strict=False):
        x = _finished(layer_plan, layer, x, kept if plan.problem.differentiable else None)
    last, layer = plan.main[-1], layers[len(plan.main) - 1]
    tail, residual, residual_statistics = last.forward.problem.tail, None, None
    if z is not None and not tail.residual_normed:
        residual = _finished(plan.shortcut, layers[-1], z, None) if plan.shortcut else nhwc(z, z.dtype)
    if last.in_epilogue:
        return _in_epilogue(last, layer, x, residual), kept, None
    state = _up_to_statistics(last, layer, x)
    kept.append(state)
    if tail.residual_normed:
        assert plan.shortcut and z is not None
        kept.append(_up_to_statistics(plan.shortcut, layers[-1], z))
        residual, residual_statistics = kept[-1][2:]
    out, mask, winning_y = last.forward.apply(state.y, state.statistics, residual, residual_statistics, sample_scale)
    return out, kept, KeptTail(residual if tail.rereads_residual else None, sample_scale, mask, winning_y)


def _through_conv(
    plan: LayerPlan, state: Kept, dy: Tensor, onto: Tensor | None, wanted: tuple[bool, bool], context: Context
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a layer's input and weight, each only if wanted."""
    if plan.conv is None:
        return dy, None
    dx = dw = None
    if wanted[1]:
        dw = plan.conv.weight_gradient.run(state.x, dy)
        context.note(plan.conv.weight_gradient.call)
    if wanted[0]:  # last, so that the next norm finds the end of dx in the L2 cache
        dx = plan.conv.data_gradient.run(dy, state.w, onto)
        context.note(plan.conv.data_gradient.call)
    return dx, dw


def backward(
    plan: ChainPlan,
    layers: Sequence[Layer],
    kept: Sequence[Kept],
    tail: KeptTail,
    gradient: Tensor,
    needed: Sequence[bool],
    context: Context,
) -> list[Tensor | None]:
    """The gradients of x, z and each layer's four parameters, which `needed` lists in that order too.

    If the plan shares its input, x's gradient includes z's.
    """
    found: list[Tensor | None] = [None] * len(needed)
    last = len(plan.main) - 1
    norm = plan.main[last].backward
    gradient = nhwc(gradient, norm.problem.out_dtype)
    shortcut_statistics = kept[-1].statistics if plan.shortcut else None
    operands = (*kept[last][2:], tail.residual, shortcut_statistics, tail.sample_scale, tail.mask)
    sums, shortcut_sums = norm.sums(gradient, operands, tail.winning_y)

    def finalize(index: int, layer_plan: LayerPlan, parts: Tensor) -> Tensor | None:
        layer, at = layers[index], 2 + 4 * index
        terms, found[at + 2], found[at + 3], found[at + 1] = layer_plan.backward.finalize(
            parts, kept[index].statistics, layer.norm, layer.bias
        )
        context.note(layer_plan.backward_call)
        return terms

    # The shortcut goes first, as in the reference: ranks must agree on the order of their collectives.
    shortcut_terms = finalize(last + 1, plan.shortcut, shortcut_sums) if plan.shortcut else None
    dy, at_residual = norm.input_gradients(gradient, operands, finalize(last, plan.main[last], sums), shortcut_terms)
    for index in range(last, -1, -1):
        wanted = (needed[0] or any(needed[2 : 2 + 4 * index]), needed[2 + 4 * index])
        onto = at_residual if index == 0 and plan.shares_input and not plan.shortcut else None
        dx, found[2 + 4 * index] = _through_conv(plan.main[index], kept[index], dy, onto, wanted, context)
        if index == 0 or not wanted[0]:
            break
        norm, operands = plan.main[index - 1].backward, (*kept[index - 1][2:], None, None, None, None)
        terms = finalize(index - 1, plan.main[index - 1], norm.sums(dx, operands, None)[0])
        dy = norm.input_gradients(dx, operands, terms, None)[0]
    found[0] = dx
    if plan.shortcut:
        onto, wanted = dx if plan.shares_input else None, (needed[1], needed[-4])
        at_residual, found[-4] = _through_conv(plan.shortcut, kept[-1], at_residual, onto, wanted, context)
        if plan.shares_input:
            found[0] = at_residual
    if not plan.shares_input:
        found[1] = at_residual
    return [gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True)]
