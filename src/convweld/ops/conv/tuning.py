"""A dense or grouped convolution's passes as trials for the tuner."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.scratch import Scratch, rounding, with_merged_moments
from convweld.ops.conv import choice, configs, launch, vendor
from convweld.ops.conv.geometry import geometry
from convweld.ops.conv.grouped import choice as grouped_choice
from convweld.ops.conv.grouped import configs as grouped_configs
from convweld.ops.conv.grouped import launch as grouped_launch
from convweld.ops.conv.narrow import configs as narrow_configs
from convweld.ops.conv.problem import ConvProblem, is_grouped, is_planar, is_stem
from convweld.ops.norm import launch as norm_launch
from convweld.ops.norm.problem import STATISTICS, NormProblem
from convweld.runtime import settings
from convweld.runtime.tuner import Run, Trial


def _operands(problem: ConvProblem, stage: str, device: torch.device) -> Sequence[Tensor | None]:
    """As the plan takes them, so a stem's are packed."""
    scratch, seen, dtype, filters = Scratch(device), geometry(problem), problem.dtype, problem.weight[0]

    def x() -> Tensor:
        return scratch.map((problem.input[0], seen.pixel, seen.height, seen.width), dtype, mean=0.5)

    def w() -> Tensor:
        shape = (filters, seen.pixel // problem.groups, seen.taps[0], seen.line_taps)
        return scratch.map(shape, dtype, deviation=math.prod(shape[1:]) ** -0.5)

    if stage == "weight_gradient":  # small, so that a sum over many pixels stays within float16
        return x(), scratch.map(problem.output, dtype, deviation=2**-5)
    if stage == "data_gradient":
        onto = scratch.map(problem.input, dtype) if problem.accumulates else None
        shape = NormProblem(problem.device, dtype, problem.input, dtype).mask.shape
        mask = [scratch.table(*shape).mul_(64).abs_().to(torch.uint8)] if problem.masked else []
        return scratch.map(problem.output, dtype), w(), onto, *mask
    if problem.epilogue is None:
        return x(), w()
    tail = problem.epilogue.tail
    residual = scratch.map(problem.output, tail.residual) if tail.residual else None
    residual_statistics = scratch.table(STATISTICS, filters) if tail.residual_normed else None
    return x(), w(), scratch.table(STATISTICS, filters), residual, residual_statistics


def _whole_bytes(problem: ConvProblem, out: Tensor, mask: Tensor | None = None) -> list[Tensor | None]:
    """The rest of a mask's row is padding."""
    return [out, None if mask is None else mask[:, : problem.weight[0] // 8]]


def _theirs(problem: ConvProblem, stage: str) -> Run:
    """With the pass over the output that the vendor's forward leaves to the norm."""
    plan = getattr(vendor, stage)(replace(problem, unfolded=(), is_linear=False))  # the scratch maps are planes
    if stage != "forward" or not problem.moments:
        return plan
    moments = norm_launch.moments(NormProblem(problem.device, problem.dtype, problem.output, problem.dtype))

    def forward(x: Tensor, w: Tensor) -> Any:
        y = plan(x, w)[0]
        return y, moments(y)[-1]

    return forward


def _has_vendor(problem: ConvProblem) -> bool:
    return problem.device.is_gpu and not settings.vendor_disabled("conv")


def _grouped_trial(problem: ConvProblem, stage: str) -> Trial:
    return Trial(
        grouped_choice.key(problem, stage),
        problem.device,
        partial(_operands, problem, stage),
        grouped_configs.candidates(problem, stage),
        partial(getattr(grouped_launch, stage), problem),
        with_merged_moments,
        rounding(problem.dtype, problem.tf32),
        _theirs(problem, stage) if _has_vendor(problem) else None,
        bool(grouped_configs.vendor_advantages(problem, stage)),
        grouped_choice.KERNELS,
    )


def trials(problem: ConvProblem, stage: str) -> list[Trial]:
    if is_grouped(problem):
        return [] if grouped_configs.refusals(problem) else [_grouped_trial(problem, stage)]
    # A pair's one kernel follows the rules, and so do a stem in a volume and the narrow kernels.
    if configs.refusals(problem) or problem.paired or not is_planar(problem) or narrow_configs.serves(stage, problem):
        return []
    # A stem's passes share a packed input, and the vendor has no epilogue and takes no mask.
    ours_only = is_stem(problem) or problem.epilogue or problem.masked
    trial = Trial(
        choice.key(problem, stage),
        problem.device,
        partial(_operands, problem, stage),
        configs.candidates(problem, stage),
        partial(getattr(launch, stage), problem),
        partial(_whole_bytes, problem) if problem.epilogue else with_merged_moments,
        rounding(problem.dtype, problem.tf32),
        _theirs(problem, stage) if _has_vendor(problem) and not ours_only else None,
        bool(configs.vendor_advantages(problem, stage)),
        choice.kernels(problem, stage),
    )
    return [trial]
