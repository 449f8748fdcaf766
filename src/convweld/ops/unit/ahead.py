"""Compiling a new chain's kernels side by side, backward's too, before they are needed."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from convweld.ops.batch_norm.problem import Norm
from convweld.ops.common.sizes import bucket, ceil_div
from convweld.ops.common.tensors import compute_dtype, empty_nhwc
from convweld.ops.gate.problem import Gate
from convweld.ops.unit.backward import backward
from convweld.ops.unit.chain import Layer, Pattern
from convweld.ops.unit.forward import forward
from convweld.ops.unit.plan import ChainPlan, plan_chain
from convweld.ops.unit.problem import ChainProblem, Facts, facts, layer_facts
from convweld.runtime.context import Context
from convweld.runtime.device import describe
from convweld.runtime.errors import InputError
from convweld.runtime.rehearsal import listing

# The sizes at which each chain has been rehearsed. Only a much larger or smaller one can need other kernels.
_seen: defaultdict[Hashable, set[int]] = defaultdict(set)


def _blank(like: Facts | None) -> Any:
    return like and torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device="meta")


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

    def with_shape(given: Any, *first: int) -> Any:
        return given and given._replace(shape=(*first, *given.shape[len(first) :]))

    first = (batch, problem.x.shape[1], height) if problem.z is None or problem.z_is_x else (batch,)
    x, z = (with_shape(given, *first) for given in (problem.x, problem.z))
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


def _compiles(problem: ChainProblem) -> bool:
    return problem.x.device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def _start_compiling(plan: ChainPlan, named: str | None) -> bool:
    """Whether the chain is new at this size."""
    launches = upcoming_launches(plan.problem, named) if plan.main and _compiles(plan.problem) else []
    for bound, leading in launches:
        bound.compile_ahead(leading)
    return bool(launches)


def plan_and_compile(problem: ChainProblem, named: str | None) -> ChainPlan:
    plan = plan_chain(problem, named)
    _start_compiling(plan, named)
    return plan


class Follower(NamedTuple):
    """A chain that takes the output of the one before it."""

    pattern: Pattern
    layers: Sequence[Layer]
    adds_input: bool
    scaled: bool
    private: bool


Followers = Callable[[], Iterable[Follower]]  # called only for a new chain, since reading the layers takes time


def _problem_after(plan: ChainPlan, follower: Follower) -> ChainProblem:
    pattern, layers, adds_input, scaled, private = follower
    last, before = plan.main[-1].step.norm, plan.problem
    x = facts(empty_nhwc(last.output, last.out_dtype, torch.device("meta")))._replace(device=before.x.device)
    scale = Facts((x.shape[0], 1, 1, 1), compute_dtype(x.dtype, before.autocast), x.device, (1,) * 4, x.kind)
    trains = any(tensor is not None and tensor.requires_grad for layer in layers for tensor in layer.parameters)
    return ChainProblem(
        pattern, layer_facts(layers), x, x if adds_input else None, adds_input, scale if scaled else None,
        before.autocast, before.tf32, before.differentiable or (trains and torch.is_grad_enabled()),
        private and plan.offers_mask and before.differentiable,
    )  # fmt: skip


def compile_onward(plan: ChainPlan, followers: Followers, named: str | None) -> None:
    """Start on a new chain's kernels, and on those of later chains, which would else compile one after another."""
    if not _start_compiling(plan, named):
        return
    with contextlib.suppress(InputError):  # the chain's own call will raise it
        for follower in followers():
            if not (plan := plan_and_compile(_problem_after(plan, follower), named)).main:
                break
