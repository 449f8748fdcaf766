"""The registered kernels, and the step from a call's tensors to its plan."""

from typing import Any

import torch
from torch import Tensor

from convweld.ops.common.tensors import FLOATS
from convweld.ops.softmax.cross_entropy import reference
from convweld.ops.softmax.cross_entropy.problem import OP, LossProblem, Settings
from convweld.ops.softmax.problem import DTYPES, Operand
from convweld.runtime.device import describe
from convweld.runtime.plans import cache
from convweld.runtime.registry import Deferred, Kernel, Stage, registry

for _stage in ("forward", "backward"):
    _build = Deferred(f"convweld.ops.softmax.cross_entropy.launch:{_stage.title()}")
    registry.register(Kernel(OP, _stage, "triton", OP, _build, FLOATS))
    registry.register(Kernel(OP, _stage, "reference", "plain", getattr(reference, _stage), DTYPES))


def _plan(stage: str, backend: str | None, device: torch.device, *facts: Any) -> Stage:
    return registry.plan(OP, stage, LossProblem(describe(device), *facts), backend, strict=True)


def _operand(tensor: Tensor) -> Operand:
    return Operand(tensor.stride(), tensor.dtype, not tensor.data_ptr() & 15)


def planned(
    stage: str,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    settings: Settings,
    saves: bool,
    backend: str | None,
) -> Stage:
    operands = tuple(logits.shape), _operand(logits), _operand(target), None if weight is None else weight.dtype
    options = settings.reduction, settings.smoothing > 0, settings.dtype, saves
    return cache.get(_plan, stage, backend, logits.device, *operands, *options)
