"""A transposed convolution stays with the vendor, but its bias can join what follows it."""

from torch import fx

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.fusion.readings import is_map
from convweld.nn import _markers
from convweld.ops.common.tensors import is_traced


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
        node.target, node.args, node.kwargs = (
            product.target,
            (*product.args[:2], bias, *product.args[3:]),
            product.kwargs,
        )
        graph.erase_node(product)
