"""The registered depthwise kernels, and the choice of passes for a problem."""

from typing import Any, NamedTuple

from torch import Tensor

from convweld.ops.batch_norm.problem import Activation
from convweld.ops.common.tensors import FLOATS, nhwc
from convweld.ops.conv.problem import ConvPasses, ConvProblem
from convweld.ops.depthwise import configs, reference, vendor
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime.registry import Deferred, Kernel, Stage, registry

OP = "depthwise"
_STAGES = ("forward", "data_gradient", "weight_gradient", "bias_gradient")


def _yields(problem: DepthwiseProblem) -> list[str]:
    return ["the Triton depthwise kernels have not been measured on ROCm"] if problem.device.kind == "hip" else []


for _stage in _STAGES:
    _build = Deferred(f"convweld.ops.depthwise.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", "depthwise", _build, dtypes=FLOATS, yields=_yields))
    registry.register(Kernel(OP, _stage, "vendor", "library", getattr(vendor, _stage)))
    registry.register(Kernel(OP, _stage, "reference", "native", getattr(reference, _stage)))


class Passes(NamedTuple):
    """A planned problem. `launch` gives each stage's signature. The back ends refuse all stages alike, or none."""

    problem: DepthwiseProblem
    forward: Stage
    data_gradient: Stage
    weight_gradient: Stage
    bias_gradient: Stage | None

    def pack(self, weight: Tensor) -> Tensor:
        """The weight as the passes take it. Ours want its filters innermost, and get that in the copy that casts it."""
        filters, _, _, columns = shape = self.problem.weight
        if self.forward.call.backend != "triton":
            return weight.to(self.problem.dtype)
        strides = (1, filters, columns * filters, filters)
        return weight.new_empty_strided(shape, strides, dtype=self.problem.dtype).copy_(weight)


def plan(problem: DepthwiseProblem, named: str | None, *, strict: bool) -> Passes:
    forward, data, weight = (registry.plan(OP, stage, problem, named, strict=strict) for stage in _STAGES[:3])
    bias = None if problem.bias_dtype is None else registry.plan(OP, "bias_gradient", problem, named, strict=strict)
    return Passes(problem, forward, data, weight, bias)


def in_unit(problem: ConvProblem) -> DepthwiseProblem:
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
    )


def plan_passes(problem: ConvProblem, named: str | None) -> ConvPasses:
    """Depthwise as the convolution of a unit."""
    passes = plan(in_unit(problem), named, strict=False)
    gradients = passes.weight_gradient.run

    def prepare(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return nhwc(x, problem.dtype), passes.pack(weight)

    def weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
        return gradients(x, dy)[0]

    return ConvPasses(
        prepare, passes.forward, passes.data_gradient, Stage(weight_gradient, passes.weight_gradient.call)
    )


def joins_gradients(problem: ConvProblem, named: str | None) -> bool:
    """Whether one kernel makes both gradients of this convolution of a unit."""
    if not problem.is_depthwise or not configs.joins_gradients(depthwise := in_unit(problem)):
        return False
    return registry.choose(OP, "data_gradient", depthwise, named, strict=False)[0].backend == "triton"


def plan_gradients(problem: ConvProblem, before: Activation) -> Any:
    """run(x, dy, w) -> (dx, dw), with dx taken back through the activation that made x."""
    from convweld.ops.depthwise.launch.sliding import Gradients  # it imports Triton

    return Gradients(in_unit(problem), before)
