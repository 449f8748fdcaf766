"""Compiling a graph's kernels side by side, backward's too, before they are needed."""

import contextlib
import importlib
import math
from collections import defaultdict
from collections.abc import Hashable

import torch

from convweld.graph.prepared import Prepared, prepare
from convweld.graph.problem import Facts, GraphProblem
from convweld.ops.common.sizes import bucket, ceil_div
from convweld.runtime.context import state
from convweld.runtime.device import describe, triton_refusals
from convweld.runtime.errors import InputError
from convweld.runtime.memory import map_form

# The sizes at which each graph has been compiled. Only a much larger or smaller one can need other kernels.
_seen: defaultdict[Hashable, set[int]] = defaultdict(set)


def compiles(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def start_compiler(device: torch.device) -> None:
    """For when no graph is known yet."""
    if compiles(device) and state.context.backend != "reference":
        if not triton_refusals(found := describe(device), requested=False):
            importlib.import_module("convweld.runtime.compiler").start_triton(found.index)


def _resized(problem: GraphProblem, batch: int, halved: bool) -> GraphProblem:
    """Where several maps come in, their heights are tied to each other, and stay."""
    maps = [value for value in problem.graph.batched if problem.graph.readers[value][0][1] != "scale"]

    def resized(value: str, facts: Facts) -> Facts:
        if value not in problem.graph.batched:
            return facts
        _, channels, height, *rest = facts.form.shape
        shape = (batch, channels, ceil_div(height, 2) if halved and len(maps) == 1 else height, *rest)
        return facts._replace(form=map_form(shape, facts.form.dtype))

    return problem._replace(inputs=tuple(resized(*item) for item in problem.given.items()))


def _start(prepared: object) -> None:
    if isinstance(prepared, Prepared):
        for launch, leading in prepared.launches():
            launch.compile_ahead(leading)


def start_compiling(prepared: Prepared) -> None:
    """At a size unlike any before; and once sizes vary, for a quarter and for twice of it too."""
    problem = prepared.problem
    if not compiles(problem.device):
        return
    kinds = tuple((facts.form.dtype, facts.form.shape[1:2], facts.needs_gradient) for facts in problem.inputs)
    sizes, shape = _seen[problem.graph, problem.modes, kinds], problem.inputs[0].form.shape
    if (size := bucket(math.prod(shape))) in sizes:
        return
    _start(prepared)
    for batch, halved in ((ceil_div(shape[0], 2), True), (2 * shape[0], False)) if sizes else ():
        with contextlib.suppress(InputError):  # too small for its windows
            _start(prepare(_resized(problem, batch, halved)))
    sizes.add(size)
