"""The passes of a layer with a prologue, in the registry."""

import torch

from convweld.ops.prologue import configs
from convweld.runtime.registry import Deferred, Kernel, registry

OP = "prologue_conv"
_HALVES = (torch.bfloat16, torch.float16)

for _stage in ("forward", "weight_gradient", "data_gradient"):
    _build = Deferred(f"convweld.ops.prologue.launch:{_stage}")
    registry.register(Kernel(OP, _stage, "triton", f"prologue_{_stage}", _build, _HALVES, refuses=configs.refusals))
