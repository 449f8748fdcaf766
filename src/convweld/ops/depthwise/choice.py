"""A sliding pass's strip: the tuned one if there is one, and else the rules'."""

from typing import Any

from convweld.ops.common.sizes import bucket
from convweld.ops.depthwise import configs
from convweld.ops.depthwise.problem import DepthwiseProblem
from convweld.runtime import tuned


def is_tunable(problem: DepthwiseProblem) -> bool:
    return problem.channels_last and configs.family(problem) == "sliding"


def key(problem: DepthwiseProblem, stage: str) -> tuned.Key:
    """Stored on users' disks, so these names and values stay as they are."""
    batch, channels, height, width = problem.output
    facts: dict[str, Any] = {
        "dtype": str(problem.dtype),
        "pixels": bucket(batch * height * width),
        "width": bucket(width),
        "channels": channels,
        "taps": problem.weight[2:],
        "stride": problem.stride,
        "dilation": problem.dilation,
        "padding": (problem.padding[0][0], problem.padding[1][0]),
    }
    facts |= tuned.unless_usual(
        family=(configs.family(problem), "sliding"),
        layout=(problem.layout, "channels_last"),
        multiplier=(problem.multiplier, 1),
    )
    if stage == "data_gradient":
        facts["accumulates"] = problem.accumulates
    else:
        facts |= {"bias": problem.bias_dtype is not None, "moments": problem.moments and stage == "forward"}
    return tuned.key("depthwise", stage, problem.device, **facts)


def strip(problem: DepthwiseProblem, stage: str, usual: configs.StripChoice) -> configs.StripChoice:
    return tuned.settings_for(key(problem, stage), usual) if is_tunable(problem) else usual
