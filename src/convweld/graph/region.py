"""Running a graph on tensors: the one entry point for modules and for fused models."""

from collections.abc import Sequence, Set
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from convweld.graph import autograd, built, checks, cuts, library, reference
from convweld.graph.nodes import Graph
from convweld.graph.planner import Refusal
from convweld.graph.precompile import start_compiling
from convweld.graph.prepared import Prepared, prepare
from convweld.graph.problem import Boundary, Facts, GraphProblem, Modes, facts
from convweld.ops.common.tensors import autocast_dtype, is_plain, is_traced
from convweld.ops.layout.api import conform, unfilled_copy, with_strides
from convweld.ops.norm.ranks import count_ranks
from convweld.runtime import plans
from convweld.runtime.context import state
from convweld.runtime.memory import map_form
from convweld.runtime.torch_compat import is_transformed, tf32_allowed


def _prepare_and_compile(problem: GraphProblem) -> Prepared | Refusal:
    found = prepare(problem)
    if isinstance(found, Prepared):
        start_compiling(found)
    return found


class Region:
    """A graph of primitives in which `rewrites.fuse` leaves none. Its output is channels-last, unless
    `prefer_default_layout` asks otherwise.

    `steady` names the inputs that nothing can change after the call. Backward gets a copy of any other exposed map.
    """

    def __init__(self, graph: Graph, steady: Set[str] = frozenset()) -> None:
        self.graph, self.steady = graph, steady
        self._boundary = Boundary(changing=frozenset(graph.batched).difference(steady))

    def prefer_default_layout(self, values: Set[str]) -> None:
        """For the output, and for inputs' gradients. The caller still converts those that come channels-last."""
        self._boundary = self._boundary._replace(default_layout=frozenset(values))

    @cached_property
    def _pieces(self) -> list["Region"]:
        return [Region(piece, self.steady | self.graph.producers.keys()) for piece in cuts.finest(self.graph)]

    @cached_property
    def _is_eps(self) -> list[bool]:
        """For each scalar. A momentum is zero in every frozen norm, and needs no check."""
        return [any(role == "eps" for _, role in self.graph.readers[value]) for value in self.graph.scalars]

    def modes(self, device_type: str) -> Modes:
        ranks, context = tuple(map(count_ranks, self.graph.groups)), state.context
        return Modes(autocast_dtype(device_type), tf32_allowed(), context.backend, ranks, context.replayed)

    def prepared_for(self, inputs: Sequence[Facts]) -> Prepared | Refusal:
        """It starts compiling any kernels that are new."""
        problem = GraphProblem(self.graph, tuple(inputs), self.modes(inputs[0].device.type), self._boundary)
        return plans.cache.get(_prepare_and_compile, problem)

    def prepared(self, inputs: Sequence[Tensor]) -> Prepared | Refusal:
        first = inputs[0]
        modes = self.modes("cuda" if first.is_cuda else first.device.type)
        hint = (self.graph, modes, self._boundary, torch.is_grad_enabled(), first.shape, inputs[-1].shape)
        found = plans.cache.recall(hint, inputs)
        if found is None:
            found = built.runnable(self.prepared_for([facts(tensor, is_plain(tensor)) for tensor in inputs]))
            plans.cache.remember(hint, inputs, found)
        return found

    def __call__(self, inputs: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
        if not is_plain(inputs[0]) or is_transformed():
            return self._by_reference(
                inputs, scalars, "a tensor subclass or a function transform needs standard operators"
            )
        if min(compress(scalars, self._is_eps), default=1) <= 0:
            checks.eps(self.graph, scalars)
        prepared = self.prepared(inputs)
        if isinstance(prepared, Refusal):
            return self._refused(prepared, inputs, scalars, "__call__")
        given: list[Any] = list(inputs)
        for index, form in prepared.conformed:
            given[index] = conform(given[index], form)
        sources = []
        for index, source, target in prepared.copied:
            sources.append(conform(given[index], source))
            given[index] = unfilled_copy(given[index], target)
        context = state.context
        if prepared.backwards:
            for index in prepared.exposed:
                if given[index] is inputs[index] and self.graph.inputs[index] not in self.steady:
                    given[index] = given[index].clone()
            out = autograd.apply((prepared, scalars, context, sources), *given)
        elif torch.is_grad_enabled():
            with torch.no_grad():
                out = prepared.forward([*given, *scalars, *sources], inputs[0].device)[0]
        else:
            given += *scalars, *sources
            out = prepared.forward(given, inputs[0].device)[0]
        if prepared.counters:  # a kernel's write moves no version
            increment_version([inputs[index] for index in prepared.counters])
        context.note(*prepared.forward.calls)
        return out

    def compiled(self, inputs: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
        """The same inside another compiler's graph, which may be traced again on tensors that hold no data."""
        if not any(map(is_traced, inputs)):
            return self(inputs, scalars)
        found = library.call(self.graph, inputs, scalars, self.modes(inputs[0].device.type), self.steady)
        return self._refused(found, inputs, scalars, "compiled") if isinstance(found, Refusal) else found

    def _refused(self, refusal: Refusal, inputs: Sequence[Tensor], scalars: Sequence[float], method: str) -> Tensor:
        """Only the piece that is at fault takes the reference."""
        graph = self.graph
        if not refusal.is_local or len(self._pieces) == 1:
            given = [
                _channels_last(tensor) if value in graph.batched else tensor
                for value, tensor in zip(graph.inputs, inputs, strict=True)
            ]
            return _channels_last(self._by_reference(given, scalars, None if method == "compiled" else refusal.reason))
        values: dict[str, Any] = dict(zip((*graph.inputs, *graph.scalars), (*inputs, *scalars), strict=True))
        for piece in self._pieces:
            operands = ([values[value] for value in each] for each in (piece.graph.inputs, piece.graph.scalars))
            values[piece.graph.output] = getattr(piece, method)(*operands)
            for value in piece.graph.batched:
                if graph.readers[value][-1][0].output in piece.graph.producers:
                    del values[value]
        return values[graph.output]

    def _by_reference(self, inputs: Sequence[Tensor], scalars: Sequence[float], reason: str | None) -> Tensor:
        given = dict(zip((*self.graph.inputs, *self.graph.scalars), (*inputs, *scalars), strict=True))
        return reference.evaluate(
            self.graph, given, None if reason is None else reference.recorder(state.context, reason)
        )


def _channels_last(tensor: Tensor) -> Tensor:
    return with_strides(tensor, map_form(tensor.shape, tensor.dtype).strides)
