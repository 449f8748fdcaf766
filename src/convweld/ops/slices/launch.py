"""The plan that moves a slice."""

from convweld.ops.common.rows import Place, tiling
from convweld.ops.slices.kernels import slice_move
from convweld.ops.slices.problem import SliceProblem
from convweld.runtime.launcher import Launch
from convweld.runtime.steps import Plan, Step


def move(problem: SliceProblem) -> Plan:
    """It is always given its destination."""
    places = {"x": problem.x or Place(0), "z": problem.z or Place(0), "out": problem.out}
    tiles = tiling(problem.device, problem.shape, 2048, *places.values())
    arguments = {f"{role}_{field}": count for role, place in places.items() for field, count in place._asdict().items()}
    launch = Launch(slice_move, problem.device, tiles.grid, **arguments, **tiles.arguments)
    return Plan("slice_move", ("x", "z"), ("out",), {}, (Step(launch, ("x", "z", "out")),))
