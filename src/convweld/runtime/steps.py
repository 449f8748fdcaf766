"""A plan: one kernel bound to one problem, held as the steps that it takes and the buffers that they touch.

Buffers go by role, such as "x" or "mask". A role that a call leaves out reaches the kernel as None.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.runtime.memory import Form, allocate, form_of


class Length(NamedTuple):
    """An operand: the size of a buffer's first axis, or 0 if it is absent."""

    role: str

    def of(self, form: Form | None) -> int:
        return form.shape[0] if form else 0


class Stride(NamedTuple):
    """An operand: one of a buffer's strides."""

    role: str
    axis: int

    def of(self, form: Any) -> int:
        return form.strides[self.axis]


class Step(NamedTuple):
    """A `Launch`, or a function that calls PyTorch."""

    run: Any
    operands: tuple[Any, ...]  # roles, `Length`s, `Stride`s and constants
    result: str | None = None  # the role of the tensor that the function returns, if it allocates its own

    @property
    def is_launch(self) -> bool:
        return hasattr(self.run, "direct")


@dataclass(frozen=True, eq=False)
class Plan:
    """A launch is compiled for its first call, so every call must bring the same dtypes and the same roles."""

    kernel: str  # as a recording names it
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    buffers: Mapping[str, Form]  # scratch, and what the plan writes unless it is given a destination
    steps: tuple[Step, ...]

    def __call__(self, *given: Any, **destinations: Tensor) -> Any:
        """Run it now, on `reads` in order. Returns what it wrote: one tensor, or a tuple if `writes` has several."""
        values = dict(zip(self.reads, given, strict=False), **destinations)
        device = next(tensor.device for tensor in given if tensor is not None)
        for run, operands, result in self.steps:
            returned = run(*[self._operand(operand, values, device) for operand in operands])
            if result:
                values[result] = returned
        return values.get(self.writes[0]) if len(self.writes) == 1 else tuple(map(values.get, self.writes))

    def _operand(self, operand: Any, values: dict[str, Any], device: torch.device) -> Any:
        if type(operand) is str:
            if operand not in values and operand in self.buffers:
                values[operand] = allocate(self.buffers[operand], device)
            return values.get(operand)
        if isinstance(operand, Length | Stride):
            tensor = values.get(operand.role)
            return operand.of(None if tensor is None else form_of(tensor))
        return operand

    def launches(self, forms: Mapping[str, Form]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """Each launch with its leading arguments, for a call with these forms. Dtypes stand for the tensors."""
        forms = {**self.buffers, **forms}

        def stand_in(operand: Any) -> Any:
            if isinstance(operand, str):
                return forms[operand].dtype if operand in forms else None
            return operand.of(forms.get(operand.role)) if isinstance(operand, Length | Stride) else operand

        return ((step.run, tuple(map(stand_in, step.operands))) for step in self.steps if step.is_launch)


def joined(kernel: str, first: Plan, second: Plan) -> Plan:
    """One plan after the other. A role means the same buffer in both."""
    reads = dict.fromkeys((*first.reads, *(role for role in second.reads if role not in first.writes)))
    buffers = {**first.buffers, **second.buffers}
    return Plan(kernel, tuple(reads), first.writes + second.writes, buffers, first.steps + second.steps)


def same(tensor: Tensor) -> Tensor:
    """As a step, it lets a plan write over something that it reads."""
    return tensor


def delivered(function: Callable[..., Tensor], operands: tuple[str, ...], role: str, *, copied: bool) -> tuple[Step]:
    """The steps of a PyTorch call that allocates its own result, which reaches a given destination only by a copy."""
    if not copied:
        return (Step(function, operands, role),)
    return (Step(lambda destination, *tensors: destination.copy_(function(*tensors)), (role, *operands)),)
