"""A layer norm over channels, with the bias before it and the activation after it."""

from collections.abc import Mapping

from convweld.graph.nodes import Node
from convweld.graph.tasks import norm
from convweld.graph.tasks.builder import Backward, Forward
from convweld.ops.layer_norm.passes import OP
from convweld.ops.layer_norm.problem import LayerNormProblem
from convweld.runtime.device import Device
from convweld.runtime.memory import Form
from convweld.runtime.schedule import Shown


def problem_of(node: Node, device: Device, forms: Mapping[str, Form]) -> LayerNormProblem:
    y = forms[node.inputs["y"]]
    return LayerNormProblem(device, y.dtype, y.shape, node.settings.act)


def forward(tasks: Forward, node: Node) -> None:
    writes = {"statistics": tasks.if_saved(f"{node.output}.statistics"), "out": node.output}
    tasks.task(node, OP, "forward", problem_of(node, tasks.known.device, tasks.forms), node.inputs, writes, Shown(OP))


def backward(tasks: Backward, node: Node) -> None:
    problem, y = problem_of(node, tasks.known.device, tasks.forms), node.inputs["y"]
    reads = {**node.inputs, "eps": None, "gradient": tasks.complete(node.output)}
    reads["statistics"] = tasks.value(f"{node.output}.statistics", problem.statistics)
    writes = {"dy": tasks.wanted(y), **norm.parameter_gradients(tasks, node)}
    tasks.task(node, OP, "input_gradient", problem, reads, writes, Shown(OP))
    tasks.give(node, y, writes["dy"])
