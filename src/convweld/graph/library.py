"""The two operators that stand for a schedule under another compiler. They run the same programs as an eager call.

An operator takes only tensors and numbers, so the rest of its problem is kept here under a digest of it.
"""

import hashlib
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from convweld.graph import built, planner
from convweld.graph.nodes import Graph
from convweld.graph.precompile import start_compiling
from convweld.graph.prepared import Prepared, prepare
from convweld.graph.problem import Facts, GraphProblem, Modes, facts
from convweld.graph.strides import channels_last_order, restride
from convweld.ops.common.tensors import is_plain, is_traced
from convweld.ops.layout.api import conform
from convweld.runtime import plans
from convweld.runtime.context import state
from convweld.runtime.memory import Form, allocate, map_form
from convweld.runtime.schedule import Schedule
from convweld.runtime.torch_compat import copy_many, hint

_problems: dict[str, GraphProblem] = {}  # in which each batched input's shape holds only its rank


def _sized(digest: str, sizes: Sequence[Any]) -> GraphProblem:
    """`sizes` has the shapes of the batched inputs, one after another."""
    problem, remaining = _problems[digest], iter(sizes)

    def sized(value: str, each: Facts) -> Facts:
        if value not in problem.graph.batched:
            return each
        return each._replace(form=map_form([next(remaining) for _ in each.form.shape], each.form.dtype))

    return problem._replace(inputs=tuple(sized(*item) for item in problem.given.items()))


def _schedule(digest: str, sizes: Sequence[Any]) -> Schedule:
    found = planner.plan(_sized(digest, sizes))
    assert isinstance(found, planner.Scheduled)
    return found.schedule


def _prepare(digest: str, sizes: tuple[int, ...]) -> Prepared:
    found = prepare(_sized(digest, sizes), bundled=False)  # what is kept must match the fake results
    assert isinstance(found, Prepared)
    start_compiling(found)
    return found


@torch.library.custom_op("convweld::forward", mutates_args=())
def forward(digest: str, sizes: list[int], inputs: list[Tensor], scalars: list[float]) -> list[Tensor]:
    """The output; new running statistics, since an operator that returns a list may change nothing; what is kept."""
    prepared = plans.cache.get(_prepare, digest, tuple(sizes))
    graph, forms, device = prepared.problem.graph, prepared.schedule.forms, inputs[0].device
    given = dict(zip(graph.inputs, inputs, strict=True))
    advanced = {value: torch.empty_like(given[value]) for value in graph.advanced}
    for dtype in {tensor.dtype for tensor in advanced.values()}:
        names = [value for value, tensor in advanced.items() if tensor.dtype == dtype]
        copy_many([advanced[value] for value in names], [given[value] for value in names])
    operands = [
        advanced[value] if value in advanced else conform(tensor, forms[value]) for value, tensor in given.items()
    ]
    with torch.autocast(device.type, enabled=False):
        out, *kept = prepared.forward([*operands, *scalars], device)
    state.context.note(*prepared.forward.calls)
    return [out, *advanced.values(), *kept]


@forward.register_fake
def _(digest: str, sizes: list[int], inputs: list[Tensor], scalars: list[float]) -> list[Tensor]:
    schedule, graph = _schedule(digest, sizes), _problems[digest].graph
    return [
        allocate(schedule.forms[value], inputs[0].device) for value in (graph.output, *graph.advanced, *schedule.kept)
    ]


@torch.library.custom_op("convweld::backward", mutates_args=())
def backward(digest: str, sizes: list[int], gradient: Tensor, saved: list[Tensor]) -> list[Tensor]:
    prepared = plans.cache.get(_prepare, digest, tuple(sizes))
    program, forms = prepared.backward_for(gradient)
    found = program(list(map(conform, (gradient, *saved), forms)), gradient.device)
    state.context.note(*program.calls)
    # An operator's results may share no memory with its operands, or with each other.
    for index, tensor in enumerate(found):
        if any(tensor is other for other in (gradient, *found[:index])):
            found[index] = tensor.clone()
    return found


@backward.register_fake
def _(digest: str, sizes: list[int], gradient: Tensor, saved: list[Tensor]) -> list[Tensor]:
    schedule = _schedule(digest, sizes)
    return [allocate(schedule.forms[value], gradient.device) for value in schedule.gradients.values()]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> Tensor:
        ctx.digest, ctx.sizes, ctx.schedule, scalars = call
        graph = _problems[ctx.digest].graph
        given = dict(zip(graph.inputs, inputs, strict=True))
        out, *rest = forward(ctx.digest, ctx.sizes, list(inputs), scalars)
        for value, new in zip(graph.advanced, rest, strict=False):
            given[value].copy_(new)
        reread = (tensor for value, tensor in given.items() if value in ctx.schedule.saved)
        ctx.save_for_backward(*rest[len(graph.advanced) :], *reread)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = backward(ctx.digest, ctx.sizes, gradient, list(ctx.saved_tensors))
        found = dict(zip(ctx.schedule.gradients, gradients, strict=True))
        return None, *map(found.get, ctx.schedule.inputs)


def _unsized(tensor: Tensor, batched: bool) -> Facts:
    found = facts(tensor, is_plain(tensor) or is_traced(tensor))
    sides = (0,) * tensor.dim() if batched else tuple(map(int, tensor.shape))
    return found._replace(form=Form(sides, sides if batched else tuple(map(int, tensor.stride())), tensor.dtype))


def call(
    graph: Graph, inputs: Sequence[Tensor], scalars: Sequence[Any], modes: Modes, steady: Set[str]
) -> Tensor | planner.Refusal:
    given = dict(zip(graph.inputs, inputs, strict=True))
    problem = GraphProblem(
        graph, tuple(_unsized(tensor, value in graph.batched) for value, tensor in given.items()), modes
    )
    digest = hashlib.sha256(f"{graph} {problem.inputs} {modes}".encode()).hexdigest()[:32]
    _problems[digest] = problem
    sizes = [size for value, tensor in given.items() if value in graph.batched for size in tensor.shape]
    found = planner.plan(_sized(digest, sizes))
    if isinstance(found, planner.Refusal):
        return found
    # The operators cannot fall back, so the kernels for the sizes in hand are built now.
    prepared = plans.cache.get(_prepare, digest, tuple(map(hint, sizes)))
    if (instead := built.runnable(prepared)) is not prepared:
        return instead if isinstance(instead, planner.Refusal) else planner.Refusal("a kernel cannot be built")
    # The compiler can fuse these copies with what comes before them.
    copied = {graph.inputs[index] for index in prepared.exposed} - steady
    for value in graph.batched:
        tensor = given[value].to(found.schedule.forms[value].dtype)
        tensor = restride(tensor, channels_last_order(tensor.dim()))
        given[value] = tensor.clone() if value in copied and tensor is given[value] else tensor
    return _Fused.apply((digest, sizes, found.schedule, [float(scalar) for scalar in scalars]), *given.values())
