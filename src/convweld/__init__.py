"""Faster ConvNet training in PyTorch: `convweld.fuse(model)`."""

from convweld import nn
from convweld.runtime.context import backend, record

__version__ = "0.1.0"
__all__ = ["backend", "nn", "record"]
