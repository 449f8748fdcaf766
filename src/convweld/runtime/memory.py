"""Buffers as data: their forms, their allocation, and small ones packed into one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convweld.runtime.torch_compat import empty_strided_cuda

_GRANULE = 512  # bytes, as in PyTorch's allocator


class Form(NamedTuple):
    """All that a kernel needs to know of a tensor. Sizes may be symbolic until a plan is built."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize


def form_of(tensor: Tensor) -> Form:
    return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def table_form(*shape: Any, dtype: torch.dtype = torch.float32) -> Form:
    """Row-major."""
    return Form(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)


def map_form(shape: Sequence[Any], dtype: torch.dtype, pitch: int = 0) -> Form:
    """Channels-last, at any rank. With a pitch, the map is a channel slice of one that has that many channels."""
    batch, channels, *sides = shape
    between_samples, *between_pixels, _ = table_form(batch, *sides, pitch or channels).strides
    return Form(tuple(shape), (between_samples, 1, *between_pixels), dtype)


def has_strides(form: Form, strides: Sequence[Any]) -> bool:
    """Whether those strides address the same elements. Along an axis of one element any stride does."""
    return all(ours == theirs or size == 1 for size, ours, theirs in zip(*form[:2], strides, strict=True))


def allocate(form: Form, device: torch.device) -> Tensor:
    return torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device=device)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """`allocator(device)(*form)` is a new tensor on the current GPU, in a third of `allocate`'s time."""
    fast = empty_strided_cuda if device.type == "cuda" else None
    return fast or (lambda *form: allocate(Form(*form), device))


def rounded_up(nbytes: int) -> int:
    """The room for one of several buffers in an allocation, so that each is aligned as if it were by itself."""
    return -(-nbytes // _GRANULE) * _GRANULE


class Lifetime(NamedTuple):
    first: int  # the steps that first and last use the buffer
    last: int
    nbytes: int


def pack(lifetimes: Mapping[str, Lifetime]) -> tuple[dict[str, int], int]:
    """Each buffer's offset in one allocation, and its size. Buffers that are never alive together share bytes."""
    offsets: dict[str, int] = {}
    alive: list[tuple[int, int, int]] = []  # first byte, end, last step
    total = 0
    for name, (first, last, nbytes) in sorted(lifetimes.items(), key=lambda item: item[1].first):
        alive = sorted(span for span in alive if span[2] >= first)
        size, offset = rounded_up(nbytes), 0
        for start, end, _ in alive:
            if offset + size <= start:
                break
            offset = end
        offsets[name], total = offset, max(total, offset + size)
        alive.append((offset, offset + size, last))
    return offsets, total
