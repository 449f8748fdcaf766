"""A convolution: dense, grouped or depthwise."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from convweld.graph.nodes import Node
from convweld.graph.problem import Known
from convweld.graph.tasks.builder import Backward, Builder, Forward
from convweld.ops.conv import passes
from convweld.ops.conv.geometry import packed_forms
from convweld.ops.conv.problem import ConvProblem, is_stem
from convweld.ops.depthwise import passes as depthwise_passes
from convweld.runtime.execute import stage_of
from convweld.runtime.memory import Form, has_strides, map_form
from convweld.runtime.schedule import Shown


class Operands(NamedTuple):
    """The input and the weight as kernels take them."""

    x: str
    w: str


def problem_of(node: Node) -> ConvProblem:
    return node.settings.conv if node.op == "gram" else node.settings


def packs(node: Node, known: Known) -> bool:
    return passes.packs(problem_of(node), known.requested_backend)


def _kernels(problem: ConvProblem) -> tuple[str, Any]:
    return (
        (depthwise_passes.OP, depthwise_passes.before_a_norm(problem)) if problem.is_depthwise else (passes.OP, problem)
    )


def _shown(op: str, node: Node) -> Shown:
    return Shown(op, node=node.parts[0].output)


def _padded_weight(problem: ConvProblem, given: Form, dtype: torch.dtype) -> Form:
    return map_form((problem.weight[0], *given.shape[1:]), dtype)


def _weight_form(problem: ConvProblem, given: Form) -> Form:
    return _kernels(problem)[1].packed_weight if problem.is_depthwise else _padded_weight(problem, given, problem.dtype)


def _is_padded(tasks: Builder, node: Node) -> bool:
    return problem_of(node).weight[0] != tasks.forms[node.inputs["weight"]].shape[0]


def operands(tasks: Builder, node: Node) -> Operands:
    x, weight, name = node.inputs["x"], node.inputs["weight"], node.output
    if packs(node, tasks.known):
        images, filters = packed_forms(problem_of(node))
        return Operands(tasks.value(f"{name}.x", images), tasks.value(f"{name}.w", filters))
    form = _weight_form(problem_of(node), given := tasks.forms[weight])
    serves = given.dtype == form.dtype and not _is_padded(tasks, node) and has_strides(form, given.strides)
    return Operands(x, weight if serves else tasks.value(f"{name}.w", form))


def prepare(tasks: Forward, node: Node) -> Operands:
    x, w = found = operands(tasks, node)
    if packs(node, tasks.known):
        tasks.task(node, passes.OP, "pack_images", problem_of(node), {"x": node.inputs["x"]}, {"out": x})
        tasks.task(node, passes.OP, "pack_filters", problem_of(node), {"x": node.inputs["weight"]}, {"out": w})
    elif w != node.inputs["weight"]:
        tasks.elementwise(node, "copy_filters" if _is_padded(tasks, node) else "copy", {"x": node.inputs["weight"]}, w)
    return found


def forward(tasks: Forward, node: Node) -> None:
    """It takes the norm's moments on the way, if its kernel can."""
    (op, problem), known = _kernels(node.settings), tasks.known
    if not known.symbolic and "moments" in stage_of(op, "forward", problem, known.requested_backend).run.buffers:
        tasks.moments[node.output] = f"{node.output}.moments"
    writes = {"y": node.output, "moments": tasks.moments.get(node.output)}
    tasks.task(node, op, "forward", problem, prepare(tasks, node)._asdict(), writes, _shown(op, node))


def normalized(tasks: Forward, node: Node) -> None:
    reads = prepare(tasks, node)._asdict() | {
        role: value for role, value in node.inputs.items() if role not in ("x", "weight")
    }
    problem = replace(node.settings, pitch=tasks.pitch(node.output))
    tasks.task(
        node,
        passes.OP,
        "forward",
        problem,
        reads,
        {"y": node.output},
        Shown(passes.OP),
        Shown(node.settings.epilogue.settings.recorded_as),
    )


def _data_gradient(tasks: Backward, node: Node, dy: str, w: str) -> None:
    x, problem = node.inputs["x"], node.settings
    form = map_form(problem.unfolded_input, problem.dtype)
    if onto := tasks.take_dense(x, form.dtype) if problem.groups == 1 and not is_stem(problem) else None:
        problem = replace(problem, accumulates=True, overwrites=onto.disposable and onto.name != dy)
    op, problem = _kernels(problem)
    dx = tasks.new_gradient(x, form)
    tasks.task(
        node,
        op,
        "data_gradient",
        problem,
        {"dy": dy, "w": w, "onto": onto.name if onto else None},
        {"dx": dx},
        _shown(op, node),
    )
    tasks.give(node, x, dx)


def backward(tasks: Backward, node: Node) -> None:
    """The input's gradient comes last, so that its end is still in the L2 cache for the next task."""
    (x, w), dy = operands(tasks, node), tasks.complete(node.output)
    if dw := tasks.wanted(node.inputs["weight"]):
        op, problem = _kernels(node.settings)
        found = dw
        if _is_padded(tasks, node):
            found = tasks.new_gradient(
                node.inputs["weight"], _padded_weight(problem, tasks.forms[dw], problem.weight_dtype)
            )
        tasks.task(node, op, "weight_gradient", problem, {"x": x, "dy": dy}, {"dw": found}, _shown(op, node))
        if found != dw:
            tasks.elementwise(node, "copy_filters", {"x": found}, dw)
    if tasks.needs(node.inputs["x"]):
        _data_gradient(tasks, node, dy, w)
    tasks.give(node, node.inputs["weight"], dw)
