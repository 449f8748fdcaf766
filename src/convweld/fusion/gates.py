"""Finding global means in a traced graph, and the products that make them a squeeze-and-excitation."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from convweld.fusion.roles import call_of
from convweld.ops.excite.api import Squeezed, excite, squeeze

_PRODUCTS = (operator.mul, torch.mul, "mul")


def _averaged(node: fx.Node) -> Any:
    """The map whose [samples, channels, 1, 1] mean this node takes, if it does."""
    if role := node.meta.get("role"):
        return node.args[1] if role.kind == "pure" and role.detail == "global mean" else None
    callee, args = call_of(node)
    rest = (*args[1:], *node.kwargs.values())
    if callee is F.adaptive_avg_pool2d and rest in ((1,), ((1, 1),), ([1, 1],)):
        return args[0]
    over_pixels = len(rest) == 2 and rest[0] in ((2, 3), [2, 3], (-2, -1), [-2, -1]) and rest[1] is True
    return args[0] if callee in ("mean", torch.mean) and over_pixels else None


def _mean(squeezed: Squeezed | None, stock: Any, *args: Any, **kwargs: Any) -> Any:
    if squeezed is not None:
        return squeezed.mean
    return getattr(args[0], stock)(*args[1:], **kwargs) if isinstance(stock, str) else stock(*args, **kwargs)


def _product(x: Any, scale: Any, squeezed: Squeezed | None) -> Any:
    out = excite(x, scale, squeezed)
    return x * scale if out is None else out


def rewrite_gates(graph: fx.Graph, as_node: Any) -> None:
    """`as_node` turns a function into a node of the graph."""
    order = list(graph.nodes)
    for index, node in enumerate(order):
        x = _averaged(node)
        if not isinstance(x, fx.Node):
            continue
        with graph.inserting_before(node):
            squeezed = graph.call_function(squeeze, (x,))
            stock = node.target if isinstance(node.target, str) else as_node(node.target)
        node.op, node.target, node.args = "call_function", _mean, (squeezed, stock, *node.args)
        descendants = {node}
        for later in order[index + 1 :]:
            callee, operands = call_of(later)
            if callee in _PRODUCTS and len(operands) == 2 and x in operands and not later.kwargs:
                scale = operands[operands[0] is x]
                if isinstance(scale, fx.Node) and scale in descendants:
                    later.meta.pop("callee", None)
                    later.op, later.target, later.args = "call_function", _product, (x, scale, squeezed)
                    break
            if not descendants.isdisjoint(later.all_input_nodes):
                descendants.add(later)
