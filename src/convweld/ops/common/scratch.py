"""Operands for tuning, and their results in a form that can be compared."""

import torch
from torch import Tensor

from convweld.ops.common.tensors import Shape, empty_nhwc


class Scratch:
    """Makes the same random tensors each time, and leaves the user's random numbers alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def _filled(self, tensor: Tensor, mean: float, deviation: float) -> Tensor:
        return tensor.normal_(mean, deviation, generator=self._generator) if self._generator else tensor

    def map(self, shape: Shape, dtype: torch.dtype, mean: float = 0.0, deviation: float = 1.0) -> Tensor:
        return self._filled(empty_nhwc(shape, dtype, self._device), mean, deviation)

    def table(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._filled(torch.empty(shape, dtype=dtype, device=self._device), 0.0, 1.0)


def with_merged_moments(y: Tensor, moments: Tensor | None = None) -> list[Tensor | None]:
    """Candidates split the moments into different numbers of parts."""
    if moments is None or not moments.is_floating_point():
        return [y, moments]
    counts, means, m2 = moments.double().unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count
    return [y, count, mean, (m2 + counts * (means - mean).square()).sum(0)]


def rounding(dtype: torch.dtype, tf32: bool = False) -> float:
    """How far two right kernels may differ: a rounding in 16 bits, and in float32 a long sum's drift."""
    return torch.finfo(dtype).eps if dtype.itemsize == 2 else 2e-3 if tf32 else 5e-5
