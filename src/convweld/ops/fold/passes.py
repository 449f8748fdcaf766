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


def folds(problem: FoldProblem, named: str | None) -> bool:
    return named in (None, "triton") and not _KERNEL.refusals(problem, named=named is not None)


def plan_fold(problem: FoldProblem) -> Any:
    """A `launch.Fold`."""
    return _KERNEL.build(problem)
