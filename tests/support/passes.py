"""A convolution's three plans, as a schedule would take them from the registry."""

from collections.abc import Callable
from typing import NamedTuple

from convweld.ops.conv import passes as conv
from convweld.ops.depthwise import passes as depthwise
from convweld.ops.layout.api import conform
from convweld.runtime.memory import map_form
from convweld.runtime.registry import Stage, registry


class Passes(NamedTuple):
    prepare: Callable  # (x, weight) -> both, as the plans take them
    forward: Stage
    data_gradient: Stage
    weight_gradient: Stage


def plan_passes(problem, backend):
    op, own = (depthwise.OP, depthwise.before_a_norm(problem)) if problem.is_depthwise else (conv.OP, problem)

    def planned(stage):
        return registry.plan(op, stage, own, backend, strict=False)

    def prepare(x, weight):
        if conv.packs(problem, backend):
            return planned("pack_images").run(x), planned("pack_filters").run(weight)
        form = own.packed_weight if problem.is_depthwise else map_form(problem.weight, problem.dtype)
        return conform(x, map_form(problem.input, problem.dtype)), conform(weight, form)

    return Passes(prepare, *map(planned, conv.STAGES))
