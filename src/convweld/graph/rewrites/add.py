"""An add joins the pass that applies a norm, with the norm of what is added."""

from collections.abc import Collection
from typing import NamedTuple

from convweld.graph.nodes import Graph, Node
from convweld.graph.rewrites.changes import Changes, merged, norms_between, shares_statistics, statistics_of
from convweld.ops.norm.problem import Tail


class _Side(NamedTuple):
    norm: Node
    other: str


def _depth(graph: Graph, norm: Node | None) -> int:
    """How many layers in a row lead to this one's output and to nothing else."""
    count = 0
    while norm and count < 4 and (conv := graph.made_by(norm.inputs["y"], "product")):
        count += 1
        norm = graph.private(conv.inputs["x"], "normalize") or graph.private(conv.inputs["x"], "gate")
    return count


def _plain_layer(graph: Graph, value: str) -> Node | None:
    norm = graph.private(value, "normalize")
    bare = norm and norm.settings == Tail() and "residual" not in norm.inputs
    return norm if norm and bare and graph.made_by(norm.inputs["y"], "product") else None


def _keeps_collectives_in_order(graph: Graph, side: _Side, add: Node) -> bool:
    """A shared norm may move past a shortcut's norm, since backward takes those two together."""
    if not shares_statistics(graph, side.norm):
        return True
    other = _plain_layer(graph, side.other)
    passed = norms_between(graph, side.norm.inputs["statistics"], add.output)
    return not passed or (other is not None and passed == [other.inputs["statistics"]])


def _sides(graph: Graph, add: Node) -> list[_Side]:
    found = []
    for own, other in ("x", "z"), ("z", "x"):
        norm = graph.private(add.inputs[own], "normalize")
        if norm and not norm.settings.pool:
            found.append(_Side(norm, add.inputs[other]))
    return [side for side in found if _keeps_collectives_in_order(graph, side, add)]


def residual(graph: Graph) -> Changes:
    changes: Changes = {}
    for add in graph.nodes:
        if add.op == "add" and not add.settings.by_channel and (sides := _sides(graph, add)):
            # The main path is the one that could least be a shortcut.
            norm, other = max(
                sides, key=lambda side: (side.norm.settings.scaled, _depth(graph, side.norm), len(side.norm.parts))
            )
            changes |= merged(norm, add, inputs={**norm.inputs, "residual": other})
    return changes


def shortcut(graph: Graph, needs_gradient: Collection[str] | None) -> Changes:
    """A frozen shortcut that needs no gradient is left to finish in its convolution's epilogue."""
    changes: Changes = {}
    for main in graph.nodes:
        if main.op != "normalize" or not (other := _plain_layer(graph, main.inputs.get("residual", ""))):
            continue
        if statistics_of(graph, main).settings.by_sample != statistics_of(graph, other).settings.by_sample:
            continue
        frozen = not statistics_of(graph, other).settings.batch_statistics
        if frozen and needs_gradient is not None and other.output not in needs_gradient:
            continue
        passed = norms_between(graph, other.output, main.output)
        if shares_statistics(graph, other) and passed not in ([], [main.inputs["statistics"]]):
            continue
        inputs = {**main.inputs, "residual": other.inputs["y"], "residual_statistics": other.inputs["statistics"]}
        changes[other.output] = ()
        changes[main.output] = (main._replace(inputs=inputs, settings=main.settings._replace(residual_normed=True)),)
    return changes
