"""A dense convolution's passes as trials for the tuner."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convweld.ops.batch_norm import launch as norm_launch
from convweld.ops.batch_norm.problem import STATISTICS, NormProblem
from convweld.ops.common.scratch import Scratch, rounding, with_merged_moments
from convweld.ops.conv import choice, configs, launch, vendor
from convweld.ops.conv.geometry import geometry
from convweld.ops.conv.passes import PASSES
from convweld.ops.conv.problem import ConvProblem, is_stem
from convweld.runtime import settings
from convweld.runtime.tuner import Run, Trial


def _operands(problem: ConvProblem, stage: str, masked: bool, device: torch.device) -> Sequence[Tensor | None]:
    """As `prepare` would give them, so a stem's are packed."""
    scratch, seen, dtype, filters = Scratch(device), geometry(problem), problem.dtype, problem.weight[0]

    def x() -> Tensor:
        return scratch.map((problem.input[0], seen.pixel, seen.height, seen.width), dtype, mean=0.5)

    def w() -> Tensor:
        shape = (filters, seen.pixel, seen.taps[0], seen.line_taps)
        return scratch.map(shape, dtype, deviation=math.prod(shape[1:]) ** -0.5)

    if stage == "weight_gradient":  # small, so that a sum over many pixels stays within float16
        return x(), scratch.map(problem.output, dtype, deviation=2**-5)
    if stage == "data_gradient":
        onto = scratch.map(problem.input, dtype) if problem.accumulates else None
        shape = NormProblem(problem.device, dtype, problem.input, dtype).mask_shape
        mask = [scratch.table(*shape).mul_(64).abs_().to(torch.uint8)] if masked else []
        return scratch.map(problem.output, dtype), w(), onto, *mask
    if problem.epilogue is None:
        return x(), w()
    tail = problem.epilogue.tail
    residual = scratch.map(problem.output, tail.residual) if tail.residual else None
    residual_statistics = scratch.table(STATISTICS, filters) if tail.residual_normed else None
    return x(), w(), scratch.table(STATISTICS, filters), residual, residual_statistics


def _ours(problem: ConvProblem, stage: str, tile: configs.Tile) -> Run:
    run = getattr(launch, PASSES[stage])(problem, tile)
    if stage != "forward":
        return lambda *operands: [run(*operands)]

    def normalized(*operands: Any) -> Any:
        out, mask = run.normalized(*operands)
        return out, None if mask is None else mask[:, : problem.weight[0] // 8]  # the rest of a row is padding

    return normalized if problem.epilogue else run


def _theirs(problem: ConvProblem, stage: str) -> Run:
    """With the pass over the output that the vendor's forward leaves to the norm."""
    run = getattr(vendor, PASSES[stage])(problem)
    if stage != "forward":
        return lambda *operands: [run(*operands)]
    norm = norm_launch.Forward(NormProblem(problem.device, problem.dtype, problem.output, problem.dtype))

    def forward(x: Tensor, w: Tensor) -> Any:
        y = run(x, w)[0]
        return y, norm.moments(y) if problem.moments else None

    return forward


def trials(problem: ConvProblem, stages: Sequence[str], masked: bool = False) -> list[Trial]:
    """`masked` says that the data gradient applies its input's mask."""
    if configs.refusals(problem):
        return []
    # A stem's passes share a packed input, and the vendor has no epilogue and takes no mask.
    ours_only = is_stem(problem) or problem.epilogue or settings.vendor_disabled("conv") or not problem.device.is_gpu
    return [
        Trial(
            choice.key(problem, stage),
            problem.device,
            partial(_operands, problem, stage, masked),
            configs.candidates(problem, stage),
            partial(_ours, problem, stage),
            with_merged_moments,
            rounding(problem.dtype, problem.tf32),
            None if ours_only or (masked and stage == "data_gradient") else _theirs(problem, stage),
            bool(configs.vendor_advantages(problem)),
        )
        for stage in stages
    ]
