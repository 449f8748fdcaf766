"""Calls that stand for a whole layer in a graph that Dynamo captures, so that it need not trace the layer's forward.

Each is right as it is, in plain PyTorch. convweld's back end finds them and puts its kernels in their places.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convweld.graph import checks, reference
from convweld.ops.common.tensors import autocast_dtype, is_traced
from convweld.ops.conv.problem import Window
from convweld.ops.layer_norm import reference as layer_norm_reference
from convweld.ops.layer_norm.problem import LayerNorm
from convweld.ops.norm import reference as norm_reference
from convweld.ops.norm.problem import NormSettings
from convweld.runtime.memory import form_of
from convweld.runtime.torch_compat import suggest_memory_format

NORM_ROLES = ("weight", "bias", "running_mean", "running_var", "counter")


class _Tracing(threading.local):
    def __init__(self) -> None:
        self.is_ours = False  # Dynamo is at work for `fuse`, and not for the user's own torch.compile


tracing = _Tracing()
# Called when another compiler's trace meets a marker. `fusion` adds the function that lowers that compiler's graph.
on_foreign_trace: list[Callable[[], None]] = []


@torch.compiler.assume_constant_result
def is_our_trace() -> bool:
    return tracing.is_ours


def _announce(x: Tensor) -> None:
    if is_traced(x) and not tracing.is_ours:
        for listener in on_foreign_trace:
            listener()


def check_convolution(window: Window, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if x.dim() == weight.dim():
        given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
        checks.conv_output(
            "x", window, {role: form_of(each) for role, each in given.items()}, autocast_dtype(x.device.type)
        )


@torch.compiler.allow_in_graph
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, window: tuple[Any, ...], channels_last: bool) -> Tensor:
    _announce(x)
    check_convolution(Window(*window), x, weight, bias)
    return reference.convolve(Window(*window), x, weight, bias)


@torch.compiler.allow_in_graph
def norm(
    x: Tensor, tensors: tuple[Any, ...], momentum: Any, eps: Any, settings: tuple[Any, ...], channels_last: bool
) -> Tensor:
    """`tensors` has one entry for each of NORM_ROLES."""
    _announce(x)
    given, kind = {"x": x} | dict(zip(NORM_ROLES, tensors, strict=True)), NormSettings(*settings)
    forms = {role: form_of(each) for role, each in given.items() if each is not None}
    dtype = checks.norm_dtype("x", kind, forms, 1 if kind.group is None else 2)
    if not (tracing.is_ours and is_traced(x)):
        return norm_reference.norm(kind, momentum=float(momentum), eps=float(eps), **given)
    # Only the result's form counts here. The reference would take long to trace, and would fix the momentum.
    layout = torch.preserve_format if kind.promotes else suggest_memory_format(x)
    out = torch.empty_like(x, dtype=dtype, memory_format=layout)
    trains = any(each is not None and each.requires_grad for each in given.values())
    return out.requires_grad_().clone() if trains else out


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, widens: bool) -> Tensor:
    """Over a map's channels. Lowering makes this one, and not Dynamo."""
    return layer_norm_reference.layer_norm(LayerNorm(widens), x, eps, weight, bias)


def shift(x: Tensor, bias: Tensor) -> Tensor:
    """A convolution's bias by itself. Lowering makes this one, and not Dynamo."""
    return reference.shift(None, x, bias)


@torch.compiler.allow_in_graph
def softmax(x: Tensor, dim: int, log: bool) -> Tensor:
    return torch.log_softmax(x, dim) if log else torch.softmax(x, dim)
