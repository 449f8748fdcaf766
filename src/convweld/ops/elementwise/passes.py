"""Copies and adds between kernels. PyTorch's own run at the speed of memory, unless they change the layout."""

from dataclasses import dataclass

import torch

from convweld.ops.layout.api import copier
from convweld.runtime.device import Device
from convweld.runtime.memory import Form
from convweld.runtime.registry import Kernel, registry
from convweld.runtime.steps import Plan, Step, same

OP = "elementwise"


@dataclass(frozen=True)
class CopyProblem:
    device: Device
    target: Form

    @property
    def dtype(self) -> torch.dtype:
        return self.target.dtype

    @property
    def layout(self) -> str:
        return "any"


def copy(problem: CopyProblem) -> Plan:
    return Plan("copy", ("x",), ("out",), {"out": problem.target}, (Step(copier(problem.target), ("out", "x")),))


def _copy_filters(out: torch.Tensor, x: torch.Tensor) -> None:
    if len(out) > len(x):
        out.zero_()
    out[: len(x)].copy_(x[: len(out)])


def copy_filters(problem: CopyProblem) -> Plan:
    """From a weight to one that is padded with filters of zeros, or back."""
    return Plan("copy_filters", ("x",), ("out",), {"out": problem.target}, (Step(_copy_filters, ("out", "x")),))


def _add_into(x: torch.Tensor, z: torch.Tensor, out: torch.Tensor) -> None:
    torch.add(x, z, out=out)


def add(problem: CopyProblem) -> Plan:
    return Plan("add", ("x", "z"), ("out",), {"out": problem.target}, (Step(_add_into, ("x", "z", "out")),))


def reuse(problem: CopyProblem) -> Plan:
    """The result is the operand's own buffer, for a later task to write."""
    return Plan("reuse", ("x",), ("out",), {}, (Step(same, ("x",), "out"),))


registry.register(Kernel(OP, "reuse", "reference", "reuse", reuse))
registry.register(Kernel(OP, "copy", "reference", "copy", copy))
registry.register(Kernel(OP, "copy_filters", "reference", "copy_filters", copy_filters))
registry.register(Kernel(OP, "add", "reference", "add", add))
