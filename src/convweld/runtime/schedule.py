"""A schedule: forward and backward as lists of tasks. What is saved, allocated and freed follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from convweld.runtime.memory import Form


class Shown(NamedTuple):
    """One line of a recording."""

    op: str
    kernel: str | None = None  # by default, that of the task's plan
    node: str | None = None  # by default, the task's


@dataclass(frozen=True)
class Task:
    """One pass of one op. `reads` and `writes` give the value that plays each of its plan's roles."""

    op: str
    stage: str
    problem: Any
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    node: str  # the output of the node that it works for
    shown: tuple[Shown, ...] = ()


def without(roles: Mapping[str, str], *dropped: str) -> dict[str, str]:
    return {role: value for role, value in roles.items() if role not in dropped}


@dataclass(frozen=True)
class Schedule:
    inputs: tuple[str, ...]  # tensors
    scalars: tuple[str, ...]  # floats that may change from call to call
    output: str
    forward: tuple[Task, ...]
    forms: Mapping[str, Form]  # of all values but those whose size a kernel's tile decides
    backward: tuple[Task, ...] = ()
    incoming: str | None = None  # the output's gradient; None if nothing needs a gradient
    gradients: Mapping[str, str] = field(default_factory=dict)  # by input
    # The inputs that forward fills in itself, each with the name of the further input that it is copied from.
    sources: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def saved(self) -> tuple[str, ...]:
        """The values that a backward task reads and none writes."""
        read = {name for task in self.backward for name in task.reads.values()}
        written = {name for task in self.backward for name in task.writes.values()}
        return tuple(sorted(read - written - {self.incoming}))

    @cached_property
    def kept(self) -> tuple[str, ...]:
        """Those saved values that forward makes."""
        return tuple(value for value in self.saved if value not in self.inputs)

    def __str__(self) -> str:
        return "\n".join(
            f"{', '.join(task.writes.values())} = {task.op}.{task.stage}({', '.join(task.reads.values())})"
            for task in (*self.forward, *self.backward)
        )
