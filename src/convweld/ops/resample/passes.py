"""Upsampling and average pools in the registry."""

from convweld.ops.common import rows
from convweld.ops.common.tensors import FLOATS
from convweld.ops.resample.axes import LONGEST_SIDE
from convweld.ops.resample.problem import Resampling, Resize, WindowProblem
from convweld.runtime.registry import Deferred, Kernel, registry

UPSAMPLE, POOL = "upsample", "pool"


def _refusals(problem: WindowProblem[Resampling]) -> list[str]:
    if any(side > LONGEST_SIDE for side in (*problem.input[2:], *problem.output[2:])):
        return [f"a side is longer than {LONGEST_SIDE}"]
    factors = problem.settings.factor if isinstance(problem.settings, Resize) else None
    for factor, side, out_side in zip(factors or (), problem.input[2:], problem.output[2:], strict=False):
        # PyTorch has short cuts for these sizes, which disregard the factor and differ between its kernels.
        if factor != int(factor) and out_side in (side, 2 * side):
            return ["a fractional factor gives the same size, or twice it"]
    return rows.refusals(problem.input, problem.output)


def _resamples(problem: object) -> bool:
    return isinstance(problem, WindowProblem) and isinstance(problem.settings, Resampling)


for _stage in ("forward", "input_gradient"):
    _build = Deferred(f"convweld.ops.resample.launch:{_stage}")
    for _op in UPSAMPLE, POOL:
        registry.register(
            Kernel(_op, _stage, "triton", "resample", _build, FLOATS, refuses=_refusals, covers=_resamples)
        )
