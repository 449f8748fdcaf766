"""Small changes to a captured graph that let more of it fuse."""

import operator

import torch
from torch import fx

from convweld.fusion import aliasing, calls, dynamo
from convweld.fusion.dynamo import example
from convweld.fusion.readings import is_map
from convweld.nn import _markers
from convweld.nn._layers import per_axis

_CONV = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_NORM = dict.fromkeys(("running_mean", "running_var", "weight", "bias")) | {
    "training": False,
    "momentum": 0.1,
    "eps": 1e-5,
}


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


def _counter_before(norm: fx.Node) -> fx.Node | None:
    """The `num_batches_tracked.add_(1)` with which a norm's forward begins."""
    node = norm.prev
    while node.op == "placeholder":
        node = node.prev
    counts = calls.name_of(node) == "add_" and node.args[1:] == (1,) and not node.users and not node.kwargs
    return node if counts and (example(node).dtype, example(node).dim()) == (torch.int64, 0) else None


def mark_stock_layers(graph: fx.Graph) -> None:
    """For a model that `fuse` has not seen: PyTorch's own functions become markers."""
    for node in list(graph.nodes):
        if not (node.op == "call_function" and node.args and is_map(node.args[0])):
            continue
        if node.target is torch.conv2d and (given := calls.bound(node, _CONV)):
            settings = [given[name] for name in ("stride", "padding", "dilation")]
            if not any(isinstance(setting, fx.Node) for setting in settings):
                window = (*map(per_axis, settings), given["groups"])
                node.target, node.kwargs = _markers.convolution, {}
                node.args = (node.args[0], given["weight"], given["bias"], window, True)
        elif node.target is torch.nn.functional.batch_norm and (given := calls.bound(node, _NORM)):
            counting = _counter_before(node) if given["training"] is True else None
            tensors = (*(given[role] for role in _markers.NORM_ROLES[:4]), counting.args[0] if counting else None)
            node.target, node.kwargs = _markers.batch_norm, {}
            node.args = (
                node.args[0],
                tensors,
                given["momentum"],
                given["eps"],
                (given["training"], False, False, None),
                True,
            )
            if counting:
                graph.erase_node(counting)
