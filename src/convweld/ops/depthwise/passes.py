"""The depthwise kernels in the registry, and the choice of passes for a problem.

Every back end's plans take the same roles:

    forward(x, w, bias) -> y, moments
    data_gradient(dy, w, onto) -> dx
    weight_gradient(x, dy) -> dw, db
    bias_gradient(dy) -> db
    gradients(x, dy, w) -> dx, dw            ours alone, where one kernel makes both
"""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from convweld.ops.common.tensors import FLOATS
from convweld.ops.conv.problem import ConvProblem
from convweld.ops.depthwise import configs, vendor
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime.memory import allocate
from convweld.runtime.registry import Deferred, Kernel, Stage, registry

OP = "depthwise"
_STAGES = ("forward", "data_gradient", "weight_gradient", "bias_gradient")


def _is_of(family: str, problem: DepthwiseProblem) -> bool:
    return configs.family(problem) == family


def _register(family: str, stage: str, **rules: Any) -> None:
    build = Deferred(f"convweld.ops.depthwise.launch.{family}:{stage}")
    registry.register(Kernel(OP, stage, "triton", family, build, FLOATS, yields=configs.vendor_advantages, **rules))


for _stage in _STAGES:
    _theirs = getattr(vendor, _stage)
    _register("general", _stage)
    registry.register(Kernel(OP, _stage, "vendor", "library", _theirs))
    registry.register(Kernel(OP, _stage, "reference", "native", partial(_theirs, native=True)))
for _stage in _STAGES[:3]:
    _register("banded", _stage, covers=partial(_is_of, "banded"), priority=1)
    _register("sliding", _stage, covers=partial(_is_of, "sliding"), priority=2)
    _register("blocked", _stage, covers=partial(_is_of, "blocked"), priority=3)
_register("sliding", "gradients", covers=configs.joins_gradients)


class Passes(NamedTuple):
    """A planned problem. The back ends refuse all stages alike, or none."""

    problem: DepthwiseProblem
    forward: Stage
    data_gradient: Stage
    weight_gradient: Stage
    bias_gradient: Stage | None

    def pack(self, weight: Tensor) -> Tensor:
        """The weight as the passes take it, from the one copy that casts it."""
        if self.forward.call.backend != "triton":
            return weight.to(self.problem.dtype)
        return allocate(self.problem.packed_weight, weight.device).copy_(weight)


def plan(problem: DepthwiseProblem, requested_backend: str | None, *, strict: bool) -> Passes:
    forward, data, weight = (
        registry.plan(OP, stage, problem, requested_backend, strict=strict) for stage in _STAGES[:3]
    )
    bias = (
        None
        if problem.bias_dtype is None
        else registry.plan(OP, "bias_gradient", problem, requested_backend, strict=strict)
    )
    return Passes(problem, forward, data, weight, bias)


def before_a_norm(problem: ConvProblem) -> DepthwiseProblem:
    return DepthwiseProblem(
        device=problem.device,
        dtype=problem.dtype,
        layout=problem.layout,
        input=problem.input,
        weight=problem.weight,
        stride=problem.stride,
        padding=problem.padding,
        dilation=problem.dilation,
        weight_dtype=problem.weight_dtype,
        weight_strides=problem.weight_strides,
        moments=problem.moments,
        accumulates=problem.accumulates,
        pitch=problem.pitch,
    )
