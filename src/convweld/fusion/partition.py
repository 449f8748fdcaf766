"""Dividing a captured graph's primitives into regions. Each runs as a whole, in the place of its last node."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.fusion.primitives import Primitive
from convweld.fusion.readings import is_map, is_one_pixel
from convweld.graph import rewrites
from convweld.graph.nodes import NORMS, PRIMITIVES, Graph
from convweld.nn import _markers
from convweld.ops.norm.problem import NormSettings


class _Effects(NamedTuple):
    reads: set[Hashable]  # memory, by its root
    writes: set[Hashable]


def _effects(node: fx.Node, roots: Mapping[fx.Node, fx.Node]) -> _Effects:
    """The graph's inputs may overlap in a later call, so a stock call that writes to one writes to all of its dtype."""

    def shared(root: fx.Node) -> set[Hashable]:
        return {getattr(example(root), "dtype", None)} if root.op == "placeholder" else set()

    reads = {each for source in node.all_input_nodes for each in (roots[source], *shared(roots[source]))}
    if node.target is _markers.norm:
        arguments: Any = node.args
        settings, running = NormSettings(*arguments[4]), arguments[1][2:]
        writes: set[Hashable] = {roots[each] for each in running if each is not None and settings.batch_statistics}
        return _Effects(reads, writes | ({"collectives"} if settings.group is not None else set()))
    changed = [] if node.target in calls.MARKERS else [roots[source] for source in calls.may_change(node)]
    return _Effects(reads, {each for root in changed for each in (root, *shared(root))})


class _Order:
    """Which nodes must keep their order."""

    def __init__(self, graph: fx.Graph, roots: Mapping[fx.Node, fx.Node]) -> None:
        self.nodes = list(graph.nodes)
        self.place = {node: index for index, node in enumerate(self.nodes)}
        self.walls = {self.place[node] for node in self.nodes if calls.changes_state(node)}
        self._effects = {node: _effects(node, roots) for node in self.nodes if node.op.startswith("call")}
        self._readers: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._writers: defaultdict[Hashable, list[int]] = defaultdict(list)
        for node, (reads, writes) in self._effects.items():
            for memory in reads | writes:
                self._readers[memory].append(self.place[node])
            for memory in writes:
                self._writers[memory].append(self.place[node])

    def conflicts(self, node: fx.Node, end: int) -> list[int]:
        """The places after the node, up to `end`, that it may not pass."""
        reads, writes = self._effects[node]
        lists = [*(self._writers[memory] for memory in reads), *(self._readers[memory] for memory in writes)]
        start = self.place[node]
        return sorted(place for each in lists for place in each[bisect_right(each, start) : bisect_right(each, end)])


def _gather(order: _Order, candidates: Collection[fx.Node]) -> list[list[fx.Node]]:
    """From the last node back: each joins its readers' region, if they are all in one and it can wait for its end."""
    walls = set(order.walls)
    while True:
        ends: dict[fx.Node, fx.Node] = {}
        found, next_wall = set(), len(order.nodes)
        for node in reversed(order.nodes):
            if node in candidates:
                end, *others = {ends.get(user) for user in node.users} or {None}
                ends[node] = node
                if end is not None and not others and order.place[end] < next_wall:
                    passed = order.conflicts(node, order.place[end])
                    found.update([place for place in passed if ends.get(order.nodes[place]) is not end][:1])
                    ends[node] = end
            next_wall = order.place[node] if order.place[node] in walls else next_wall
        if not found:
            break
        walls |= found  # so that the cut falls there, and not in the middle of a layer
    regions: defaultdict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in reversed(ends):
        regions[ends[node]].append(node)
    return sorted(regions.values(), key=lambda region: order.place[region[-1]])


def _left_out(graph: Graph, nodes: Mapping[str, fx.Node], normless_rank: int | None) -> Iterator[str]:
    """The primitives that no rewrite takes in, and those that stock PyTorch runs at less cost."""
    suits = is_map(last := nodes[graph.output]) and example(last).dim() == normless_rank
    if not suits and not any(node.op in NORMS for node in graph.nodes):
        yield from graph.producers
        return
    for node in rewrites.fuse(graph).nodes:
        if node.op in PRIMITIVES:
            yield node.output
        elif node.op == "convolution" and is_one_pixel(example(nodes[node.parts[0].output]).shape[2:]):
            yield node.parts[0].output
    for node in graph.nodes:
        if node.inputs.get("weight") in graph.producers:  # kernels take a weight from outside, in its own layout
            yield node.output
        # A slice of a map from outside is free as a view. A last concatenation would convert such a map for nothing.
        is_free = node.op == "slice" or (node.op == "cat" and node.output == graph.output)
        if is_free and not graph.producers.keys() >= set(node.inputs.values()):
            yield node.output


def partition(
    graph: fx.Graph,
    roots: Mapping[fx.Node, fx.Node],
    primitives: Mapping[fx.Node, Primitive],
    normless_rank: int | None,
) -> list[Graph]:
    """Some primitives are left to stock PyTorch, and the rest are then divided again. A region needs a norm, unless its
    maps have `normless_rank`."""
    order, candidates, nodes = _Order(graph, roots), dict(primitives), {node.name: node for node in primitives}
    while True:
        graphs = [Graph(tuple(candidates[node].node for node in region)) for region in _gather(order, candidates)]
        left = {value for each in graphs for value in _left_out(each, nodes, normless_rank)}
        if not left:
            return graphs
        candidates = {node: primitive for node, primitive in candidates.items() if node.name not in left}
