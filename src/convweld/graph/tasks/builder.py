"""Writing down one direction's tasks."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.ops.common.sizes import gradient_strides
from convweld.ops.elementwise import passes as elementwise
from convweld.runtime.memory import Form, map_form
from convweld.runtime.schedule import Shown, Task

Roles = Mapping[str, str | None]  # None leaves a role out


class Builder:
    def __init__(self, graph: Graph, known: Known, forms: dict[str, Form]) -> None:
        self.graph, self.known, self.forms = graph, known, forms
        self.tasks: list[Task] = []

    def value(self, name: str, form: Form) -> str:
        self.forms[name] = form
        return name

    def task(self, node: Node, op: str, stage: str, problem: Any, reads: Roles, writes: Roles, *shown: Shown) -> None:
        present = ({role: value for role, value in roles.items() if value} for roles in (reads, writes))
        self.tasks.append(Task(op, stage, problem, next(present), next(present), node.output, shown))

    def elementwise(self, node: Node, stage: str, reads: Roles, target: str) -> None:
        problem = elementwise.CopyProblem(self.known.device, self.forms[target])
        self.task(node, elementwise.OP, stage, problem, reads, {"out": target})


class Forward(Builder):
    def __init__(self, graph: Graph, known: Known, forms: dict[str, Form], saved: Collection[str]) -> None:
        super().__init__(graph, known, forms)
        self.saved = saved
        self.moments: dict[str, str] = {}  # by map, where the task that made it took them

    def if_saved(self, name: str) -> str | None:
        return name if name in self.saved else None


class Gradient(NamedTuple):
    name: str
    disposable: bool = True  # a task may write over it, once no other value has it for its gradient


class Backward(Builder):
    """A value with several readers has one gradient, to which each adds in turn."""

    def __init__(self, graph: Graph, known: Known, forms: dict[str, Form]) -> None:
        super().__init__(graph, known, forms)
        self.gradients: dict[str, Gradient] = {}
        self.shares: list[tuple[Node, str, str]] = []  # further gradients of inputs, to be added at the end
        self._count = 0

    def needs(self, value: str | None) -> bool:
        copy = self.graph.made_by(value, "cast")
        return (copy.inputs["x"] if copy else value) in self.known.needs_gradient

    def new_gradient(self, value: str, form: Form | None = None) -> str:
        """By default it is like the value: a map is channels-last, and a parameter's is laid out as autograd does."""
        shape, strides, dtype = self.forms[value]
        if form is None:
            is_map = value in self.graph.producers or value in self.known.problem.graph.batched
            form = map_form(shape, dtype) if is_map else Form(shape, gradient_strides(shape, strides), dtype)
        self._count += 1
        return self.value(f"{value}.gradient{self._count}", form)

    def wanted(self, value: str | None) -> str | None:
        return self.new_gradient(value) if value and self.needs(value) else None

    def take(self, value: str) -> Gradient | None:
        """The gradient so far, which the caller now answers for."""
        found = self.gradients.pop(value, None)
        shared = found and any(other.name == found.name for other in self.gradients.values())
        return found._replace(disposable=False) if found and shared else found

    def complete(self, value: str) -> str:
        return self.gradients.pop(value).name

    def give(self, node: Node, value: str | None, gradient: str | None, *, disposable: bool = True) -> None:
        """Add one reader's share to a value's gradient."""
        if not (value and gradient and self.needs(value)):
            return
        if value not in self.gradients:
            self.gradients[value] = Gradient(gradient, disposable)
        elif value in self.graph.producers or value in self.known.problem.graph.batched:
            self.add(node, value, gradient)
        else:  # a rewrite may yet put off the task that writes a parameter's share
            self.shares.append((node, value, gradient))

    def add(self, node: Node, value: str, gradient: str) -> None:
        total = self.new_gradient(value)
        self.elementwise(node, "add", {"x": self.gradients[value].name, "z": gradient}, total)
        self.gradients[value] = Gradient(total)
