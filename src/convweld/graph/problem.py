"""One call of a graph as a hashable description, and what planning learns from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from convweld.graph.nodes import Graph, Node
from convweld.runtime.device import Device
from convweld.runtime.memory import Form, form_of


class Facts(NamedTuple):
    """What planning may know of a tensor."""

    form: Form
    device: torch.device
    is_plain: bool  # not of a subclass
    needs_gradient: bool


def facts(tensor: Tensor, plain: bool) -> Facts:
    return Facts(form_of(tensor), tensor.device, plain, tensor.requires_grad and torch.is_grad_enabled())


class Modes(NamedTuple):
    """The switches in force."""

    autocast: torch.dtype | None
    tf32: bool
    requested_backend: str | None
    ranks: tuple[int, ...] = ()  # in each of the graph's process groups
    replayed: bool = False  # as in `Context`


class Boundary(NamedTuple):
    """Why the caller would copy maps around the call. A schedule may spare it that, and need not."""

    changing: frozenset[str] = frozenset()  # inputs that may be written to before backward
    default_layout: frozenset[str] = frozenset()  # is wanted for the output, and for these inputs' gradients


class GraphProblem(NamedTuple):
    graph: Graph
    inputs: tuple[Facts, ...]
    modes: Modes
    boundary: Boundary = Boundary()

    @property
    def given(self) -> dict[str, Facts]:
        return dict(zip(self.graph.inputs, self.inputs, strict=True))

    @property
    def device(self) -> torch.device:
        return self.inputs[0].device

    @property
    def needs_gradient(self) -> frozenset[str]:
        needed = {value for value, facts in self.given.items() if facts.needs_gradient}
        for node in self.graph.nodes:
            if not needed.isdisjoint(node.inputs.values()):
                needed.add(node.output)
        return frozenset(needed)

    @property
    def maps_that_stock_saves(self) -> set[str]:
        """An add saves neither operand. Nor does a frozen norm that is written out as a product and a sum. A
        convolution under autocast saves a copy, and so may a norm by sample."""
        given, differentiated = self.given, self.needs_gradient

        def saves(node: Node, role: str, value: str) -> bool:
            if node.op in ("conv", "transposed"):
                return self.modes.autocast in (None, given[value].form.dtype)
            is_batch_norm = node.op == "norm" and node.settings.spans == "batch"
            return role == "scale" or (is_batch_norm and not node.settings.promotes)

        return {
            value
            for value in self.graph.batched
            for node, role in self.graph.readers[value]
            if node.output in differentiated and saves(node, role, value)
        }

    def ranks(self, group: str | None) -> int:
        return 1 if group is None else self.modes.ranks[self.graph.groups.index(group)]


@dataclass(frozen=True)
class Known:
    """What rewrites and tasks go by."""

    problem: GraphProblem
    device: Device
    forms: Mapping[str, Form]  # with stock's dtypes
    needs_gradient: frozenset[str]
    symbolic: bool  # some sizes are symbols. Choices that look a size up are left out, so none may change what is saved

    @property
    def requested_backend(self) -> str | None:
        return self.problem.modes.requested_backend
