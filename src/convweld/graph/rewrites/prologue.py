"""A 1×1 layer takes over the passes of the norm before it, or of a gate, where it is their only reader.

The decision is backward's, since that settles whether the map between them is kept. Forward follows.
"""

from collections.abc import Sequence
from dataclasses import replace

from convweld.graph.nodes import Graph
from convweld.graph.problem import Known
from convweld.graph.tasks.builder import Forward
from convweld.ops.conv.passes import OP as CONV
from convweld.ops.norm.passes import OP as NORM
from convweld.ops.prologue.passes import OP
from convweld.ops.prologue.problem import PrologueProblem
from convweld.ops.squeeze_excite.passes import OP as GATE
from convweld.runtime.registry import registry
from convweld.runtime.schedule import Shown, Task, without

_FIRST_PASSES = ((NORM, "sums"), (GATE, "network_gradients"))


def _problem(before: Task, conv: Task, graph: Graph, known: Known) -> PrologueProblem | None:
    """From one of the norm's or the gate's passes over the map, and one of the convolution's."""
    if len(graph.readers.get(before.node, ())) != 1 or known.requested_backend not in (None, "triton"):
        return None
    gate = before.problem if before.op == GATE else None
    problem = PrologueProblem(gate.norm if gate else before.problem, conv.problem, gate)
    return problem if registry.why_not_triton(OP, "forward", problem, known.requested_backend) is None else None


def _shown(*tasks: Task) -> tuple[Shown, ...]:
    return tuple(Shown(each.op, None, each.node or task.node) for task in tasks for each in task.shown)


def _backward_at(tasks: Sequence[Task], index: int, graph: Graph, known: Known) -> dict[int, Task | None]:
    """By place, what becomes of the tasks around a convolution's data gradient: its weight's before, and the norm's
    three after. They are neighbours, so nothing writes over dy while it waits."""
    data, *after = tasks[index : index + 4]
    if (data.op, data.stage, len(after)) != (CONV, "data_gradient", 3) or not index:
        return {}
    sums, terms, last = after
    place = index - 1 - (tasks[index - 1].stage == "copy_filters")
    weight = tasks[place]
    if (sums.op, sums.stage) not in _FIRST_PASSES or (terms.stage, last.stage) != ("terms", "input_gradient"):
        return {}
    if (weight.stage, weight.node, weight.reads.get("x")) != ("weight_gradient", data.node, sums.node):
        return {}
    if not (problem := _problem(last, weight, graph, known)) or last.writes["dy"] == data.reads["dy"]:
        return {}
    reads, writes = {**without(sums.reads, "gradient"), **data.reads}, {**sums.writes, **weight.writes}
    first = Task(OP, "weight_gradient", problem, reads, writes, data.node, _shown(weight, sums))
    reads, writes = {**without(last.reads, "gradient"), **data.reads}, {"dx": last.writes["dy"]}
    second = Task(OP, "data_gradient", problem, reads, writes, data.node, _shown(data, last))
    return {place: first, index: None, index + 1: None, index + 3: second}


def backward(tasks: Sequence[Task], graph: Graph, known: Known) -> list[Task]:
    changed: dict[int, Task | None] = {}
    for index in range(len(tasks)):
        changed |= _backward_at(tasks, index, graph, known)
    return [found for index, task in enumerate(tasks) if (found := changed.get(index, task))]


def _only_multiplies(task: Task) -> bool:
    """A convolution with no epilogue, which takes no moments by sample."""
    return (task.op, task.stage) == (CONV, "forward") and not task.problem.epilogue and task.problem.segments == 1


def forward(tasks: Sequence[Task], built: Forward) -> list[Task]:
    makers = {task.node: task for task in tasks if task.op in (NORM, GATE) and task.stage == "forward"}
    changed: dict[str, Task | None] = {}  # by node
    applied = set()
    for conv in filter(_only_multiplies, tasks):
        before = makers.get(conv.reads["x"])
        if (
            not before
            or before.node in built.saved
            or not (problem := _problem(before, conv, built.graph, built.known))
        ):
            continue
        problem = replace(problem, conv=replace(problem.conv, moments="moments" in conv.writes))
        reads = {**before.reads, "w": conv.reads["w"]}
        writes = {**before.writes, **without(conv.writes, "y"), "out": conv.writes["y"]}
        changed[before.node] = None
        changed[conv.node] = Task(OP, "forward", problem, reads, writes, conv.node, _shown(before, conv))
        applied.add(before.reads["statistics"])
    found = (changed.get(task.node, task) if task.stage == "forward" else task for task in tasks)
    return [_as_applied(task) if task.node in applied else task for task in found if task]


def _as_applied(statistics: Task) -> Task:
    """A recording shows a norm with its statistics, under the name of the kernel that applies it."""
    return replace(statistics, shown=tuple(each._replace(kernel="prologue_forward") for each in statistics.shown))
