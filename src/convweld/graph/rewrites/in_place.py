"""Where there is no backward, an elementwise pass writes over a map that nothing reads after it.

That spares memory, since the pass would else hold its result beside its operands.
"""

from collections.abc import Mapping, Sequence

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.graph.tasks.builder import Forward
from convweld.ops.elementwise import passes as elementwise
from convweld.runtime.schedule import Task

# By node: the role of its result, and those of the maps that it reads at the same pixel and channel.
_ELEMENTWISE = {
    "normalize": ("out", ("y", "residual")),
    "bias": ("out", ("y", "residual")),
    "normalized_product": ("y", ("residual",)),
}


def order(graph: Graph, known: Known) -> Sequence[Node]:
    """A convolution that narrows a map goes before the map's other readers, so that a norm can be the last."""

    def place(node: Node) -> float:
        x = node.inputs.get("x", "")
        narrows = node.op == "convolution" and node.settings.weight[0] < node.settings.input[1]
        if narrows and x in graph.producers and not graph.phases_of(node.output):
            return graph.positions[graph.readers[x][0][0].output] - 0.5
        return graph.positions[node.output]

    return graph.nodes if known.needs_gradient else sorted(graph.nodes, key=place)


def _spent(task: Task, roles: Sequence[str], result: str, built: Forward, last: Mapping[str, Task]) -> str | None:
    """A whole map of the result's form, which the graph made and shares with no slice."""
    graph = built.graph
    for value in filter(None, map(task.reads.get, roles)):
        if value not in graph.producers or last[value] is not task or task.reads.get("x") == value:
            continue
        neighbours = (graph.producers[value], *(reader for reader, _ in graph.readers[value]))
        is_shared = any(node.op in ("concatenate", "channels") for node in neighbours)
        if not is_shared and result not in built.homes and built.forms[value] == built.forms[result]:
            return value
    return None


def overwrite(tasks: Sequence[Task], built: Forward) -> list[Task]:
    if built.known.needs_gradient or built.known.symbolic:
        return list(tasks)
    last = {value: task for task in tasks for value in task.reads.values()}
    found = []
    for task in tasks:
        role, operands = _ELEMENTWISE.get(built.graph.producers[task.node].op, ("", ()))
        if task.writes.get(role) == task.node and (spent := _spent(task, operands, task.node, built, last)):
            problem = elementwise.CopyProblem(built.known.device, built.forms[spent])
            found.append(Task(elementwise.OP, "reuse", problem, {"x": spent}, {"out": task.node}, task.node))
        found.append(task)
    return found
