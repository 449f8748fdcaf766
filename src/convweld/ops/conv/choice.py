"""A pass's tile and back end: the tuned ones if there are any, and else the rules'."""

from typing import Any

import torch

from convweld.ops.common.sizes import bucket
from convweld.ops.conv import configs
from convweld.ops.conv.problem import ConvProblem, keeps_mask
from convweld.runtime import tuned


def key(problem: ConvProblem, stage: str) -> tuned.Key:
    """Stored on users' disks, so these names and values stay as they are."""
    batch, filters, height, width = problem.output
    facts: dict[str, Any] = {
        "dtype": str(problem.dtype),
        "tf32": problem.tf32 and problem.dtype == torch.float32,
        "pixels": bucket(batch * height * width),
        "channels": problem.input[1],
        "filters": filters,
        "taps": problem.weight[2:],
        "stride": problem.stride,
        "padding": (problem.padding[0][0], problem.padding[1][0]),
    }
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
    if (found := tuned.stored(key(problem, stage))) is None:
        return configs.vendor_advantages(problem)
    return ["tuning found the vendor faster"] if found.backend == "vendor" else []
