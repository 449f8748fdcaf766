"""A depthwise convolution's passes as trials for the tuner."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from convweld.ops.common.scratch import Scratch, rounding, with_merged_moments
from convweld.ops.common.tensors import Shape
from convweld.ops.depthwise import choice, configs
from convweld.ops.depthwise.launch import sliding
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime.tuner import Trial


def _operands(problem: DepthwiseProblem, stage: str, device: torch.device) -> Sequence[Tensor | None]:
    scratch, dtype, (filters, _, rows, columns) = Scratch(device), problem.dtype, problem.weight
    source, target = cast(Shape, problem.input), cast(Shape, problem.output)  # only 2-D is tuned
    if stage == "weight_gradient":  # small, so that a sum over many pixels stays within float16
        return scratch.map(source, dtype), scratch.map(target, dtype, deviation=2**-5)
    w = scratch.table(1, rows, columns, filters, dtype=dtype).permute(3, 0, 1, 2)
    if stage == "gradients":
        return scratch.map(source, dtype), scratch.map(target, dtype, deviation=2**-5), w
    if stage == "data_gradient":
        return scratch.map(target, dtype), w, scratch.map(source, dtype) if problem.accumulates else None
    bias = None if problem.bias_dtype is None else scratch.table(filters, dtype=dtype)
    return scratch.map(source, dtype, mean=0.5), w, bias


def _as_they_are(*results: Any) -> Any:
    return results


def trials(problem: DepthwiseProblem, stages: Sequence[str]) -> list[Trial]:
    found = []
    for stage in stages if choice.is_tunable(problem) else ():
        filtering = problem.data_gradient if stage in ("data_gradient", "gradients") else problem.forward
        found.append(
            Trial(
                choice.key(problem, stage),
                problem.device,
                partial(_operands, problem, stage),
                configs.strip_candidates(configs.choose_strip(problem, filtering, stage)),
                partial(getattr(sliding, stage), problem),
                with_merged_moments if stage == "forward" else _as_they_are,
                rounding(problem.dtype),
                kernels=("sliding",),
            )
        )
    return found
