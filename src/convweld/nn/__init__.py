"""Modules built on convweld's kernels."""

from convweld.nn.resnet_unit import ResNetUnit

__all__ = ["ResNetUnit"]
