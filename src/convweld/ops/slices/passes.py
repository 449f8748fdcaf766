"""Work on slices in the registry."""

from torch import Tensor

from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.ops.slices.problem import SliceProblem, ViewProblem
from convweld.runtime.registry import Deferred, Kernel, registry
from convweld.runtime.steps import Plan, Step

OP = "slice"


def _refusals(problem: SliceProblem) -> list[str]:
    return rows.refusals(problem.shape)


def view(problem: ViewProblem) -> Plan:
    """It launches nothing. The view keeps the wider map's memory alive."""
    first, channels = problem.first, problem.view.shape[1]

    def narrowed(x: Tensor) -> Tensor:
        return x.narrow(1, first, channels)

    return Plan("view", ("x",), ("out",), {"out": problem.view}, (Step(narrowed, ("x",), "out"),))


_move = Deferred("convweld.ops.slices.launch:move")
registry.register(Kernel(OP, "move", "triton", "slice_move", _move, FLOATS, refuses=_refusals))
registry.register(Kernel(OP, "view", "reference", "view", view))
