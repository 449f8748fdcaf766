"""The pass after a convolution that has no norm."""

from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Backward, Builder, Forward
from convweld.ops.bias.passes import OP
from convweld.ops.bias.problem import BiasProblem
from convweld.ops.common.rows import place_of
from convweld.runtime.schedule import Shown


def problem_of(tasks: Builder, node: Node, out: str) -> BiasProblem:
    """`out` is the node's output, or the gradient of that."""
    form, y = tasks.forms[out], node.inputs["y"]
    phases = tasks.graph.phases_of(y)
    return BiasProblem(
        tasks.known.device, form.dtype, form.shape, node.settings, tasks.forms[y].shape, place_of(form), phases
    )


def forward(tasks: Forward, node: Node) -> None:
    problem = problem_of(tasks, node, node.output)
    writes = {"mask": tasks.if_saved(f"{node.output}.mask"), "out": node.output}
    tasks.task(node, OP, "forward", problem, node.inputs, writes, Shown(OP))


def backward(tasks: Backward, node: Node) -> None:
    """With no activation, the gradient passes through, and is read only for the bias's."""
    y, bias, residual = (node.inputs.get(role) for role in ("y", "bias", "residual"))
    gradient = tasks.complete(node.output, may_be_slice=True)
    problem = problem_of(tasks, node, gradient)
    reads, activates = {"gradient": gradient}, problem.act.name != "none"
    if problem.keeps_mask:
        reads["mask"] = tasks.value(f"{node.output}.mask", problem.mask)
    elif not problem.act.is_linear:
        reads |= node.inputs
    dy, sums = None, f"{node.output}.sums"
    if (activates and tasks.needs(residual)) or (tasks.needs(y) and (activates or not tasks.is_like(gradient, y))):
        dy = tasks.new_gradient(node.output if activates and residual else node.inputs["y"])
    if dy or tasks.needs(bias):
        tasks.task(node, OP, "input_gradient", problem, reads, {"dy": dy, "sums": sums}, Shown(OP))
    if found := tasks.wanted(bias):
        tasks.task(node, OP, "bias_gradient", problem, {"sums": sums}, {"out": found})
    tasks.give(node, bias, found)
    tasks.give(node, y, dy or gradient, disposable=False)
    tasks.give(node, residual, dy if activates else gradient, disposable=False)
