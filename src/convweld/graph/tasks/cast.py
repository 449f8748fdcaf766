"""A map's copy in another dtype."""

from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Backward, Forward


def forward(tasks: Forward, node: Node) -> None:
    tasks.elementwise(node, "copy", node.inputs, node.output)


def backward(tasks: Backward, node: Node) -> None:
    x, gradient = node.inputs["x"], tasks.complete(node.output)
    if x not in tasks.gradients:  # an add would widen it
        gradient, narrow = tasks.new_gradient(x), gradient
        tasks.elementwise(node, "copy", {"x": narrow}, gradient)
    tasks.give(node, x, gradient)
