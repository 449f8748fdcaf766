"""A schedule with its two programs, ready for tensors."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from convweld.graph import planner
from convweld.graph.nodes import Graph
from convweld.graph.problem import GraphProblem
from convweld.graph.rewrites import boundary
from convweld.runtime import bundles
from convweld.runtime.execute import Program
from convweld.runtime.memory import Form, has_strides
from convweld.runtime.schedule import Schedule


def _read_as_frozen(graph: Graph) -> set[str]:
    frozen = (node for node in graph.nodes if node.op == "norm" and not node.settings.batch_statistics)
    return {value for node in frozen for value in node.inputs.values()}


class Copied(NamedTuple):
    place: int
    source: Form
    target: Form


class Backward(NamedTuple):
    program: Program
    forms: tuple[Form, ...]  # of what it takes


class Prepared:
    """Forward gives the output, and then `kept`. Backward takes the output's gradient, `kept` and the inputs at
    `reread`, and gives the gradients of the inputs at `differentiated`.

    The maps at `exposed` are reread, though stock would let them be changed in place before backward.
    Forward fills in those at `copied` itself, from further inputs that come after the scalars.
    """

    def __init__(self, problem: GraphProblem, scheduled: planner.Scheduled, bundled: bool) -> None:
        """If `bundled`, the small values among those kept come and go in bundles."""
        self.problem, self.schedule, self.declined = problem, scheduled.schedule, scheduled.declined
        schedule, backend = self.schedule, problem.modes.requested_backend
        inputs, forms = schedule.inputs, schedule.forms
        self.reread = tuple(index for index, value in enumerate(inputs) if value in schedule.saved)
        unsaved = set(problem.graph.batched) - problem.maps_that_stock_saves
        self.exposed = tuple(index for index in self.reread if inputs[index] in unsaved)
        self.differentiated = tuple(index for index, value in enumerate(inputs) if value in schedule.gradients)
        advanced = set(problem.graph.advanced) - _read_as_frozen(problem.graph)
        self.unchanged = tuple(index for index, value in enumerate(inputs) if value not in advanced)
        counters = {node.inputs.get("counter") for node in problem.graph.nodes}
        self.counters = tuple(index for index, value in enumerate(inputs) if value in counters)
        # Kernels take maps and convolutions' weights in one form, and aligned. They read vectors at any address.
        tasks = (task for task in schedule.forward if task.op != "elementwise" and not task.stage.startswith("pack"))
        aligned = {value for task in tasks for role, value in task.reads.items() if role in ("w", "shortcut_w")}
        aligned.update(value for value in problem.graph.batched if value not in schedule.sources)
        self.copied = tuple(
            Copied(inputs.index(value), forms[source], forms[value]) for value, source in schedule.sources.items()
        )
        self.conformed = tuple((index, forms[value]) for index, value in enumerate(inputs) if value in aligned)
        given = (*inputs, *schedule.scalars, *schedule.sources.values())
        self.forward = Program(schedule.forward, "forward", given, (schedule.output, *schedule.kept), forms, backend)
        # Only some back ends allocate a convolution's output, and a checkpoint may run again on another.
        products = {task.writes.get("y") for task in schedule.forward}
        own = self.forward.allocated - {schedule.output} - products if bundled else set()
        self._bundles = bundles.gather({value: self.forward.forms[value] for value in schedule.kept if value in own})
        self.forward.bundle(self._bundles)
        self.kept = self._bundles.in_place_of(schedule.kept)
        self.is_checked = False  # see `built.py`
        self.instead: Prepared | planner.Refusal | None = None
        variants = (schedule, boundary.for_a_gradient_in_default_layout(schedule)) if schedule.incoming else ()
        self.backwards = tuple(map(self._backward, filter(None, variants)))  # by the layout of the output's gradient
        self.programs = (self.forward, *(backward.program for backward in self.backwards))

    def _backward(self, schedule: Schedule) -> Backward:
        assert schedule.incoming
        given = (schedule.incoming, *self.schedule.kept, *(schedule.inputs[index] for index in self.reread))
        gradients, backend = [*schedule.gradients.values()], self.problem.modes.requested_backend
        program = Program(schedule.backward, "backward", given, gradients, schedule.forms, backend)
        program.bundle(self._bundles)
        return Backward(program, tuple(program.forms[value] for value in program.inputs))

    def backward_for(self, gradient: Tensor) -> Backward:
        for backward in self.backwards[1:]:
            if has_strides(backward.forms[0], gradient.stride()):
                return backward
        return self.backwards[0]

    def launches(self) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        for program in self.programs:
            yield from program.launches()


def prepare(problem: GraphProblem, *, bundled: bool = True) -> Prepared | planner.Refusal:
    found = planner.plan(problem)
    return found if isinstance(found, planner.Refusal) else Prepared(problem, found, bundled)
