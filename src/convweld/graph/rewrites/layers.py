"""A convolution and its norm, in the pieces that kernels run.

product      x, weight                              a convolution with no bias, which only a norm reads
statistics   y, conv_bias, and a norm's other roles     stays in the norm's place, so running statistics keep order
normalize    y, statistics                          changes nothing in place, so it can join the nodes after it
normalize_rows   y, conv_bias, and a layer norm's other roles
"""

from convweld.graph.nodes import NORMS, Graph, Node
from convweld.graph.rewrites.changes import Changes
from convweld.ops.norm.problem import Tail


def embedding(graph: Graph) -> Changes:
    """What is added to each channel of a sample only shifts that channel's mean, so a norm by sample takes it over."""
    changes: Changes = {}
    for norm in (node for node in graph.nodes if node.op == "norm" and node.settings.by_sample):
        if (add := graph.private(norm.inputs["x"], "add")) and add.settings.by_channel:
            inputs = {**norm.inputs, "x": add.inputs["x"], "embedding": add.inputs["z"]}
            changes |= {add.output: (), norm.output: (norm._replace(inputs=inputs),)}
    return changes


def convolution_before_norm(graph: Graph) -> Changes:
    """The bias only shifts the mean, so the norm takes it over."""
    changes: Changes = {}
    for norm in graph.nodes:
        if norm.op in NORMS and (conv := graph.private(norm.inputs["x"], "conv")):
            inputs = dict(conv.inputs)
            if bias := inputs.pop("bias", None):
                changes[norm.output] = (norm._replace(inputs={**norm.inputs, "conv_bias": bias}),)
            changes[conv.output] = (Node("product", inputs, conv.output, conv.settings, (conv,)),)
        elif norm.op in NORMS and (shift := graph.private(norm.inputs["x"], "shift")):
            inputs = {**norm.inputs, "x": shift.inputs["x"], "conv_bias": shift.inputs["bias"]}
            changes |= {shift.output: (), norm.output: (norm._replace(inputs=inputs),)}
    return changes


def split_norm(graph: Graph) -> Changes:
    changes: Changes = {}
    for norm in (node for node in graph.nodes if node.op == "norm"):
        inputs, name = dict(norm.inputs), f"{norm.output}.statistics"
        y = inputs.pop("x")
        changes[norm.output] = (
            Node("statistics", {"y": y, **inputs}, name, norm.settings, (norm,)),
            Node("normalize", {"y": y, "statistics": name}, norm.output, Tail(), (norm,)),
        )
    return changes


def layer_norm(graph: Graph) -> Changes:
    changes: Changes = {}
    for norm in (node for node in graph.nodes if node.op == "layer_norm"):
        inputs = {"y" if role == "x" else role: value for role, value in norm.inputs.items()}
        changes[norm.output] = (Node("normalize_rows", inputs, norm.output, norm.settings, (norm,)),)
    return changes
