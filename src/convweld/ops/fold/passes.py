"""The folded layer in the registry."""

from typing import Any

import torch

from convweld.ops.fold import configs
from convweld.ops.fold.problem import FoldProblem
from convweld.runtime.registry import Deferred, Kernel, registry

# The covariance carries float32's precision once, where float32 maps would need it twice over.
_KERNEL = Kernel(
    "folded_conv", "forward", "triton", "fold", Deferred("convweld.ops.fold.launch:Fold"),
    (torch.bfloat16, torch.float16), refuses=configs.refusals,
)  # fmt: skip
registry.register(_KERNEL)


def plan_fold(problem: FoldProblem, named: str | None) -> Any:
    """A `launch.Fold`, or None if the convolution and the norm are to run one after the other."""
    if named not in (None, "triton") or _KERNEL.refusals(problem, named=named is not None):
        return None
    return _KERNEL.build(problem)
