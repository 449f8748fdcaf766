"""Compiling a new chain's kernels side by side, backward's too, before they are needed."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from convweld.ops.batch_norm.problem import Norm
from convweld.ops.common.sizes import bucket, ceil_div
from convweld.ops.common.tensors import empty_nhwc
from convweld.ops.gate.problem import Gate
from convweld.ops.unit.backward import backward
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.forward import forward
from convweld.ops.unit.plan import ChainPlan, plan_chain
from convweld.ops.unit.problem import ChainProblem, Facts
from convweld.runtime.context import Context
from convweld.runtime.device import describe
from convweld.runtime.errors import InputError
from convweld.runtime.rehearsal import listing

# The sizes at which each chain has been rehearsed. Only a much larger or smaller one can need other kernels.
_seen: defaultdict[Hashable, set[int]] = defaultdict(set)


def _blank(facts: Facts | None) -> Any:
    return facts and torch.empty_strided(facts.shape, facts.strides, dtype=facts.dtype, device="meta")


def rehearse_chain(problem: ChainProblem, named: str | None) -> list[tuple[Any, tuple[Any, ...]]]:
    """The launches that a chain would make, found by running a plan of its own on meta tensors."""
    plan = plan_chain(problem, named)
    if not plan.main:
        return []
    layers = []
    for layer in problem.layers:
        gamma, beta, mean, variance, counter = map(_blank, layer.norm)
        norm = Norm(gamma, beta, mean, variance, counter, layer.batch_statistics, 0.1, 1e-5)
        gate = layer.gate and Gate._make((*map(_blank, layer.gate[:4]), *layer.gate[4:]))
        layers.append(Layer(_blank(layer.weight), _blank(layer.bias), layer.window, norm, gate))
    with listing(describe(problem.x.device)) as rehearsal, torch.no_grad():
        out, *kept = forward(plan, layers, *map(_blank, (problem.x, problem.z, problem.sample_scale)))
        if problem.differentiable:
            needed = [problem.x.shape[1] > 4] + [True] * (plan.starts[-1] - 1)  # images seldom need a gradient
            gradient = empty_nhwc(out.shape, out.dtype, out.device)
            mask = out.new_empty(1, dtype=torch.uint8) if plan.masks_input else None
            backward(plan, layers, kept, gradient, needed, Context(), False, mask)
    return rehearsal.launches


def _resized(problem: ChainProblem, batch: int, height: int) -> ChainProblem:
    """An added tensor other than x ties the height to its own."""

    def with_shape(facts: Any, *first: int) -> Any:
        return facts and facts._replace(shape=(*first, *facts.shape[len(first) :]))

    first = (batch, problem.x.shape[1], height) if problem.z is None or problem.z_is_x else (batch,)
    x, z = (with_shape(facts, *first) for facts in (problem.x, problem.z))
    return problem._replace(x=x, z=z, sample_scale=with_shape(problem.sample_scale, batch))


def upcoming_launches(problem: ChainProblem, named: str | None) -> list[tuple[Any, tuple[Any, ...]]]:
    """Those of a chain at a size unlike any before; once its sizes vary, those at a quarter and twice of it too."""
    layers = tuple(layer._replace(rates=None) for layer in problem.layers)
    dtypes = (problem.x.dtype, problem.z and problem.z.dtype, problem.autocast)
    sizes = _seen[problem.pattern, layers, dtypes, problem.differentiable, problem.masks_input, named]
    if (size := bucket(math.prod(problem.x.shape))) in sizes:
        return []
    launches, (batch, _, height, _) = rehearse_chain(problem, named), problem.x.shape
    for other in ((ceil_div(batch, 2), ceil_div(height, 2)), (2 * batch, height)) if sizes else ():
        with contextlib.suppress(InputError):  # too small for its windows
            for masks_input in False, True:  # the chain before may fold at that size, or cease to
                launches += rehearse_chain(_resized(problem, *other)._replace(masks_input=masks_input), named)
    sizes.add(size)
    return launches


def plan_and_compile(problem: ChainProblem, named: str | None) -> ChainPlan:
    plan = plan_chain(problem, named)
    if plan.main and problem.x.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        for bound, leading in upcoming_launches(problem, named):
            bound.compile_ahead(leading)
    return plan
