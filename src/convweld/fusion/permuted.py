"""Layers that work on a map's last axis, after a permute has put the channels there, as in ConvNeXt.

In channels-last that permute moves nothing. So the layers are written as working on the map itself: a layer norm over
channels, linear layers as 1×1 convolutions, activations and a layer scale.
"""

from typing import Any

import torch.nn.functional as F
from torch import fx

from convweld.fusion import calls, norms
from convweld.fusion.dynamo import example
from convweld.fusion.primitives import is_activation
from convweld.fusion.readings import is_float_beside, is_map, is_vector
from convweld.graph.strides import Order, channels_last_order
from convweld.nn import _markers

_LAYER_NORM = {"normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5}


def _order(node: fx.Node) -> Order | None:
    """The axes that a permute or a transpose of a map takes."""
    name = calls.name_of(node)
    if name not in ("permute", "transpose") or node.kwargs or not (is_map(node) and is_map(node.args[0])):
        return None
    given: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
    if not (isinstance(given, tuple | list) and all(type(axis) is int for axis in given)):
        return None
    rank = example(node).dim()
    axes = [axis % rank for axis in given]
    if name == "permute":
        return tuple(axes)
    swapped = dict(zip(axes, reversed(axes), strict=True))
    return tuple(swapped.get(axis, axis) for axis in range(rank))


def _are_plain(x: fx.Node, *tensors: Any, rank: int = 1) -> bool:
    return all(is_float_beside(each, x) and example(each).dim() == rank for each in tensors if each is not None)


def _layer_norm(node: fx.Node, x: fx.Node) -> tuple[Any, ...] | None:
    """The marker's arguments after the map."""
    given = calls.bound(node, _LAYER_NORM) if node.target is F.layer_norm and node.args[:1] == (x,) else None
    if not (given and len(given["normalized_shape"]) == 1 and _are_plain(x, given["weight"], given["bias"])):
        return None
    widens = example(node).dtype != example(x).dtype
    return (given["weight"], given["bias"], given["eps"], widens) if norms.takes_dtypes(node, given) else None


def _linear(node: fx.Node, x: fx.Node) -> tuple[Any, ...] | None:
    given = (
        calls.bound(node, {"weight": None, "bias": None}) if node.target is F.linear and node.args[:1] == (x,) else None
    )
    if not (given and _are_plain(x, given["weight"], rank=2) and _are_plain(x, given["bias"])):
        return None
    if given["bias"] is not None and example(given["bias"]).shape != example(given["weight"]).shape[:1]:
        return None
    ones = (1,) * (example(x).dim() - 2)
    return given["weight"], given["bias"], (ones, (0,) * len(ones), ones, 1), True


def _scale(node: fx.Node, x: fx.Node) -> fx.Node | None:
    if calls.name_of(node) != "mul" or len(node.args) != 2 or node.kwargs or x.target is not _markers.convolution:
        return None
    other: Any = node.args[node.args[0] is x]
    return other if is_vector(other, x) else None


def _turn(node: fx.Node, x: fx.Node, turned: fx.Node) -> bool:
    """Let a reader of x work on the same map with its channels second, if it can."""
    if not is_map(node):
        return False
    if arguments := _layer_norm(node, x):
        node.target, node.args, node.kwargs = _markers.layer_norm, (turned, *arguments), {}
    elif arguments := _linear(node, x):
        node.target, node.args, node.kwargs = _markers.convolution, (turned, *arguments), {}
    elif scale := _scale(node, x):
        norms.mark_scale(node, turned, scale)
    elif not (is_activation(node) and node.all_input_nodes == [x]):
        return False
    node.meta["example_value"] = example(node).movedim(-1, 1)
    return True


def _unpermute(permute: fx.Node, norm: fx.Node) -> None:
    graph, order = permute.graph, channels_last_order(example(permute).dim())
    if not calls.in_the_same_modes(permute, norm) or not _turn(norm, permute, permute.all_input_nodes[0]):
        return
    last = norm
    while len(last.users) == 1 and _turn(user := next(iter(last.users)), last, last):
        last = user
    users = list(last.users)
    back = _order(users[0]) if len(users) == 1 and calls.in_the_same_modes(last, users[0]) else None
    if back and tuple(order[axis] for axis in back) == tuple(range(len(order))):
        users[0].replace_all_uses_with(last)
        graph.erase_node(users[0])
    else:
        with graph.inserting_after(last):
            again = graph.call_method("permute", (last, order))
        again.meta["example_value"] = example(last).permute(order)
        for user in users:
            user.replace_input_with(last, again)
    if not permute.users:
        graph.erase_node(permute)


def _follows_a_convolution(node: fx.Node) -> bool:
    return node.target is _markers.convolution or calls.name_of(node) in calls.CONVOLUTIONS


def unpermute(graph: fx.Graph) -> None:
    """From each layer norm of a permuted map. A transformer's tokens are no map, unless a convolution made them."""
    for norm in graph.find_nodes(op="call_function", target=F.layer_norm):
        permute = norm.args[0] if norm.args else None
        if isinstance(permute, fx.Node) and (order := _order(permute)) and order == channels_last_order(len(order)):
            if len(order) > 3 or _follows_a_convolution(permute.all_input_nodes[0]):
                _unpermute(permute, norm)
