"""A transposed convolution's bias can join what follows it. So can the rest of it, if its window is its stride."""

import math
from collections.abc import Mapping
from typing import Any

from torch import fx

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.fusion.readings import Reading, is_map
from convweld.nn import _markers
from convweld.nn._layers import per_axis
from convweld.ops.common.tensors import is_traced
from convweld.ops.phases.problem import Phases

_PARAMETERS = {"weight": None, "bias": None, "stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def runs_in_phases(taps: tuple[int, ...], settings: Mapping[str, Any]) -> bool:
    """The settings are a call's arguments or a module's attributes, which have the same names."""
    axes = len(taps)
    window = [per_axis(settings[name], axes) for name in ("stride", "padding", "output_padding", "dilation")]
    return settings["groups"] == 1 and window == [taps, (0,) * axes, (0,) * axes, (1,) * axes] and math.prod(taps) > 1


def reading(node: fx.Node) -> Reading | None:
    given = calls.bound(node, _PARAMETERS)
    if not given or given["bias"] is not None or len(node.all_input_nodes) != 2 or not is_map(given["weight"]):
        return None
    shape = example(given["weight"]).shape
    is_fixed = all(type(size) is int for size in shape) and len(shape) == example(node).dim()
    if not is_fixed or not runs_in_phases(taps := tuple(shape[2:]), given):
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
