"""Upsampling, and pools that no norm has taken in."""

from collections.abc import Mapping
from typing import Any

from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Backward, Forward
from convweld.ops.common.rows import place_of
from convweld.ops.resample.passes import POOL, UPSAMPLE
from convweld.ops.resample.problem import Resize, WindowProblem
from convweld.runtime.device import Device
from convweld.runtime.memory import Form
from convweld.runtime.schedule import Shown


def op_of(node: Node) -> str:
    return UPSAMPLE if isinstance(node.settings, Resize) else POOL


def problem_of(
    node: Node, device: Device, forms: Mapping[str, Form], x: str, z: str | None, out: str
) -> WindowProblem[Any]:
    """For a pass that reads x, adds z and writes out."""
    return WindowProblem(
        device, forms[out].dtype, node.settings, forms[node.inputs["x"]].shape, forms[node.output].shape,
        place_of(forms[x]), place_of(forms[out]), place_of(forms[z]) if z else None,
    )  # fmt: skip


def forward(tasks: Forward, node: Node) -> None:
    x, z, op = node.inputs["x"], node.inputs.get("z"), op_of(node)
    problem = problem_of(node, tasks.known.device, tasks.forms, x, z, node.output)
    writes = {"winners": tasks.if_saved(f"{node.output}.winners"), "out": node.output}
    tasks.task(node, op, "forward", problem, {"x": x, "z": z}, writes, Shown(op))


def backward(tasks: Backward, node: Node) -> None:
    """The kernel adds the gradient that x has so far."""
    x, op, gradient = node.inputs["x"], op_of(node), tasks.complete(node.output, may_be_slice=True)
    if tasks.needs(x):
        earlier, dx = tasks.take(x), tasks.new_gradient(x)
        reads = {"x": gradient, "z": earlier.name if earlier else None}
        problem = problem_of(node, tasks.known.device, tasks.forms, gradient, reads["z"], dx)
        if node.op == "maxima":
            reads["winners"] = tasks.value(f"{node.output}.winners", node.settings.winners(problem.output))
        tasks.task(node, op, "input_gradient", problem, reads, {"out": dx}, Shown(op))
        tasks.give(node, x, dx)
    tasks.give(node, node.inputs.get("z"), gradient, disposable=False)
