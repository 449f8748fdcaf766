"""A grouped pass's tile and back end: the tuned ones if there are any, and else the rules'."""

from convweld.ops.conv import choice
from convweld.ops.conv.grouped import configs
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime import tuned

KERNELS = ("grouped",)  # as stored plans name them


def key(problem: ConvProblem, stage: str) -> tuned.Key:
    return choice.key(problem, stage, family="grouped")


def tile(problem: ConvProblem, stage: str) -> configs.Tile:
    return tuned.settings_for(key(problem, stage), configs.usual_tile(problem, stage))


def vendor_advantages(stage: str, problem: ConvProblem) -> list[str]:
    if (found := tuned.stored(key(problem, stage))) is None:
        return configs.vendor_advantages(problem, stage)
    return ["tuning found the vendor faster"] if found.backend == "vendor" else []
