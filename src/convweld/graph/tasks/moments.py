"""The moments that a training norm's statistics come from, where no convolution took them."""

from dataclasses import replace

from convweld.graph.homes import Part, keeps_wide_loads
from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Forward
from convweld.ops.common.rows import Place
from convweld.ops.norm.passes import OP
from convweld.ops.norm.problem import NormProblem
from convweld.runtime.memory import map_form, table_form


def _take(tasks: Forward, node: Node, y: str) -> tuple[str, NormProblem]:
    problem, name = replace(node.settings, shape=tasks.forms[y].shape, y_pitch=tasks.pitch(y)), f"{node.output}.moments"
    tasks.task(node, OP, "moments", problem, {"y": y}, {"moments": name})
    return name, problem


def _of_a_prefix(tasks: Forward, node: Node, y: str, buffer: str) -> str:
    """One table serves all the norms that read a concatenation's first channels. Each adds those that are new."""
    (batch, channels, *sides), _, dtype = tasks.forms[y]
    pitch, covered = tasks.forms[buffer].shape[1], tasks.covered.get(buffer, 0)
    table = tasks.value(f"{buffer}.moments", table_form(1, 3, pitch))
    if channels > covered:
        new = tasks.value(f"{node.output}.new", map_form((batch, channels - covered, *sides), dtype, pitch))
        tasks.view(node, new, Part(buffer, covered))
        parts, problem = _take(tasks, node, new)
        problem = replace(problem, table=Place(pitch, covered))
        tasks.task(node, OP, "merge", problem, {"moments": parts}, {"table": table})
        tasks.covered[buffer] = channels
    return table


def of(tasks: Forward, node: Node) -> tuple[str, NormProblem]:
    """Their name, and the problem with which the statistics are made from them."""
    y, problem = node.inputs["y"], node.settings
    if y in tasks.moments:
        return tasks.moments[y], problem
    buffer, first = tasks.homes.get(y, Part(y))
    pitch = tasks.forms[buffer].shape[1]
    is_prefix = (
        first == 0 and (y != buffer or y in tasks.covered) and problem.ranks == 1 and not problem.settings.by_sample
    )
    if is_prefix and keeps_wide_loads(tasks.covered.get(buffer, 0), pitch):
        return _of_a_prefix(tasks, node, y, buffer), replace(problem, table=Place(pitch))
    return _take(tasks, node, y)[0], problem
