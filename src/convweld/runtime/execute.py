"""Running a list of tasks: each takes its plan from the registry, and every buffer is freed after its last use."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from convweld.runtime import plans, replay
from convweld.runtime.bundles import Bundles
from convweld.runtime.context import Call
from convweld.runtime.memory import Form, allocate
from convweld.runtime.registry import Stage, registry
from convweld.runtime.schedule import Task
from convweld.runtime.steps import Length, Plan, Step, Stride
from convweld.runtime.torch_compat import dispatch_modes

# Runs before a program is written out as one function. A shape that comes once or twice should not pay for that.
RUNS_BEFORE_REPLAY = 8


class Instruction(NamedTuple):
    step: Step  # with values in place of roles
    allocates: tuple[str, ...]  # before it
    frees: tuple[str, ...]  # after it


def _stage(op: str, stage: str, problem: Any, requested_backend: str | None, operands: Any) -> Stage:
    """`operands` keeps apart, in the cache, the plans whose launches would compile differently."""
    return registry.plan(op, stage, problem, requested_backend, strict=False)


def stage_of(op: str, stage: str, problem: Any, requested_backend: str | None, operands: Any = None) -> Stage:
    return plans.cache.get(_stage, op, stage, problem, requested_backend, operands)


def _bound(plan: Plan, names: Mapping[str, str], forms: Mapping[str, Form]) -> Iterator[Step]:
    def operand(given: Any) -> Any:
        if isinstance(given, Length | Stride):
            return given.of(forms[names[given.role]] if given.role in names else None)
        return names.get(given) if isinstance(given, str) else given

    for step in plan.steps:
        yield Step(step.run, tuple(map(operand, step.operands)), step.result and names[step.result])


def _with_lifetimes(steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str]) -> list[Instruction]:
    first, last = dict.fromkeys(inputs, -1), {}
    for index, step in enumerate(steps):
        for name in filter(lambda operand: isinstance(operand, str), step.operands):
            first.setdefault(name, index)
            last[name] = index
        if step.result:
            first.setdefault(step.result, -1)
            last[step.result] = index
    allocates: list[list[str]] = [[] for _ in steps]
    frees: list[list[str]] = [[] for _ in steps]
    for name, index in first.items():
        if index >= 0:
            allocates[index].append(name)
    for name in last.keys() - set(outputs):
        frees[last[name]].append(name)
    return [Instruction(step, tuple(new), tuple(old)) for step, new, old in zip(steps, allocates, frees, strict=True)]


class Program:
    """One direction of a schedule, ready to run. It holds no device memory."""

    def __init__(
        self,
        tasks: Sequence[Task],
        direction: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        forms: Mapping[str, Form],
        requested_backend: str | None,
    ) -> None:
        """An input with no form is a float."""
        self.inputs, self.outputs, self.forms = tuple(inputs), tuple(outputs), dict(forms)
        self.calls: list[Call] = []
        steps: list[Step] = []
        for index, task in enumerate(tasks):
            names = {**task.reads, **task.writes}
            operands = tuple((role, forms[name].dtype if name in forms else None) for role, name in names.items())
            plan, call, _ = stage_of(task.op, task.stage, task.problem, requested_backend, operands)
            for role, form in plan.buffers.items():
                self.forms.setdefault(names.setdefault(role, f"{direction} {index}: {role}"), form)
            steps += _bound(plan, names, self.forms)
            for op, kernel, node in task.shown:
                self.calls.append(
                    Call(op, direction, call.backend, kernel or call.kernel, call.reason, node or task.node)
                )
        self.instructions = _with_lifetimes(steps, inputs, outputs)
        self._flat: Any = None
        self._runs = 0

    @property
    def allocated(self) -> set[str]:
        """Its own buffers, as opposed to its inputs and to what PyTorch's calls return."""
        return {name for instruction in self.instructions for name in instruction.allocates}

    def bundle(self, bundles: Bundles) -> None:
        """Before its first run: it takes or gives the bundles in their members' places."""
        self.inputs, self.outputs = bundles.in_place_of(self.inputs), bundles.in_place_of(self.outputs)
        self.forms |= bundles.forms
        taken_out = [Step(member, (member.bundle,), name) for name, member in bundles.members.items()]
        steps = [*taken_out, *(instruction.step for instruction in self.instructions)]
        self.instructions = _with_lifetimes(steps, self.inputs, self.outputs)

    def launches(self) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """Each launch with its leading arguments. Dtypes stand for the tensors."""

        def stand_in(operand: Any) -> Any:
            return (self.forms[operand].dtype if operand in self.forms else 0.0) if type(operand) is str else operand

        steps = (instruction.step for instruction in self.instructions)
        return ((step.run, tuple(map(stand_in, step.operands))) for step in steps if step.is_launch)

    def __call__(self, given: list[Any], device: torch.device) -> list[Any]:
        """Takes the inputs out of `given`, so that each is freed after its last reader unless the caller holds it."""
        # A profiler or a checkpoint policy expects the same PyTorch calls every time.
        if not dispatch_modes():
            if self._flat is not None:
                return self._flat(given)
            self._runs += 1
        outputs = self.interpret(given, device)
        if self._runs == RUNS_BEFORE_REPLAY and self._flat is None:
            self._flat = replay.write(self.instructions, self.inputs, self.outputs, self.forms, device)
        return outputs

    def interpret(self, given: list[Any], device: torch.device) -> list[Any]:
        values = dict(zip(self.inputs, given, strict=True))
        given.clear()
        for (run, operands, result), allocates, frees in self.instructions:
            for name in allocates:
                values[name] = allocate(self.forms[name], device)
            returned = run(*[values[operand] if type(operand) is str else operand for operand in operands])
            if result:
                values[result] = returned
            del returned
            for name in frees:
                del values[name]
        return [values[name] for name in self.outputs]
