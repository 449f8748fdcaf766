"""A transposed convolution's bias can join what follows it. So can the rest of it, if its window is its stride."""

import math

from torch import fx

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.fusion.readings import Reading, is_map
from convweld.nn import _markers
from convweld.nn._layers import per_axis
from convweld.ops.common.tensors import is_traced
from convweld.ops.phases.problem import Phases

_PARAMETERS = {"weight": None, "bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def reading(node: fx.Node) -> Reading | None:
    given, axes = calls.bound(node, _PARAMETERS), example(node).dim() - 2
    if not given or given["bias"] is not None or len(node.all_input_nodes) != 2 or given["groups"] != 1:
        return None
    if not is_map(given["weight"]):
        return None
    taps = tuple(example(given["weight"]).shape[2:])
    settings = [per_axis(given[name], axes) for name in ("stride", "padding", "output_padding", "dilation")]
    is_fixed = all(type(size) is int for size in example(given["weight"]).shape) and len(taps) == axes
    if not is_fixed or settings != [taps, (0,) * axes, (0,) * axes, (1,) * axes] or math.prod(taps) == 1:
        return None
    return Reading("transposed", Phases(taps), {"x": node.args[0], "weight": given["weight"]})


def split_biases(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if calls.name_of(node) in calls.TRANSPOSED and len(node.args) > 2 and is_map(node):
            x, weight, bias, *window = node.args
            if is_traced(example(bias)) and example(weight).dim() == example(node).dim():
                with graph.inserting_before(node):
                    product = graph.call_function(node.target, (x, weight, None, *window), node.kwargs)
                product.meta |= {**node.meta, "example_value": example(node).clone()}
                node.target, node.args, node.kwargs = _markers.shift, (product, bias), {}


def rejoin_biases(graph: fx.Graph) -> None:
    """Those that no region took."""
    for node in graph.find_nodes(op="call_function", target=_markers.shift):
        product, bias = node.all_input_nodes
        if calls.name_of(product) not in calls.TRANSPOSED:
            continue
        node.target, node.args, node.kwargs = (
            product.target,
            (*product.args[:2], bias, *product.args[3:]),
            product.kwargs,
        )
        graph.erase_node(product)
