"""The weight with which a convolution makes phases."""

from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Backward, Forward
from convweld.ops.phases.passes import OP
from convweld.ops.phases.problem import WeightsProblem


def forward(tasks: Forward, node: Node) -> None:
    problem = WeightsProblem(tasks.known.device, tasks.forms[node.output], node.settings)
    tasks.task(node, OP, "forward", problem, {"x": node.inputs["weight"]}, {"out": node.output})


def backward(tasks: Backward, node: Node) -> None:
    gradient = tasks.new_gradient(weight := node.inputs["weight"])
    problem = WeightsProblem(tasks.known.device, tasks.forms[gradient], node.settings)
    tasks.task(node, OP, "gradient", problem, {"x": tasks.complete(node.output)}, {"out": gradient})
    tasks.give(node, weight, gradient)
