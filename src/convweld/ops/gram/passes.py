"""A Gram layer's passes in the registry. Its output comes from a convolution with an epilogue."""

import torch

from convweld.ops.gram import configs
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "folded_conv"
# The covariance carries float32's precision once, where float32 maps would need it twice over.
_HALVES = (torch.bfloat16, torch.float16)

for _stage in ("moments", "weight_gradient", "data_gradient"):
    _build = Deferred(f"convweld.ops.gram.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", f"fold_{_stage}", _build, _HALVES, refuses=configs.refusals))
