"""What a rewrite of a graph returns, and steps that several rewrites share."""

from collections.abc import Callable, Hashable, Sequence

from convweld.graph.nodes import Graph, Node
from convweld.runtime.schedule import Task

# By a node's output: the nodes that take its place, which may be none; or why the rewrite declined it.
Changes = dict[str, tuple[Node, ...] | str]


def applied(graph: Graph, changes: Changes) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        change = changes.get(node.output, "")
        nodes += (node,) if isinstance(change, str) else change
    return Graph(tuple(nodes))


def absorbed(graph: Graph, norm: Node, *later: Node, **changed: object) -> Changes:
    """A node that applies a norm takes these nodes in, and runs in the last one's place.

    Ranks must agree on the order of their collectives even if one of them runs the reference, so a norm that they
    share does not move past another.
    """
    if shares_statistics(graph, norm) and norms_between(graph, norm.output, later[-1].output):
        return {}
    return merged(norm, *later, **changed)


def merged(norm: Node, *later: Node, **changed: object) -> Changes:
    new = norm._replace(output=later[-1].output, parts=(*norm.parts, *later), **changed)  # type: ignore[arg-type]
    return {**{node.output: () for node in (norm, *later)}, new.output: (new,)}


def statistics_of(graph: Graph, norm: Node) -> Node:
    return graph.producers[norm.inputs["statistics"]]


def shares_statistics(graph: Graph, norm: Node) -> bool:
    return statistics_of(graph, norm).settings.group is not None


def norms_between(graph: Graph, first: str, last: str) -> list[str]:
    """The statistics that are taken after one value is made and before another."""
    between = graph.nodes[graph.positions[first] + 1 : graph.positions[last]]
    return [node.output for node in between if node.op == "statistics"]


def grouped(
    tasks: Sequence[Task], kind: Callable[[Task], Hashable], has_room: Callable[[Sequence[Task], Task], bool]
) -> list[list[Task]]:
    """Each task that has a kind moves up to the latest group of that kind, if there is room. Any other stays alone."""
    groups: list[list[Task]] = []
    latest: dict[Hashable, list[Task]] = {}
    for task in tasks:
        if (found := kind(task)) and found in latest and has_room(latest[found], task):
            latest[found].append(task)
        else:
            groups.append([task])
            latest[found] = groups[-1]
    return groups
