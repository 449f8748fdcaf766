"""x · squash(conv(act(conv(mean(x))))), where x is a norm's output, becomes one node, which never stores x.

gate    y, statistics, reduce_weight, reduce_bias, expand_weight, expand_bias
"""

from typing import NamedTuple

from convweld.graph.nodes import Graph, Node
from convweld.graph.rewrites.changes import Changes, absorbed, statistics_of
from convweld.ops.elementwise.activations import SQUASHES, Activation
from convweld.ops.norm.problem import Tail

_NETWORK = ("activation", "conv", "activation", "conv", "mean")  # from the product back to the map


class Gate(NamedTuple):
    tail: Tail  # of the norm
    act: Activation
    squash: Activation


def _network(graph: Graph, factors: str) -> list[Node]:
    nodes: list[Node] = []
    for op in _NETWORK:
        if not (node := graph.private(nodes[0].inputs["x"] if nodes else factors, op)):
            return []
        nodes.insert(0, node)
    return nodes


def _is_linear(conv: Node) -> bool:
    window = conv.settings
    unpadded = window.padding in ("same", "valid") or not any(window.padding)
    return unpadded and window.groups == 1 and set(window.stride) == {1}


def _matched(graph: Graph, product: Node, x: str, factors: str) -> Changes:
    norm, network = graph.made_by(x, "normalize"), _network(graph, factors)
    if not (norm and network and network[0].inputs["x"] == x and len(graph.readers[x]) == 2):
        return {}
    _, reduce, act, expand, squash = network
    if not (_is_linear(reduce) and _is_linear(expand)) or statistics_of(graph, norm).settings.by_sample:
        return {}
    if squash.settings.name not in SQUASHES or act.settings.is_learned or norm.settings.learns:
        return {}
    inputs = dict(norm.inputs)
    for name, conv in ("reduce", reduce), ("expand", expand):
        inputs |= {f"{name}_{role}": value for role, value in conv.inputs.items() if role != "x"}
    settings = Gate(norm.settings, act.settings, squash.settings)
    return absorbed(graph, norm, *network, product, op="gate", inputs=inputs, settings=settings)


def gate(graph: Graph) -> Changes:
    changes: Changes = {}
    for product in (node for node in graph.nodes if node.op == "multiply"):
        first, second = product.inputs.values()
        changes |= _matched(graph, product, first, second) or _matched(graph, product, second, first)
    return changes
