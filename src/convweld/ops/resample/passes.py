"""Upsampling and average pools in the registry."""

from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.ops.resample.axes import LONGEST_SIDE
from convweld.ops.resample.problem import AdaptivePool, Resampling, Resize, WindowProblem
from convweld.runtime.registry import Deferred, Kernel, registry

UPSAMPLE, POOL = "upsample", "pool"


def _resizing_refusals(settings: Resize, sides: list[tuple[int, int]]) -> list[str]:
    if any(side > LONGEST_SIDE for pair in sides for side in pair):
        return [f"a side is longer than {LONGEST_SIDE}"]
    for factor, (side, out_side) in zip(settings.factor or (), sides, strict=False):
        # PyTorch has short cuts for these sizes, which disregard the factor and differ between its kernels.
        if factor != int(factor) and out_side in (side, 2 * side):
            return ["a fractional factor gives the same size, or twice it"]
    return []


def _refusals(problem: WindowProblem[Resampling]) -> list[str]:
    sides = list(zip(problem.input[2:], problem.output[2:], strict=True))
    if isinstance(problem.settings, Resize) and (reasons := _resizing_refusals(problem.settings, sides)):
        return reasons
    if isinstance(problem.settings, AdaptivePool) and any((side + 1) * out_side >= 2**31 for side, out_side in sides):
        return ["the sides are too long for 32-bit window bounds"]
    return rows.refusals(problem.input, problem.output)


def _resamples(problem: object) -> bool:
    return isinstance(problem, WindowProblem) and isinstance(problem.settings, Resampling)


for _stage in ("forward", "input_gradient"):
    _build = Deferred(f"convweld.ops.resample.launch:{_stage}")
    for _op in UPSAMPLE, POOL:
        registry.register(
            Kernel(_op, _stage, "triton", "resample", _build, FLOATS, refuses=_refusals, covers=_resamples)
        )
