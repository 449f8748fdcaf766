"""Cutting a graph of primitives into pieces that run one after another. Each has one output."""

from collections.abc import Iterable, Mapping

from convweld.graph import rewrites
from convweld.graph.nodes import PRIMITIVES, Graph

# DistributedDataParallel's bucket. A graph hands autograd its gradients only when all its backward has run.
_BYTES_OF_GRADIENTS = 25 * 1024 * 1024


def _last_reads(graph: Graph) -> list[int]:
    return [graph.positions[graph.readers[node.output][-1][0].output] for node in graph.nodes[:-1]]


def _ends(graph: Graph) -> list[int]:
    """The nodes that finish a fused one, and so may be the last of a piece."""
    fused = {node.output for node in rewrites.fuse(graph).nodes if node.op not in ("product", "channels", "enlarge")}
    return [index for index, node in enumerate(graph.nodes[:-1]) if node.output in fused]


def _cut(graph: Graph, places: Iterable[int]) -> list[Graph]:
    ends = [*(place + 1 for place in sorted(places)), len(graph.nodes)]
    return [Graph(graph.nodes[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def _with_crossing(places: Iterable[int], last_reads: list[int]) -> set[int]:
    """A value that crosses a cut is a piece's output, so there is a cut after it too."""
    found = set(places)
    for index in reversed(range(max(found, default=0))):
        if any(index < place < last_reads[index] for place in found):
            found.add(index)
    return found


def _fuses(pieces: Iterable[Graph]) -> bool:
    return not any(node.op in PRIMITIVES for piece in pieces for node in rewrites.fuse(piece).nodes)


def finest(graph: Graph) -> list[Graph]:
    last_reads, ends, places, start = _last_reads(graph), _ends(graph), [], 0
    for index in ends:
        pieces = Graph(graph.nodes[start : index + 1]), Graph(graph.nodes[index + 1 :])
        if max(last_reads[start:index], default=0) <= index and _fuses(pieces):
            places.append(index)
            start = index + 1
    return _cut(graph, places)


def _narrow_places(graph: Graph) -> set[int]:
    """Where one value crosses; or, with skip connections around, fewer than just before and after."""
    last_reads, ends = _last_reads(graph), _ends(graph)
    crossing = [0, *(sum(last > index for last in last_reads[: index + 1]) for index in ends), 0]
    around = zip(ends, crossing, crossing[1:], crossing[2:], strict=False)
    return {index for index, before, here, after in around if here == 1 or here < min(before, after)}


def by_gradients(graph: Graph, nbytes: Mapping[str, int]) -> list[Graph]:
    """Pieces of about one bucket of parameters each, counted from the end, where backward starts."""
    if sum(nbytes.values()) < _BYTES_OF_GRADIENTS:
        return [graph]
    last_reads, ends, narrow = _last_reads(graph), set(_ends(graph)), _narrow_places(graph)
    chosen, total = set[int](), 0
    for index in reversed(range(len(graph.nodes))):
        if total >= _BYTES_OF_GRADIENTS and index in narrow:
            places = _with_crossing({*chosen, index}, last_reads)
            if places <= ends and _fuses(_cut(graph, places)):
                chosen = places
        total = 0 if index in chosen else total
        total += sum(nbytes.get(value, 0) for value in graph.nodes[index].inputs.values())
    return _cut(graph, chosen)
