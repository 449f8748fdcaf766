"""A chain in plain PyTorch, differentiated by autograd: the specification."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.ops.batch_norm.reference import activate, batch_norm
from convweld.ops.gate.reference import gated
from convweld.ops.unit.chain import Layer, Pattern

# Told the op and the output of each convolution and norm.
Watcher = Callable[[str, Tensor], None]


def _layer(layer: Layer, x: Tensor, watch: Watcher | None) -> Tensor:
    if layer.weight is not None and layer.window is not None:
        (top, bottom), (left, right) = layer.window.sides(x.shape[2:], layer.weight.shape[2:])
        if top != bottom or left != right:
            x = F.pad(x, (0, right - left, 0, bottom - top))
        stride, _, dilation, groups = layer.window
        x = F.conv2d(x, layer.weight, layer.bias, stride, (top, left), dilation, groups)
        if watch:
            watch("depthwise" if groups > 1 and layer.weight.shape[1] == 1 else "conv", x)
    x = batch_norm(x, layer.norm)
    if watch:
        watch("batch_norm", x)
    return x


def run(
    pattern: Pattern,
    layers: Sequence[Layer],
    x: Tensor,
    z: Any,
    sample_scale: Tensor | None,
    watch: Watcher | None = None,
) -> Tensor:
    out, last = x, len(pattern.acts) - 1
    for index, act in enumerate(pattern.acts):
        if index == last and pattern.shortcut:
            z = _layer(layers[-1], z, watch)
        out = activate(_layer(layers[index], out, watch), act)
        if (gate := layers[index].gate) is not None:
            out = gated(out, gate)
    if pattern.pool is not None:
        return F.max_pool2d(out, *pattern.pool)
    if sample_scale is not None:
        out = out * sample_scale.to(out.dtype)
    if z is None:
        return out
    total = torch.add(out, z)
    return activate(total.to(out.dtype) if pattern.adds_in_place else total, pattern.after)
