"""Convolution through PyTorch: in cuDNN or MIOpen, or with them turned off, in its native kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from convweld.ops.common.tensors import FLOATS, autocast_dtype, compute_dtype
from convweld.runtime.torch_compat import set_cudnn_enabled


@contextmanager
def native_kernels() -> Iterator[None]:
    """Keep cuDNN and MIOpen out. PyTorch has only a process-wide switch for this."""
    enabled = torch.backends.cudnn.enabled
    set_cudnn_enabled(False)
    try:
        yield
    finally:
        set_cudnn_enabled(enabled)


def might_hang(x: Tensor) -> bool:
    """Whether a depthwise convolution of this input would run in float16 on a CPU. With AVX512-FP16, oneDNN's code
    generator never returns for some filters."""
    return x.device.type == "cpu" and compute_dtype(x.dtype, autocast_dtype("cpu")) == torch.float16


def might_overrun(weight: Tensor) -> bool:
    """Whether these are 1×1 filters on a CPU, with fewer channels than a vector holds. With a stride and a
    channels-last map, oneDNN then writes past its workspace while it takes their gradient."""
    on_onednn = weight.device.type == "cpu" and weight.dtype in FLOATS
    return on_onednn and set(weight.shape[2:]) == {1} and weight.shape[1] < 16


def in_float32(function: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
    """What a float16 function gives, by way of float32, in backward too."""
    wide = [None if operand is None else operand.half().float() for operand in operands]
    if not torch.is_autocast_enabled("cpu"):
        return function(*wide).half()
    with torch.autocast("cpu", enabled=False):
        return function(*wide).half()
