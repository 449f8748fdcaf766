"""Writing down one direction's tasks."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from convweld.graph.homes import Part, keeps_wide_loads
from convweld.graph.nodes import Graph, Node
from convweld.graph.problem import Known
from convweld.ops.common.rows import place_of
from convweld.ops.common.sizes import gradient_strides
from convweld.ops.elementwise import passes as elementwise
from convweld.ops.slices import passes as slices
from convweld.ops.slices.problem import SliceProblem, ViewProblem
from convweld.runtime.memory import Form, map_form
from convweld.runtime.schedule import Shown, Task

Roles = Mapping[str, str | None]  # None leaves a role out


class Builder:
    def __init__(self, graph: Graph, known: Known, forms: dict[str, Form], homes: Mapping[str, Part]) -> None:
        self.graph, self.known, self.forms, self.homes = graph, known, forms, homes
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

    def pitch(self, value: str) -> int:
        """0 for a whole map."""
        pitch = place_of(self.forms[value]).pitch
        return 0 if pitch == self.forms[value].shape[1] else pitch

    def view(self, node: Node, name: str, of: Part) -> None:
        """Let `name` stand for a slice, with no copy."""
        problem = ViewProblem(self.known.device, self.forms[name], of.first)
        self.task(node, slices.OP, "view", problem, {"x": of.value}, {"out": name})

    def move(self, node: Node, shape: Any, out: Part, x: Part | None, z: Part | None = None) -> None:
        """out = x + z, over `shape`."""
        x_place, z_place = (place_of(self.forms[each.value], each.first) if each else None for each in (x, z))
        form = self.forms[out.value]
        problem = SliceProblem(self.known.device, form.dtype, shape, place_of(form, out.first), x_place, z_place)
        reads = {role: each.value for role, each in (("x", x), ("z", z)) if each}
        self.task(node, slices.OP, "move", problem, reads, {"out": out.value})

    def find_home(self, node: Node) -> None:
        """If the node's output lives in a concatenation, name its slice."""
        if home := self.homes.get(node.output):
            self.view(node, node.output, home)


class Forward(Builder):
    def __init__(
        self, graph: Graph, known: Known, forms: dict[str, Form], homes: Mapping[str, Part], saved: Collection[str]
    ) -> None:
        super().__init__(graph, known, forms, homes)
        self.saved = saved
        self.moments: dict[str, str] = {}  # by map, where the task that made it took them
        self.covered: dict[str, int] = {}  # by concatenation, how many of its channels have had their moments taken

    def if_saved(self, name: str) -> str | None:
        return name if name in self.saved else None


class Gradient(NamedTuple):
    name: str
    disposable: bool = True  # a task may write over it, once no other value has any of it for its gradient


class Backward(Builder):
    """A value with several readers has one gradient, to which each adds in turn."""

    def __init__(self, graph: Graph, known: Known, forms: dict[str, Form], homes: Mapping[str, Part]) -> None:
        super().__init__(graph, known, forms, homes)
        self._views: dict[str, Part] = {}  # the gradients that are slices of others
        self.gradients: dict[str, Gradient] = {}
        self.shares: list[tuple[Node, str, str]] = []  # further gradients of inputs, to be added at the end
        self._count = 0

    def needs(self, value: str | None) -> bool:
        copy = self.graph.made_by(value, "cast")
        # A convolution's bias is another node's.
        if conv := self.graph.made_by(value, "convolution") or self.graph.made_by(value, "product"):
            return any(map(self.needs, conv.inputs.values()))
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

    def _overlap(self, first: str, second: str) -> bool:
        (buffer, start), (other, other_start) = (self._views.get(name, Part(name)) for name in (first, second))
        if buffer != other or first == second:
            return first == second
        return start < other_start + self.forms[second].shape[1] and other_start < start + self.forms[first].shape[1]

    def is_like(self, gradient: str, value: Any) -> bool:
        """Whether the gradient is a whole map, of the value's channels and dtype."""
        found, wanted = self.forms[gradient], self.forms[value]
        return (found.dtype, found.shape[1]) == (wanted.dtype, wanted.shape[1]) and not self.pitch(gradient)

    def take(self, value: str) -> Gradient | None:
        """The gradient so far, which the caller now answers for."""
        found = self.gradients.pop(value, None)
        shared = found and any(self._overlap(other.name, found.name) for other in self.gradients.values())
        return found._replace(disposable=False) if found and shared else found

    def take_dense(self, value: str, dtype: torch.dtype) -> Gradient | None:
        found = self.gradients.get(value)
        return (
            self.take(value) if found and self.forms[found.name].dtype == dtype and not self.pitch(found.name) else None
        )

    def take_to_add_onto(self, value: str, beside: str) -> Gradient | None:
        """The gradient so far. It is disposable if a task that reads `beside` may add to it in place."""
        if not (found := self.take(value)):
            return None
        is_free = found.disposable and not self._overlap(found.name, beside)
        return found._replace(disposable=is_free and self.forms[found.name].dtype == self.forms[value].dtype)

    def own(self, node: Node, value: str) -> str:
        """The value's gradient so far, in a buffer to which a task may add in place."""
        found = self.take(value)
        if not (found and found.disposable and self.forms[found.name].dtype == self.forms[value].dtype):
            found = Gradient(self._copy(node, value, Part(found.name) if found else None))
        self.gradients[value] = found
        return found.name

    def _copy(self, node: Node, value: str, gradient: Part | None) -> str:
        name = self.new_gradient(value)
        self.move(node, self.forms[name].shape, Part(name), gradient)
        return name

    def slice_of(self, node: Node, gradient: Gradient, value: str, first: int) -> Gradient:
        """A value's share of a concatenation's gradient, with no copy if its kernels can read it where it is."""
        whole, shape = self.forms[gradient.name], self.forms[value].shape
        if shape[1] == whole.shape[1]:
            return gradient
        if not keeps_wide_loads(first, pitch := place_of(whole).pitch):
            return Gradient(self._copy(node, value, Part(gradient.name, first)))
        name = self.new_gradient(value, map_form(shape, whole.dtype, pitch))
        self.view(node, name, Part(gradient.name, first))
        buffer, start = self._views.get(gradient.name, Part(gradient.name))
        self._views[name] = Part(buffer, start + first)
        return Gradient(name, gradient.disposable)

    def complete(self, value: str, *, may_be_slice: bool = False) -> str:
        """The value's whole gradient, in its dtype."""
        name = self.gradients.pop(value).name
        if self.is_like(name, value) or (may_be_slice and self.forms[name].dtype == self.forms[value].dtype):
            return name
        node = self.graph.producers.get(value) or self.graph.readers[value][0][0]
        return self._copy(node, value, Part(name))

    def give(self, node: Node, value: str | None, gradient: str | None, disposable: bool = True) -> None:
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
        total, earlier = self.new_gradient(value), self.gradients[value].name
        is_mixed = self.forms[earlier].dtype != self.forms[gradient].dtype  # PyTorch would lose its wide loads
        if is_mixed or earlier in self._views or gradient in self._views:
            self.move(node, self.forms[total].shape, Part(total), Part(earlier), Part(gradient))
        else:
            self.elementwise(node, "add", {"x": earlier, "z": gradient}, total)
        self.gradients[value] = Gradient(total)
