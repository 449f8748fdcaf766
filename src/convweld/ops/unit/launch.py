"""Running a planned chain, forward and backward."""

import itertools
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
    y: Any  # its output, unless the layer is folded
    statistics: Any
    mask: Tensor | None = None  # or a pool's winners
    extra: Tensor | None = None  # the y of a pool's winners; a folded layer's spread
    residual: Tensor | None = None  # if the tail rereads it
    sample_scale: Tensor | None = None


def unflatten(fields: Sequence[Any]) -> list[Kept]:
    size = len(Kept._fields)
    return [Kept(*fields[start : start + size]) for start in range(0, len(fields), size)]


def _up_to_statistics(plan: LayerPlan, layer: Layer, source: Tensor) -> tuple[Any, Any, Tensor, Tensor]:
    if plan.conv is None:
        x = w = moments = None
        y = nhwc(source, source.dtype)
    else:
        x, w = plan.conv.prepare(source, layer.weight)  # type: ignore[arg-type]
        y, moments = plan.conv.forward.run(x, w)
    return x, w, y, plan.forward.statistics(y, moments, layer.norm, layer.bias)


def _layer(
    plan: LayerPlan,
    layer: Layer,
    source: Tensor,
    residual: Tensor | None = None,
    residual_statistics: Tensor | None = None,
    sample_scale: Tensor | None = None,
) -> tuple[Tensor, Kept]:
    if plan.epilogue is None:
        x, w, y, statistics = _up_to_statistics(plan, layer, source)
        out, mask, winning_y = plan.forward.apply(y, statistics, residual, residual_statistics, sample_scale)
        if residual is not None and not plan.forward.problem.tail.rereads_residual:
            residual = None
        return out, Kept(x, w, y, statistics, mask, winning_y, residual, sample_scale)
    x, w = plan.conv.prepare(source, layer.weight)  # type: ignore[arg-type, union-attr]
    moments, spread = plan.fold.moments(x, w) if plan.fold else (None, None)
    statistics = plan.forward.statistics(x, moments, layer.norm, layer.bias)
    out, mask = plan.epilogue.normalized(x, w, statistics, residual, residual_statistics)
    return out, Kept(x, w, None, statistics, mask, spread)


def forward(
    plan: ChainPlan, layers: Sequence[Layer], x: Tensor, z: Tensor | None, sample_scale: Tensor | None
) -> list[Any]:
    """The output; then, for a differentiable plan, the fields of each layer's `Kept`, the shortcut's last."""
    kept, shortcut = [], []
    if plan.shares_input:
        x = z = nhwc(x, plan.main[0].problem.dtype)  # type: ignore[union-attr]
    last = len(plan.main) - 1
    for index in range(last):
        x, state = _layer(plan.main[index], layers[index], x)
        if plan.problem.differentiable:
            kept.append(state)
        del state
    residual = residual_statistics = None
    if z is not None and plan.shortcut is None:
        residual = nhwc(z, z.dtype)
    elif z is not None and plan.shortcut and plan.main[last].forward.problem.tail.residual_normed:
        shortcut.append(Kept(*_up_to_statistics(plan.shortcut, layers[-1], z)))
        residual, residual_statistics = shortcut[0].y, shortcut[0].statistics
    elif z is not None and plan.shortcut:
        residual = _layer(plan.shortcut, layers[-1], z)[0]
    out, state = _layer(plan.main[last], layers[last], x, residual, residual_statistics, sample_scale)
    return [out, *itertools.chain(*kept, state, *shortcut)] if plan.problem.differentiable else [out]


class _Backward:
    """One backward. `found` and `needed` list x, z and each layer's four parameters."""

    def __init__(
        self, plan: ChainPlan, layers: Sequence[Layer], kept: Sequence[Kept], needed: Sequence[bool], context: Context
    ) -> None:
        self.plans = (*plan.main, plan.shortcut) if plan.shortcut else plan.main
        self.layers, self.kept, self.needed, self.context = layers, kept, needed, context
        self.found: list[Tensor | None] = [None] * len(needed)

    def finalize(self, index: int, sums: Tensor) -> Tensor | None:
        plan, layer, at = self.plans[index], self.layers[index], 3 + 4 * index
        terms, *self.found[at : at + 3] = plan.backward.finalize(
            sums, self.kept[index].statistics, layer.norm, layer.bias
        )
        self.context.note(plan.backward_calls[0])
        return terms

    def through_tail(self, index: int, gradient: Tensor, with_shortcut: bool) -> tuple[Tensor, Any, Any]:
        """The gradients of the layer's y and of its residual, or of the shortcut's y.

        A folded layer has no y: in its gradient's place comes the masked gradient, and its sums come third.
        """
        plan, state = self.plans[index], self.kept[index]
        other = self.kept[index + 1][2:4] if with_shortcut else (None, None)
        if plan.fold:
            masked, sums = plan.backward.masked_with_sums(gradient, state.mask, *other)
            if not with_shortcut:
                return masked, masked, sums
            shortcut, terms = self.plans[index + 1].backward, self.finalize(index + 1, sums)
            return masked, shortcut.input_gradients(masked, (*other, None, None, None, None), terms, None)[0], sums
        operands = (state.y, state.statistics, state.residual, other[1], state.sample_scale, state.mask)
        sums, shortcut_sums = plan.backward.sums(gradient, operands, state.extra)
        # In the reference's order, since ranks must agree on the order of their collectives.
        terms = self.finalize(index, sums)
        shortcut_terms = self.finalize(index + 1, shortcut_sums) if with_shortcut else None
        at_y, at_residual = plan.backward.input_gradients(gradient, operands, terms, shortcut_terms)
        return at_y, at_residual, None

    def through_conv(self, index: int, dy: Tensor, sums: Any, onto: Tensor | None, wanted: bool) -> Any:
        """The gradient of the layer's input, if wanted. It comes last, so that its end stays in the L2 cache."""
        plan, state, layer, at = self.plans[index], self.kept[index], self.layers[index], 2 + 4 * index
        if plan.conv is None:
            return dy
        if plan.fold:
            self.found[at : at + 4], matrix, terms = plan.fold.weight_gradients(
                dy, sums, state.x, state.w, state.statistics, state.extra, layer.norm, layer.bias
            )
            self.context.note(*plan.backward_calls[: 2 + wanted])
            return plan.fold.data_gradient(dy, state.x, state.w, state.extra, matrix, terms, onto) if wanted else None
        if self.needed[at]:
            self.found[at] = plan.conv.weight_gradient.run(state.x, dy)
            self.context.note(plan.conv.weight_gradient.call)
        if not wanted:
            return None
        self.context.note(plan.conv.data_gradient.call)
        return plan.conv.data_gradient.run(dy, state.w, onto)


def backward(
    plan: ChainPlan,
    layers: Sequence[Layer],
    kept: Sequence[Tensor | None],
    gradient: Tensor,
    needed: Sequence[bool],
    context: Context,
) -> list[Tensor | None]:
    """The gradients of x, z and each layer's four parameters, which `needed` lists in that order too.

    The gradient is channels-last and in the output's dtype. If the plan shares its input, x's gradient includes z's.
    """
    walk, last = _Backward(plan, layers, unflatten(kept), needed, context), len(plan.main) - 1
    dy, at_residual, sums = walk.through_tail(last, gradient, plan.shortcut is not None)
    for index in range(last, -1, -1):
        wanted = needed[0] or any(needed[2 : 2 + 4 * index])
        onto = at_residual if index == 0 and plan.shares_input and not plan.shortcut else None
        dx = walk.through_conv(index, dy, sums, onto, wanted)
        if index == 0 or not wanted:
            break
        dy, _, sums = walk.through_tail(index - 1, dx, False)
    if plan.shortcut:
        at_residual = walk.through_conv(last + 1, at_residual, None, dx if plan.shares_input else None, needed[1])
    walk.found[:2] = (at_residual if plan.shortcut else dx, None) if plan.shares_input else (dx, at_residual)
    return [found if wanted else None for found, wanted in zip(walk.found, needed, strict=True)]
