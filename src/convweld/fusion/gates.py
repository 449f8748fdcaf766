"""Finding global means in a traced graph, and the products that make them a squeeze-and-excitation."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from convweld.fusion.roles import Role, call_of, role_of
from convweld.fusion.standins import Untraceable
from convweld.ops.batch_norm.problem import Activation
from convweld.ops.excite.api import Squeezed, excite, squeeze

_PRODUCTS = (operator.mul, torch.mul, "mul")
_SQUASHES = {torch.sigmoid: "sigmoid", F.sigmoid: "sigmoid", "sigmoid": "sigmoid", "sigmoid_": "sigmoid"}
_SQUASHES |= {F.hardsigmoid: "hardsigmoid"}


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


class GateSlots(NamedTuple):
    """A gate's two convolutions, as slots of the guards' live objects, and their activations."""

    reduce: int
    expand: int
    act: Activation
    squash: Activation


class GateMatch(NamedTuple):
    """x · squash(expand(act(reduce(mean(x))))), whose values nothing else reads."""

    x: fx.Node
    nodes: list[fx.Node]
    slots: GateSlots


def _squashed(node: Any) -> tuple[Any, str | None]:
    """The input and the name of a sigmoid or hardsigmoid. For any other node the name is None."""
    if not isinstance(node, fx.Node):
        return None, None
    if role := node.meta.get("role"):
        return (role.operands[0], role.detail) if role.detail in _SQUASHES.values() else (None, None)
    callee, args = call_of(node)
    return (args[0], _SQUASHES.get(callee)) if args and "out" not in node.kwargs else (None, None)


def _linear(node: Any) -> Role | None:
    """The role of a convolution that is a plain product. Reading its settings guards them."""
    role = role_of(node) if isinstance(node, fx.Node) else None
    if role is None or role.kind != "conv" or role.detail:
        return None
    conv = node.meta["module"]
    try:
        plain = (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
    except Untraceable:
        return None
    return role if plain else None


def gate_ending_at(product: fx.Node) -> GateMatch | None:
    callee, operands = call_of(product)
    if callee not in _PRODUCTS or len(operands) != 2 or product.kwargs:
        return None
    for x, factors in operands, operands[::-1]:
        logits, squash = _squashed(factors)
        expand = _linear(logits) if squash else None
        act = expand and role_of(expand.operands[0])
        reduce = _linear(act.operands[0]) if act and act.kind == "act" else None
        if squash and expand and act and reduce and _averaged(reduce.operands[0]) is x and len(x.users) == 2:
            nodes: list[Any] = [reduce.operands[0], act.operands[0], expand.operands[0], logits, factors]
            if all(len(node.users) == 1 for node in nodes):
                slots = GateSlots(reduce.slot, expand.slot, act.detail, Activation(squash))
                return GateMatch(x, [*nodes, product], slots)
    return None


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
