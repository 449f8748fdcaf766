"""`squeeze` and `excite`, which `fuse` puts in the places of a global mean and of the product that follows from it."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.ops.common.tensors import FLOATS, is_channels_last, is_plain
from convweld.ops.squeeze_excite.standalone.autograd import Scale, Squeeze
from convweld.ops.squeeze_excite.standalone.problem import ExciteProblem
from convweld.runtime import plans
from convweld.runtime.context import state
from convweld.runtime.device import describe
from convweld.runtime.errors import BuildError
from convweld.runtime.registry import Deferred, Kernel, Stage, registry
from convweld.runtime.torch_compat import is_transformed, version


def _refusals(problem: ExciteProblem) -> list[str]:
    samples, channels, height, width = problem.shape
    if not samples * channels * height * width:
        return ["the map is empty"]
    if height * width > 4096 and samples * channels < 32 * problem.device.processors:
        return ["too few samples and channels to fill the GPU"]
    return []


def _no_plan(problem: ExciteProblem) -> None:
    """The reference is the model's own code."""


_BUILD = Deferred("convweld.ops.squeeze_excite.standalone.launch:Excite")
registry.register(
    Kernel("squeeze_excite", "forward", "triton", "excite_sums", _BUILD, FLOATS, ("channels_last",), _refusals)
)
registry.register(Kernel("squeeze_excite", "forward", "reference", "torch_mean", _no_plan))


def _plan(
    shape: Any, dtype: torch.dtype, device: torch.device, channels_last: bool, requested_backend: str | None
) -> tuple[Stage, ...]:
    problem = ExciteProblem(describe(device), dtype, tuple(shape), "channels_last" if channels_last else "other")
    forward = registry.plan("squeeze_excite", "forward", problem, requested_backend, strict=False)
    try:
        if forward.run:
            forward.run.build()
    except BuildError as error:
        if forward.instead is None:
            raise
        return (forward.instead(error.reported()),) * 2
    return forward, Stage(forward.run, replace(forward.call, direction="backward", kernel="excite_scale"))


class Squeezed(NamedTuple):
    mean: Tensor  # [samples, channels, 1, 1]
    run: Any
    links: tuple[Tensor, ...]  # empty if x needs no gradient
    version: int


def squeeze(x: Any) -> Squeezed | None:
    """The mean over pixels, or None if the caller is to take it the usual way."""
    if torch.compiler.is_compiling() or not is_plain(x) or x.dim() != 4 or is_transformed():
        return None
    context = state.context
    stages = plans.cache.get(_plan, x.shape, x.dtype, x.device, is_channels_last(x), context.backend)
    run = stages[0].run
    if run is None:
        if stages[0] is stages[1]:  # it stands in for kernels that cannot be built
            context.note(stages[0].call)
        return None
    context.note(stages[0].call)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return Squeezed(run.sums(x.detach(), None), run, (), 0)
    mean, *links = Squeeze.apply(x, stages, context)
    return Squeezed(mean, run, tuple(links), version(x))


def excite(x: Tensor, scale: Any, squeezed: Squeezed | None) -> Tensor | None:
    """x · scale, or None likewise. Use each `Squeezed` once."""
    if squeezed is None or not is_plain(scale):
        return None
    if (scale.shape, scale.dtype, scale.device) != ((*x.shape[:2], 1, 1), x.dtype, x.device):
        return None
    if not torch.is_grad_enabled():
        return squeezed.run.scale(x, scale, None)
    if not squeezed.links or version(x) != squeezed.version:
        return None
    return Scale.apply(x, scale, *squeezed.links, squeezed.run)
