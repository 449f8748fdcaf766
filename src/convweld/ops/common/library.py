"""Convolution through PyTorch: in cuDNN or MIOpen, or with them turned off, in its native kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def native_kernels() -> Iterator[None]:
    """Keep cuDNN and MIOpen out. PyTorch has only a process-wide switch for this."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


def tf32_allowed() -> bool:
    """PyTorch's switch for float32 convolutions, whichever of its two interfaces set it."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"
