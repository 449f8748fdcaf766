"""Small changes to a captured graph that let more of it fuse."""

import operator
from typing import Any

import torch
from torch import fx

from convweld.fusion import aliasing, calls, dynamo
from convweld.fusion.dynamo import example
from convweld.fusion.readings import is_map
from convweld.nn import _markers
from convweld.nn._layers import per_axis
from convweld.runtime.torch_compat import tree_leaves

_AXES: dict[Any, int] = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def _replace(node: fx.Node, new: fx.Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def mark_opaque(graph: fx.Graph) -> None:
    """A call that changes a tensor's sizes or strides in place changes its example too, which then says nothing true
    of earlier calls. All that touches such memory is left exactly as it is."""
    roots = aliasing.roots(graph)
    changed = {roots[node.all_input_nodes[0]] for node in graph.nodes if calls.name_of(node) in calls.CHANGES_STRIDES}
    for node in graph.nodes:
        if not changed.isdisjoint(roots[each] for each in (node, *node.all_input_nodes)):
            node.meta["opaque"] = True


def stop_reading_maps(graph: fx.Graph) -> None:
    """A call that wants only a map's sizes or dtype gets them elsewhere, so that the map need not be stored."""
    for node in list(graph.nodes):
        source, name, value = node.args[0] if node.args else None, calls.name_of(node), example(node)
        if not (isinstance(source, fx.Node) and is_map(source)) or source.op == "placeholder":
            continue
        if name in ("new_empty", "new_zeros", "new_ones") and "size" not in node.kwargs:
            node.op, node.target, node.args = "call_function", getattr(torch, name.removeprefix("new_")), node.args[1:]
            node.kwargs = {**node.kwargs, "dtype": value.dtype, "device": value.device}
        elif name in ("size", "numel") and isinstance(value, torch.SymInt | torch.Size):
            if found := dynamo.sizes_from_inputs(graph, value if isinstance(value, torch.Size) else [value]):
                with graph.inserting_before(node):
                    sizes = graph.call_function(*found)
                    sizes.meta["example_value"] = value
                    if not isinstance(value, torch.Size):
                        sizes = graph.call_function(operator.getitem, (sizes, 0))
                        sizes.meta["example_value"] = value
                _replace(node, sizes)


def remove_unit_factors(graph: fx.Graph) -> None:
    """A block whose output may be divided by a setting usually divides it by one."""
    for node in list(graph.nodes):
        if calls.name_of(node) in ("mul", "truediv", "div") and node.args[1:] == (1,) and not node.kwargs:
            # These make a tensor that their own backward does not read, so it may take the quotient's place.
            x = node.all_input_nodes[0]
            if is_map(x) and len(x.users) == 1 and (calls.name_of(x) == "add" or x.target is _markers.convolution):
                if calls.in_the_same_modes(x, node):
                    x.meta["example_value"] = example(node)
                    _replace(node, x)


def skip_contiguous(graph: fx.Graph) -> None:
    """A map is not copied into the default layout for calls that are blind to layout, unless it may change later."""
    found = [
        node
        for node in graph.nodes
        if calls.name_of(node) == "contiguous" and len(node.args) == 1 and is_map(node) and is_map(node.args[0])
    ]
    roots = aliasing.roots(graph) if found else {}
    changes = aliasing.last_changes(graph, roots) if found else {}
    for node in found:
        x = node.all_input_nodes[0]
        are_blind = all(calls.is_blind(user) and roots[user] is user and is_map(user) for user in node.users)
        keeps_gradient = all(calls.in_the_same_modes(node, user) for user in node.users)
        if are_blind and keeps_gradient and all(changes.get(roots[each], node) <= node for each in (x, node)):
            for user in node.users:
                user.meta["own_layout"] = True
            _replace(node, x)


def mark_stock_convolutions(graph: fx.Graph) -> None:
    """PyTorch's own functions become markers, whichever subclass or code called them."""
    for node in graph.nodes:
        axes = _AXES.get(node.target, 0) if node.op == "call_function" else 0
        if axes and (given := calls.bound(node, _CONV)) and is_map(node) and example(node).dim() == axes + 2:
            settings = [given[name] for name in ("stride", "padding", "dilation")]
            sizes = tree_leaves((settings, given["groups"], *example(given["weight"]).shape))
            if is_map(given["weight"]) and all(type(size) in (int, str) for size in sizes):
                window = (*(per_axis(setting, axes) for setting in settings), given["groups"])
                node.target, node.kwargs = _markers.convolution, {}
                node.args = (node.args[0], given["weight"], given["bias"], window, True)
