"""From a layer's weight to that of its phases, and back for the gradient: forward(x) -> out, gradient(x) -> out.

A transposed convolution's weight is [channels, filters, phases…], and only changes its order.

After upsampling, the taps that meet one pixel are added up. Along an axis, taps w0, w1, w2 give the sums
(w0, w0 + w1, w1 + w2, w2) of neighbours. Phase 0 takes the second and fourth of them, and phase 1 the first and third.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from convweld.ops.phases.problem import AFTER_UPSAMPLING, WeightsProblem
from convweld.runtime.registry import Kernel, registry
from convweld.runtime.steps import Plan, Step

OP = "phases"


def _as_transposed(phased: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view of [phases · filters, channels, 1…] with a transposed convolution's shape."""
    channels, filters, *factors = shape
    return phased.view(*factors, filters, channels).movedim((-1, -2), (0, 1))


def _from_transposed(out: Tensor, weight: Tensor) -> None:
    _as_transposed(out, weight.shape).copy_(weight)


def _to_transposed(out: Tensor, gradient: Tensor) -> None:
    out.copy_(_as_transposed(gradient, out.shape))


def _by_tap_and_phase(phased: Tensor) -> Tensor:
    """A view of [4 · filters, channels, 2, 2] as [filters, channels, tap, phase, tap, phase]."""
    return phased.unflatten(0, (2, 2, -1)).permute(2, 3, 4, 0, 5, 1)


def _add_taps(out: Tensor, weight: Tensor) -> None:
    sums = F.avg_pool2d(weight, 2, 1, 1, divisor_override=1)
    _by_tap_and_phase(out).copy_(sums.unflatten(3, (2, 2)).unflatten(2, (2, 2)).flip(3, 5))


def _share_among_taps(out: Tensor, gradient: Tensor) -> None:
    sums = _by_tap_and_phase(gradient).to(out.dtype).flip(3, 5).reshape(*out.shape[:2], 4, 4)
    out.copy_(F.avg_pool2d(sums, 2, 1, divisor_override=1))


def _plan(problem: WeightsProblem, function: Callable[[Tensor, Tensor], None]) -> Plan:
    return Plan("phase_weights", ("x",), ("out",), {"out": problem.target}, (Step(function, ("out", "x")),))


def forward(problem: WeightsProblem) -> Plan:
    return _plan(problem, _add_taps if problem.phases == AFTER_UPSAMPLING else _from_transposed)


def gradient(problem: WeightsProblem) -> Plan:
    return _plan(problem, _share_among_taps if problem.phases == AFTER_UPSAMPLING else _to_transposed)


registry.register(Kernel(OP, "forward", "reference", "phase_weights", forward))
registry.register(Kernel(OP, "gradient", "reference", "phase_weights", gradient))
