"""Builders of the Triton passes. Each takes a problem and returns what runs it, with the family's name as `kernel`.

    forward(x, w, bias=None) -> (y, moments or None)
    data_gradient(dy, w, onto=None) -> dx
    weight_gradient(x, dy) -> (dw, db or None)
    bias_gradient(dy) -> db

`w` has the weight's shape, and its filters innermost in memory.
"""

from typing import Any

from convweld.ops.depthwise import configs
from convweld.ops.depthwise.launch import banded, general, sliding
from convweld.ops.depthwise.problem import DepthwiseProblem

_FAMILIES: dict[str, Any] = {"sliding": sliding, "banded": banded, "general": general}


def forward(problem: DepthwiseProblem) -> Any:
    return _FAMILIES[configs.family(problem)].Forward(problem)


def data_gradient(problem: DepthwiseProblem) -> Any:
    return _FAMILIES[configs.family(problem)].DataGradient(problem)


def weight_gradient(problem: DepthwiseProblem) -> Any:
    return _FAMILIES[configs.family(problem)].WeightGradient(problem)


def bias_gradient(problem: DepthwiseProblem) -> Any:
    return general.BiasGradient(problem)
