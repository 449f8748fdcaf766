"""Dense and grouped convolution's kernels in the registry, and the planning of the three passes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.ops.common.tensors import FLOATS, nhwc
from convweld.ops.conv import choice, configs, vendor
from convweld.ops.conv.problem import ConvPasses, ConvProblem, is_stem
from convweld.ops.grouped import configs as grouped_configs
from convweld.runtime.registry import Deferred, Kernel, registry

PASSES = {"forward": "Forward", "data_gradient": "DataGradient", "weight_gradient": "WeightGradient"}


class _Family(NamedTuple):
    """The registry has one Triton kernel for a pass, so dense and grouped problems share its entry."""

    launches: str  # the module that holds a class for each pass
    refusals: Callable[[ConvProblem], list[str]]
    vendor_advantages: Callable[[str, ConvProblem], list[str]]


_DENSE = _Family("convweld.ops.conv.launch", configs.refusals, choice.vendor_advantages)
_GROUPED = _Family("convweld.ops.grouped.launch", grouped_configs.refusals, grouped_configs.vendor_advantages)


def _family(problem: ConvProblem) -> _Family:
    return _DENSE if problem.groups == 1 else _GROUPED


def _build(stage: str, problem: ConvProblem) -> Any:
    return Deferred(f"{_family(problem).launches}:{PASSES[stage]}")(problem)


def _refusals(problem: ConvProblem) -> list[str]:
    return _family(problem).refusals(problem)


def _vendor_advantages(stage: str, problem: ConvProblem) -> list[str]:
    return _family(problem).vendor_advantages(stage, problem)


for _stage, _class in PASSES.items():
    _ours, _theirs = partial(_build, _stage), getattr(vendor, _class)
    _rules = (_refusals, partial(_vendor_advantages, _stage))
    registry.register(Kernel("conv", _stage, "triton", f"conv_{_stage}", _ours, FLOATS, None, *_rules))
    registry.register(Kernel("conv", _stage, "vendor", f"library_{_stage}", _theirs))
    registry.register(Kernel("conv", _stage, "reference", f"native_{_stage}", vendor.Native(_theirs)))


def _prepare(dtype: torch.dtype, x: Tensor | None, weight: Tensor) -> tuple[Any, Tensor]:
    return None if x is None else nhwc(x, dtype), nhwc(weight, dtype)


def takes_epilogue(problem: ConvProblem, named: str | None) -> bool:
    """Whether the forward pass chosen for this problem is one that can apply a frozen norm."""
    return registry.choose("conv", "forward", problem, named, strict=False)[0].backend == "triton"


def plan_passes(problem: ConvProblem, named: str | None) -> ConvPasses:
    stages = [registry.plan("conv", stage, problem, named, strict=False) for stage in PASSES]
    if is_stem(problem) and stages[0].call.backend == "triton":
        return ConvPasses(Deferred("convweld.ops.conv.launch:PrepareStem")(problem), *stages)
    return ConvPasses(partial(_prepare, problem.dtype), *stages)
