"""Layers that no norm has taken in.

convolution    x, weight            one that no norm reads alone
enlarge        x, weight            a transposed one, until `phases` makes a convolution of it
bias           y, bias, residual    settings: the Activation of their sum
resample       x, like, z           upsampling or an average pool, to which z is added
maxima         x                    a max-pool
"""

from convweld.graph.nodes import Graph, Node
from convweld.graph.rewrites.changes import Changes, merged
from convweld.ops.elementwise.activations import Activation


def windows(graph: Graph) -> Changes:
    ops = {"interpolate": "resample", "avg_pool": "resample", "max_pool": "maxima", "transposed": "enlarge"}
    return {node.output: (node._replace(op=ops[node.op], parts=(node,)),) for node in graph.nodes if node.op in ops}


def convolution(graph: Graph) -> Changes:
    """Each is followed by a pass for its bias, which `idle` removes if nothing joins it."""
    changes: Changes = {}
    for conv in (node for node in graph.nodes if node.op == "conv" and node.settings.groups == 1):
        inputs, y = dict(conv.inputs), f"{conv.output}.unbiased"
        bias = {"bias": inputs.pop("bias")} if "bias" in inputs else {}
        changes[conv.output] = (
            Node("convolution", inputs, y, conv.settings, (conv,)),
            Node("bias", {"y": y, **bias}, conv.output, Activation(), (conv,)),
        )
    return changes


def shift(graph: Graph) -> Changes:
    return {
        node.output: (
            Node("bias", {"y": node.inputs["x"], "bias": node.inputs["bias"]}, node.output, Activation(), (node,)),
        )
        for node in graph.nodes
        if node.op == "shift"
    }


def _is_open(node: Node | None) -> bool:
    return node is not None and node.parts[-1].op in ("conv", "shift", "interpolate", "avg_pool")


def add(graph: Graph) -> Changes:
    """Upsampling takes it before a bias does, since its large map is then never stored."""
    changes: Changes = {}
    for node in (node for node in graph.nodes if node.op == "add" and not node.settings.broadcasts):
        sides = (
            (taker, role, node.inputs[other])
            for op, role in (("resample", "z"), ("bias", "residual"))
            for own, other in (("x", "z"), ("z", "x"))
            if _is_open(taker := graph.private(node.inputs[own], op))
        )
        taker, role, added = next(sides, (None, "", ""))
        if taker:
            changes |= merged(taker, node, inputs={**taker.inputs, role: added})
    return changes


def activation(graph: Graph) -> Changes:
    changes: Changes = {}
    for node in (node for node in graph.nodes if node.op == "activation" and not node.settings.is_learned):
        if bias := graph.private(node.inputs["x"], "bias"):
            changes |= merged(bias, node, settings=node.settings)
    return changes


def idle(graph: Graph) -> Changes:
    changes: Changes = {}
    for node in graph.nodes:
        if node.op == "bias" and len(node.inputs) == len(node.parts) == 1:
            conv = graph.producers[node.inputs["y"]]
            changes |= {conv.output: (), node.output: (conv._replace(output=node.output),)}
    return changes
