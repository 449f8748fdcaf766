"""Cutting a graph of primitives into pieces that run one after another."""

from collections.abc import Iterable, Mapping

from convweld.graph import rewrites
from convweld.graph.nodes import Graph

# DistributedDataParallel's bucket. A graph hands autograd its gradients only when all its backward has run.
_BYTES_OF_GRADIENTS = 25 * 1024 * 1024


def _places(graph: Graph) -> list[int]:
    """After which nodes a cut parts no fused node, and crosses one value alone."""
    ends = {node.output for node in rewrites.fuse(graph).nodes if node.op in ("normalize", "gate")}
    found, furthest = [], -1
    for index, node in enumerate(graph.nodes[:-1]):
        if furthest <= index and node.output in ends:
            found.append(index)
        furthest = max(furthest, graph.positions[graph.readers[node.output][-1][0].output])
    return found


def _cut(graph: Graph, places: Iterable[int]) -> list[Graph]:
    ends = [*(place + 1 for place in places), len(graph.nodes)]
    return [Graph(graph.nodes[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def finest(graph: Graph) -> list[Graph]:
    return _cut(graph, _places(graph))


def by_gradients(graph: Graph, nbytes: Mapping[str, int]) -> list[Graph]:
    """Pieces of about one bucket of parameters each, counted from the end, where backward starts."""
    places, chosen, total = set(_places(graph)), [], 0
    for index in reversed(range(len(graph.nodes))):
        if total >= _BYTES_OF_GRADIENTS and index in places:
            chosen.append(index)
            total = 0
        total += sum(nbytes.get(value, 0) for value in graph.nodes[index].inputs.values())
    return _cut(graph, reversed(chosen))
