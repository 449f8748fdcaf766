"""Compiling a new chain's kernels side by side, backward's too, before they are needed."""

from collections.abc import Hashable
from typing import Any

import torch

from convweld.ops.batch_norm.problem import Norm
from convweld.ops.common.tensors import empty_nhwc
from convweld.ops.unit import launch
from convweld.ops.unit.chain import Layer
from convweld.ops.unit.plan import ChainPlan, plan_chain
from convweld.ops.unit.problem import ChainProblem, Facts
from convweld.runtime.context import Context
from convweld.runtime.device import describe
from convweld.runtime.rehearsal import listing

# Chains already rehearsed, at any batch and image size. New sizes seldom need new kernels.
_seen: set[Hashable] = set()


def _blank(facts: Facts | None) -> Any:
    return facts and torch.empty_strided(facts.shape, facts.strides, dtype=facts.dtype, device="meta")


def rehearse_chain(problem: ChainProblem, named: str | None) -> list[tuple[Any, tuple[Any, ...]]]:
    """The launches that a chain would make, found by running a plan of its own on meta tensors."""
    plan = plan_chain(problem, named)
    layers = []
    for layer in problem.layers:
        gamma, beta, mean, variance, counter = map(_blank, layer.norm)
        norm = Norm(gamma, beta, mean, variance, counter, layer.batch_statistics, 0.1, 1e-5)
        layers.append(Layer(_blank(layer.weight), _blank(layer.bias), layer.window, norm))
    with listing(describe(problem.x.device)) as rehearsal, torch.no_grad():
        out, *kept = launch.forward(plan, layers, *map(_blank, (problem.x, problem.z, problem.sample_scale)))
        if problem.differentiable:
            needed = [problem.x.shape[1] > 4] + [True] * (1 + 4 * len(layers))  # images seldom need a gradient
            gradient = empty_nhwc(out.shape, out.dtype, out.device)
            launch.backward(plan, layers, kept, gradient, needed, Context())
    return rehearsal.launches


def plan_and_compile(problem: ChainProblem, named: str | None) -> ChainPlan:
    plan = plan_chain(problem, named)
    if plan.main and problem.x.device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        layers = tuple(layer._replace(rates=None) for layer in problem.layers)
        kind = (
            problem.pattern,
            layers,
            problem.x.dtype,
            problem.z and problem.z.dtype,
            problem.autocast,
            problem.differentiable,
            named,
        )
        if kind not in _seen:
            _seen.add(kind)
            for bound, leading in rehearse_chain(problem, named):
                bound.compile_ahead(leading)
    return plan
