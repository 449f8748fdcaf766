"""Running a planned chain backward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from convweld.ops.unit.chain import Layer
from convweld.ops.unit.forward import Kept, unflatten
from convweld.ops.unit.plan import ChainPlan
from convweld.runtime.context import Call, Context


class _Backward:
    """One backward. `found` and `needed` list x, z and each layer's parameters."""

    def __init__(
        self, plan: ChainPlan, layers: Sequence[Layer], kept: Sequence[Kept], needed: Sequence[bool], context: Context
    ) -> None:
        self.plans, self.starts = plan.layers, plan.starts
        self.layers, self.kept, self.needed, self.context = layers, kept, needed, context
        self.found: list[Tensor | None] = [None] * len(needed)
        self.waiting: Tensor | None = None  # the dy of a weight gradient whose x has yet to be made again

    def note(self, call: Call, kernel: str | None = None) -> None:
        if self.context.recordings:
            self.context.note(replace(call, kernel=kernel or call.kernel))

    def finalize(self, index: int, sums: Tensor) -> Tensor | None:
        plan, layer, at = self.plans[index], self.layers[index], self.starts[index] + 1
        terms, *self.found[at : at + 3] = plan.backward.finalize(
            sums, self.kept[index].statistics, layer.norm, layer.bias
        )
        self.note(plan.backward_call)
        return terms

    def through_gate(self, index: int, gradient: Tensor) -> Tensor:
        gate, state, at = self.plans[index].gate, self.kept[index], self.starts[index] + 4
        operands = (gradient, state.y, state.statistics, state.extra)
        self.found[at : at + 4], gradients, sums = gate.through_network(*operands, self.layers[index].gate)
        self.note(Call("squeeze_excite", "backward", "triton", "gate_input_gradient"))
        return gate.input_gradient(*operands, gradients, self.finalize(index, sums))

    def through_tail(self, index: int, gradient: Tensor, masked: bool, with_shortcut: bool = False) -> tuple[Any, Any]:
        """The gradients of the layer's y and of its residual, or of the shortcut's y.

        A folded layer has no y: in its gradient's place comes the masked gradient.
        """
        plan, state = self.plans[index], self.kept[index]
        if plan.fold:
            masks = not masked and state.mask is not None
            gradient = plan.backward.masked(gradient, state.mask) if masks else gradient
            self.note(plan.backward_call, "norm_mask_gradient" if masks else "fold_weight_gradient")
            return gradient, self.through_tail(index + 1, gradient, True)[0] if with_shortcut else gradient
        if plan.gate:
            return self.through_gate(index, gradient), None
        shortcut_statistics = self.kept[index + 1].statistics if with_shortcut else None
        operands = (state.y, state.statistics, state.residual, shortcut_statistics, state.sample_scale, state.mask)
        sums, shortcut_sums = plan.backward.sums(gradient, operands, state.extra)
        # In the reference's order, since ranks must agree on the order of their collectives.
        terms = self.finalize(index, sums)
        if self.waiting is None:
            shortcut_terms = self.finalize(index + 1, shortcut_sums) if with_shortcut else None
            return plan.backward.input_gradients(gradient, operands, terms, shortcut_terms)
        at_y, out = plan.backward.input_gradient_and_output(gradient, operands, terms)
        self.weight_gradient(index + 1, out, self.waiting)
        self.waiting = None
        return at_y, None

    def weight_gradient(self, index: int, x: Tensor, dy: Tensor) -> None:
        stage = self.plans[index].conv.weight_gradient  # type: ignore[union-attr]
        self.found[self.starts[index]] = stage.run(x, dy)
        self.note(stage.call)

    def through_conv(self, index: int, dy: Tensor, onto: Tensor | None, mask: Tensor | None, wanted: bool) -> Any:
        """The gradient of the layer's input, if wanted. It comes last, so that its end stays in the L2 cache."""
        plan, state, layer, at = self.plans[index], self.kept[index], self.layers[index], self.starts[index]
        if plan.conv is None:
            return dy
        data, weight = plan.conv.data_gradient, plan.conv.weight_gradient
        if plan.fold:
            self.found[at : at + 4], matrix, terms = plan.fold.weight_gradients(
                dy, state.x, state.w, state.statistics, state.extra, layer.norm, layer.bias
            )
            self.note(weight.call, "fold_weight_gradient")
            if not wanted:
                return None
            self.note(data.call, "fold_data_gradient")
            return plan.fold.data_gradient(dy, state.x, state.w, state.extra, matrix, terms, onto)
        if plan.gradients and wanted:
            dx, self.found[at] = plan.gradients(state.x, dy, state.w)
            self.note(data.call, "sliding_gradients")
            return dx
        if self.needed[at] and not plan.step.remakes_input:
            self.weight_gradient(index, state.x, dy)
        elif self.needed[at] and wanted:
            self.waiting = dy
        elif self.needed[at]:
            x = self.plans[index - 1].forward.apply(*self.kept[index - 1][2:4], None, None, None)[0]
            self.weight_gradient(index, x, dy)
        if not wanted:
            return None
        self.note(data.call)
        return data.run(dy, state.w, onto) if mask is None else data.run(dy, state.w, onto, mask)


def backward(
    plan: ChainPlan,
    layers: Sequence[Layer],
    kept: Sequence[Tensor | None],
    gradient: Tensor,
    needed: Sequence[bool],
    context: Context,
    masked: bool = False,
    input_mask: Tensor | None = None,
) -> list[Tensor | None]:
    """The gradients of x, z and each layer's parameters, which `needed` lists in that order too.

    The gradient is channels-last and in the output's dtype. If it is `masked` already, it is free to overwrite. If the
    plan shares its input, x's gradient includes z's.
    """
    walk, last = _Backward(plan, layers, unflatten(kept), needed, context), len(plan.main) - 1
    dy, at_residual = walk.through_tail(last, gradient, masked, plan.shortcut is not None)
    for index in range(last, -1, -1):
        wanted = needed[0] or any(needed[2 : plan.starts[index]])
        onto = at_residual if index == 0 and plan.shares_input and not plan.shortcut else None
        dx = walk.through_conv(index, dy, onto, None if index else input_mask, wanted)
        if index == 0 or not wanted:
            break
        dy, _ = walk.through_tail(index - 1, dx, plan.main[index - 1].step.masked_by_next)
    if plan.shortcut:
        onto, mask = (dx, input_mask) if plan.shares_input else (None, None)
        at_residual = walk.through_conv(last + 1, at_residual, onto, mask, needed[1])
    walk.found[:2] = (at_residual if plan.shortcut else dx, None) if plan.shares_input else (dx, at_residual)
    return [found if wanted else None for found, wanted in zip(walk.found, needed, strict=True)]
