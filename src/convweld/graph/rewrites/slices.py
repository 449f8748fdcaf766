"""Concatenations and channel slices, written so that few channels need be moved.

concatenate    x, x1, x2, …
channels       x                 settings: the Channels that it takes
"""

from collections.abc import Sequence

from convweld.graph.nodes import Graph, Node, part_roles
from convweld.graph.rewrites.changes import Changes
from convweld.ops.slices.problem import Channels


def _of_the_source(graph: Graph, node: Node) -> Node:
    """A slice of a slice is one of the whole map."""
    if not (outer := graph.made_by(node.inputs["x"], "slice")):
        return node
    outer, (first, end, _) = _of_the_source(graph, outer), node.settings
    start = outer.settings.first
    return node._replace(inputs=outer.inputs, settings=Channels(start + first, start + end, outer.settings.of))


def channels(graph: Graph) -> Changes:
    """A slice is a view in stock PyTorch, so it may not be the output."""
    slices = (node for node in graph.nodes[:-1] if node.op == "slice")
    return {node.output: (_of_the_source(graph, node)._replace(op="channels", parts=(node,)),) for node in slices}


def _whole(graph: Graph, parts: Sequence[str]) -> tuple[str, int]:
    """The map that the first few parts make up, and how many they are."""
    reached, start = 0, graph.made_by(parts[0], "channels")
    for count, part in enumerate(parts, 1):
        node = graph.made_by(part, "channels")
        if not (start and node and node.inputs == start.inputs and node.settings.first == reached):
            break
        if (reached := node.settings.end) == node.settings.of:
            return node.inputs["x"], count
    return parts[0], 1


def concatenate(graph: Graph) -> Changes:
    """Slices that make up a map count as that map. A concatenation that starts with all of an earlier one, as in
    DenseNet, takes that one for its first part."""
    changes: Changes = {}
    earlier: dict[tuple[str, ...], str] = {}
    for node in (node for node in graph.nodes if node.op == "cat"):
        rest, parts = list(node.inputs.values()), list[str]()
        while rest:
            part, count = _whole(graph, rest)
            parts, rest = [*parts, part], rest[count:]
        known = next((count for count in range(len(parts) - 1, 0, -1) if tuple(parts[:count]) in earlier), 0)
        nested = [earlier[tuple(parts[:known])], *parts[known:]] if known else parts
        earlier[tuple(parts)] = node.output
        changes[node.output] = (Node("concatenate", part_roles(nested), node.output, None, (node,)),)
    return changes


def unread(graph: Graph) -> Changes:
    return {node.output: () for node in graph.nodes if node.op == "channels" and node.output not in graph.readers}
