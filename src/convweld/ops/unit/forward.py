"""Running a planned chain forward, and what that keeps for backward."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from convweld.ops.common.tensors import nhwc
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.plan import ChainPlan, LayerPlan


class Kept(NamedTuple):
    """What one layer's backward reads."""

    x: Any  # the convolution's prepared operands; x only if the step does not remake it
    w: Any
    y: Any  # its output, unless the layer is folded
    statistics: Any
    mask: Tensor | None = None  # or a pool's winners
    extra: Tensor | None = None  # the y of a pool's winners; a folded layer's spread; a gate's values
    residual: Tensor | None = None  # if the tail rereads it
    sample_scale: Tensor | None = None


def unflatten(fields: Sequence[Any]) -> list[Kept]:
    size = len(Kept._fields)
    return [Kept(*fields[start : start + size]) for start in range(0, len(fields), size)]


def _up_to_statistics(plan: LayerPlan, layer: Layer, source: Tensor) -> Kept:
    y = moments = spread = None
    if plan.conv is None:
        x = w = None
        y = nhwc(source, source.dtype)
    else:
        x, w = plan.conv.prepare(source, layer.weight)  # type: ignore[arg-type]
        if plan.fold:
            moments, spread = plan.fold.moments(x, w)
        elif plan.epilogue is None:
            y, moments = plan.conv.forward.run(x, w)
    statistics = plan.forward.statistics(x if y is None else y, moments, layer.norm, layer.bias)
    return Kept(x, w, y, statistics, None, spread)


def _layer(
    plan: LayerPlan,
    layer: Layer,
    source: Tensor,
    residual: Tensor | None = None,
    shortcut: Kept | None = None,
    sample_scale: Tensor | None = None,
) -> tuple[Tensor, Kept]:
    x, w, y, statistics, mask, extra, _, _ = _up_to_statistics(plan, layer, source)
    shortcut_statistics = shortcut_w = None
    if shortcut is not None:
        shortcut_statistics = shortcut.statistics
        residual, shortcut_w = (shortcut.x, shortcut.w) if shortcut.y is None else (shortcut.y, None)
    if plan.epilogue:
        out, mask = plan.epilogue.normalized(x, w, statistics, residual, shortcut_statistics, shortcut_w)
    elif plan.gate:
        out, extra = plan.gate.apply(y, statistics, layer.gate)
    else:
        out, mask, extra = plan.forward.apply(y, statistics, residual, shortcut_statistics, sample_scale)
    if plan.epilogue or not plan.step.norm.tail.rereads_residual:
        residual = None
    return out, Kept(None if plan.step.remakes_input else x, w, y, statistics, mask, extra, residual, sample_scale)


def forward(
    plan: ChainPlan, layers: Sequence[Layer], x: Tensor, z: Tensor | None, sample_scale: Tensor | None
) -> list[Any]:
    """The output; then, for a differentiable plan, the fields of each layer's `Kept`, the shortcut's last."""
    kept = []
    if plan.shares_input:
        x = z = nhwc(x, plan.main[0].step.conv.dtype)  # type: ignore[union-attr]
    last = len(plan.main) - 1
    for index in range(last):
        x, state = _layer(plan.main[index], layers[index], x)
        if plan.problem.differentiable:
            kept.append(state)
        del state
    residual = shortcut = None
    if z is not None and plan.shortcut is None:
        residual = nhwc(z, z.dtype)
    elif z is not None and plan.shortcut and plan.main[last].step.norm.tail.residual_normed:
        shortcut = _up_to_statistics(plan.shortcut, layers[-1], z)
    elif z is not None and plan.shortcut:
        residual = _layer(plan.shortcut, layers[-1], z)[0]
    out, state = _layer(plan.main[last], layers[last], x, residual, shortcut, sample_scale)
    return [out, *itertools.chain(*kept, state, shortcut or ())] if plan.problem.differentiable else [out]
