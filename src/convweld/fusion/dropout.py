"""Dropout in a captured graph. One that drops nothing goes, and one that drops whole channels becomes a product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from convweld.fusion import aliasing, calls, dynamo
from convweld.fusion.dynamo import example
from convweld.fusion.readings import is_map
from convweld.nn import _markers

_BY_CHANNELS = {"dropout1d": 3, "dropout2d": 4, "dropout3d": 5}  # the rank that each takes for a batch
_PARAMETERS = {"p": 0.5, "training": True, "inplace": False}


def _arguments(node: fx.Node, *names: str) -> dict[str, Any] | None:
    return (
        calls.bound(node, _PARAMETERS) if calls.name_of(node) in names and node.args and is_map(node.args[0]) else None
    )


def remove_idle(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        given = _arguments(node, "dropout", *_BY_CHANNELS)
        if given and (given["training"] is False or given["p"] == 0):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _factors(
    sizes: Sequence[int], ones: Sequence[int], kept: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The calls that PyTorch's own `dropout2d` makes, so the same channels drop and the generator ends up the same."""
    return torch.empty(*sizes, *ones, dtype=dtype, device=device).bernoulli_(kept).div_(kept)


def _follows_a_norm(node: fx.Node) -> bool:
    """At once, or after one more call, which may be an activation."""
    x = node.all_input_nodes[0]
    return any(each.target is _markers.norm for each in (x, *x.all_input_nodes[:1]))


def split_by_channels(graph: fx.Graph) -> None:
    """The factors are drawn where the dropout stood, and need no map. The product can then join the norm's pass."""
    roots = aliasing.roots(graph)
    for node in list(graph.nodes):
        given = _arguments(node, *_BY_CHANNELS)
        if not (given and given["training"] is True and type(given["p"]) is float and 0 < given["p"] < 1):
            continue
        x, value = node.all_input_nodes[0], example(node)
        if _BY_CHANNELS[calls.name_of(node) or ""] != value.dim():
            continue
        if not _follows_a_norm(node) or (given["inplace"] and not aliasing.is_private(x, roots)):
            continue
        if found := dynamo.sizes_from_inputs(graph, value.shape[:2]):
            ones = (1,) * (value.dim() - 2)
            with graph.inserting_before(node):
                sizes = graph.call_function(*found)
                factors = graph.call_function(_factors, (sizes, ones, 1 - given["p"], value.dtype, value.device))
            sizes.meta["example_value"] = value.shape[:2]
            factors.meta |= {"example_value": value.new_empty(*value.shape[:2], *ones), "drops_channels": True}
            node.op, node.target = "call_method", "mul_" if given["inplace"] else "mul"
            node.args, node.kwargs = (x, factors), {}
