"""Nodes and graphs. They know no sizes, no rank and no model: a value is only a name.

A graph starts out in primitives, whose roles and settings are:

    conv            x, weight, bias   (a weight with no taps is a linear layer's)         Window
    transposed      x, weight         (a convolution whose window is its stride)          Phases
    norm            x, weight, bias, running_mean, running_var, counter, momentum, eps    NormSettings
    layer_norm      x, weight, bias, eps              (over the channels)                 LayerNorm
    shift           x, bias           (of a transposed convolution)
    activation      x, slopes                                                             Activation
    add             x, z                                                                  Add
    scale           x, scale          (factors that need no gradient)                     Scale
    max_pool        x                                                                     MaxPool
    avg_pool        x                                                                     AveragePool, AdaptivePool
    interpolate     x, like           (an empty map with the output's sides)              Resize
    cat             x, x1, x2, …      (along the channels)
    slice           x                                                                     Channels
    mean            x                 (over all of a map's pixels)
    multiply        x, z                                                                  Multiply
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

PRIMITIVES = (
    "conv", "norm", "activation", "add", "scale", "max_pool", "avg_pool", "interpolate", "cat", "slice", "mean",
    "multiply", "shift", "layer_norm", "transposed",
)  # fmt: skip
NORMS = ("norm", "layer_norm")
CONVOLUTIONS = ("product", "gram", "normalized_product", "convolution")  # the fused nodes that take x in their dtype
SCALAR_ROLES = ("momentum", "eps")  # floats that are read at each call
RUNNING_ROLES = ("running_mean", "running_var", "counter")
_BATCHED_ROLES = ("x", "z", "scale", "like")


def part_roles(parts: Iterable[Any]) -> dict[str, Any]:
    """A concatenation's operands by role."""
    return {f"x{index or ''}": part for index, part in enumerate(parts)}


class Add(NamedTuple):
    keeps_dtype: bool = False  # of x, as `x += z` does
    broadcasts: bool = False
    by_channel: bool = False  # z has one number for each channel of a sample


class Multiply(NamedTuple):
    by_channel: bool = False


class Scale(NamedTuple):
    by_channel: bool = False  # one factor for each channel of a sample, and not one for all of them


class Node(NamedTuple):
    op: str
    inputs: Mapping[str, str]  # the value in each role. A role that is absent has no entry
    output: str
    settings: Any = None
    parts: tuple["Node", ...] = ()  # the primitives that a rewrite made it from

    def __str__(self) -> str:
        inputs = ", ".join(f"{role}={value}" for role, value in self.inputs.items())
        return f"{self.output} = {self.op}({inputs}) {self.settings or ''}".rstrip()


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run. The last one gives the graph's one output."""

    nodes: tuple[Node, ...]

    @property
    def output(self) -> str:
        return self.nodes[-1].output

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def positions(self) -> dict[str, int]:
        return {node.output: index for index, node in enumerate(self.nodes)}

    @cached_property
    def readers(self) -> dict[str, list[tuple[Node, str]]]:
        """For each value that is read: the nodes that read it, and in which role."""
        found: dict[str, list[tuple[Node, str]]] = {}
        for node in self.nodes:
            for role, value in node.inputs.items():
                found.setdefault(value, []).append((node, role))
        return found

    def _given(self, wanted: Iterable[str]) -> tuple[str, ...]:
        roles = set(wanted)
        outside = (item for item in self.readers.items() if item[0] not in self.producers)
        return tuple(value for value, readers in outside if any(role in roles for _, role in readers))

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        return self._given(SCALAR_ROLES)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The tensors that it is given."""
        return self._given({role for node in self.nodes for role in node.inputs}.difference(SCALAR_ROLES))

    @cached_property
    def batched(self) -> tuple[str, ...]:
        """Those inputs of a graph of primitives whose sizes change with the batch."""
        parts = {role for node in self.nodes if node.op == "cat" for role in node.inputs}
        return self._given((*_BATCHED_ROLES, *parts))

    @cached_property
    def advanced(self) -> tuple[str, ...]:
        """The running statistics that a graph of primitives changes in place."""
        norms = (node for node in self.nodes if node.op == "norm" and node.settings.batch_statistics)
        return tuple({node.inputs[role]: None for node in norms for role in RUNNING_ROLES if role in node.inputs})

    @cached_property
    def groups(self) -> tuple[str, ...]:
        """The process groups across which a graph of primitives shares statistics."""
        return tuple(sorted({node.settings.group for node in self.nodes if node.op == "norm"} - {None}))

    def made_by(self, value: str | None, op: str) -> Node | None:
        node = self.producers.get(value or "")
        return node if node and node.op == op else None

    def private(self, value: str | None, op: str) -> Node | None:
        """The node of this op that made the value, if the value is read only once."""
        node = self.made_by(value, op)
        return node if node and len(self.readers.get(node.output, ())) == 1 else None

    def phases_of(self, value: str) -> Any:
        """Their `Phases`, if a convolution made the value's channels of several pixels each. Else None."""
        conv = self.made_by(value, "convolution")
        weights = conv and self.made_by(conv.inputs["weight"], "phase_weights")
        return weights and weights.settings

    @cached_property
    def _text(self) -> str:
        return "\n".join(map(str, self.nodes))

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._text == other._text
