"""A pass's tile and back end: the tuned ones if there are any, and else the rules'."""

import math
from typing import Any

import torch

from convweld.ops.common.sizes import bucket
from convweld.ops.conv import configs
from convweld.ops.conv.problem import ConvProblem, keeps_mask
from convweld.runtime import tuned


def kernels(problem: ConvProblem, stage: str) -> tuple[str, ...]:
    """The dense family's kernels that can serve. Stored plans name them, so one that is added needs a name here."""
    return ("general", "streamed") if configs.streams(problem, stage) else ("general",)


def key(problem: ConvProblem, stage: str, family: str = "dense") -> tuned.Key:
    """Stored on users' disks, so these names and values stay as they are. The count of taps tells the rank.

    Kernels of one family share a kind of tile.
    """
    batch, filters, *sides = problem.output
    facts: dict[str, Any] = {
        "dtype": str(problem.dtype),
        "tf32": problem.tf32 and problem.dtype == torch.float32,
        "pixels": bucket(batch * math.prod(sides)),
        "channels": problem.input[1],
        "filters": filters,
        "taps": problem.weight[2:],
        "stride": problem.stride,
        "padding": tuple(before for before, _ in problem.padding),
    }
    undilated = (1,) * len(sides)
    facts |= tuned.unless_usual(
        dilation=(problem.dilation, undilated), groups=(problem.groups, 1), family=(family, "dense")
    )
    if stage == "forward" and problem.epilogue:
        tail = problem.epilogue.tail
        dtypes = (str(tail.residual), str(problem.epilogue.out_dtype))
        facts["epilogue"] = (tail.act.name, tail.after.name, *dtypes, tail.residual_normed, keeps_mask(problem))
    elif stage == "forward":
        facts["moments"] = problem.moments
    elif stage == "data_gradient":
        facts |= {"accumulates": problem.accumulates, "overwrites": problem.accumulates and problem.overwrites}
    return tuned.key("conv", stage, problem.device, **facts)


def tile(problem: ConvProblem, stage: str) -> configs.Tile:
    if problem.paired:
        return configs.streamed_tile(problem, stage, paired=True)
    if (chosen := tuned.choice(key(problem, stage))) is None:
        return configs.usual_tile(problem, stage)
    # A plan with no `streamed` among its settings was tuned for the general kernel.
    return chosen.over(configs.TILES[stage](problem))


def vendor_advantages(stage: str, problem: ConvProblem) -> list[str]:
    found = tuned.stored(key(problem, stage))
    if found is None or (found.backend == "vendor" and not found.knows(kernels(problem, stage))):
        return configs.vendor_advantages(problem, stage)
    return ["tuning found the vendor faster"] if found.backend == "vendor" else []
