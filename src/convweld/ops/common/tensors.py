"""Bringing tensors into the form that kernels expect."""

from typing import Any

import torch
from torch import Tensor

from convweld.runtime.torch_compat import TRACED_TENSORS, is_batched, is_transformed

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
CHANNELS_LAST = torch.channels_last
Pair = tuple[int, int]
Shape = tuple[int, int, int, int]

_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(tensor: object) -> bool:
    """Whether this is a tensor with memory of its own: no subclass (DTensor, FakeTensor) and no proxy."""
    return type(tensor) in _PLAIN


def is_traced(tensor: object) -> bool:
    """Whether this stands for a plain tensor while a compiler traces."""
    return type(tensor) in TRACED_TENSORS


def has_no_memory(gradient: Tensor) -> bool:
    """Whether a gradient is a subclass, or one of many that vmap sends at once. Only standard operators take it."""
    return not is_plain(gradient) or is_transformed() or is_batched(gradient)


def dense(tensor: Tensor, dtype: torch.dtype, memory_format: torch.memory_format) -> Tensor:
    """The tensor in `dtype`, dense in the format and aligned to 16 bytes: itself if it is, and else one copy."""
    if tensor.dtype is dtype and tensor.is_contiguous(memory_format=memory_format) and not tensor.data_ptr() & 15:
        return tensor
    return tensor.to(dtype, memory_format=memory_format, copy=True)


def nhwc(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return dense(tensor, dtype, CHANNELS_LAST)


def empty_nhwc(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device, memory_format=CHANNELS_LAST)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether a tensor is a feature map with channels innermost, as opposed to NCHW or to both at once."""
    if tensor.dim() != 4 or tensor.is_contiguous():
        return False
    (_, channels, height, width), (_, between_channels, down, across) = tensor.shape, tensor.stride()
    return channels > 1 and (between_channels < across if width > 1 else height > 1 and between_channels < down)


def widened(*tensors: Any) -> tuple[Any, ...]:
    """In float32, as autocast has a norm's operands on a GPU. None stays None."""
    return tuple(None if tensor is None else tensor.float() for tensor in tensors)


def compute_dtype(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """The dtype in which a convolution takes an operand: autocast lowers every float but float64."""
    return autocast if autocast is not None and dtype in FLOATS else dtype


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None
