"""A schedule with its two programs, ready for tensors."""

from collections.abc import Iterator
from typing import Any

from convweld.graph import planner
from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import GraphProblem
from convweld.runtime.execute import Program


def _read_as_frozen(graph: Graph) -> set[str]:
    frozen = (node for node in graph.nodes if node.op == "norm" and not node.settings.batch_statistics)
    return {value for node in frozen for value in node.inputs.values()}


def _maps_that_stock_saves(problem: GraphProblem) -> set[str]:
    """An add saves neither operand. Nor does a frozen norm that is written out as a product and a sum, and a
    convolution under autocast saves a copy."""
    given, differentiated = problem.given, problem.needs_gradient

    def saves(node: Node, role: str, value: str) -> bool:
        if node.op == "conv":
            return problem.modes.autocast in (None, given[value].form.dtype)
        return role == "scale" or (node.op == "norm" and node.settings.spans == "batch" and not node.settings.promotes)

    return {
        value
        for value in problem.graph.batched
        for node, role in problem.graph.readers[value]
        if node.output in differentiated and saves(node, role, value)
    }


class Prepared:
    """Forward gives the output, and then `kept`. Backward takes the output's gradient, `kept` and the inputs at
    `reread`, and gives the gradients of the inputs at `differentiated`.

    The maps at `exposed` are reread, though stock would let them be changed in place before backward.
    """

    def __init__(self, problem: GraphProblem, scheduled: planner.Scheduled) -> None:
        self.problem, self.schedule, self.declined = problem, scheduled.schedule, scheduled.declined
        schedule, backend = self.schedule, problem.modes.requested_backend
        inputs, forms = schedule.inputs, schedule.forms
        self.kept = schedule.kept
        self.reread = tuple(index for index, value in enumerate(inputs) if value in schedule.saved)
        unsaved = set(problem.graph.batched) - _maps_that_stock_saves(problem)
        self.exposed = tuple(index for index in self.reread if inputs[index] in unsaved)
        self.differentiated = tuple(index for index, value in enumerate(inputs) if value in schedule.gradients)
        advanced = set(problem.graph.advanced) - _read_as_frozen(problem.graph)
        self.unchanged = tuple(index for index, value in enumerate(inputs) if value not in advanced)
        counters = {node.inputs.get("counter") for node in problem.graph.nodes}
        self.counters = tuple(index for index, value in enumerate(inputs) if value in counters)
        # Kernels take maps and convolutions' weights in one form, and aligned. They read vectors at any address.
        tasks = (task for task in schedule.forward if task.op != "elementwise" and not task.stage.startswith("pack"))
        aligned = {value for task in tasks for role, value in task.reads.items() if role in ("w", "shortcut_w")}
        aligned.update(problem.graph.batched)
        self.conformed = tuple((index, forms[value]) for index, value in enumerate(inputs) if value in aligned)
        given = (*inputs, *schedule.scalars)
        self.forward = Program(schedule.forward, "forward", given, (schedule.output, *self.kept), forms, backend)
        self.is_checked = False  # see `built.py`
        self.instead: Prepared | planner.Refusal | None = None
        self.backward = None
        if schedule.incoming:
            given = (schedule.incoming, *self.kept, *(inputs[index] for index in self.reread))
            self.backward = Program(
                schedule.backward, "backward", given, [*schedule.gradients.values()], forms, backend
            )
            self.backward_forms = tuple(forms[value] for value in given)

    def launches(self) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        for program in filter(None, (self.forward, self.backward)):
            yield from program.launches()


def prepare(problem: GraphProblem) -> Prepared | planner.Refusal:
    found = planner.plan(problem)
    return found if isinstance(found, planner.Refusal) else Prepared(problem, found)
