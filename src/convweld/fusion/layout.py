"""Keeping channels-last maps from breaking code that was written for NCHW."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only

from convweld.fusion.scope import scope
from convweld.ops.common.tensors import CHANNELS_LAST, is_channels_last

_VIEWS = (Tensor.view, Tensor.view_as, torch.view_as_complex)


def to_channels_last(x: Any) -> Any:
    return x.contiguous(memory_format=CHANNELS_LAST) if isinstance(x, Tensor) and x.dim() == 4 else x


def _copied(tensor: Tensor, why: str) -> Tensor:
    if scope.observer:
        scope.observer.copied(tensor, why)
    return tensor.contiguous()


def _rescued(view: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # which cannot try and catch, and which drops a copy that nothing needs
        return view(tensor.contiguous(), *args, **kwargs)
    try:
        return view(tensor, *args, **kwargs)
    except RuntimeError:
        if not isinstance(tensor, Tensor) or tensor.is_contiguous():
            raise
    return view(_copied(tensor, f"for .{view.__name__}"), *args, **kwargs)


def view(owner: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """`owner.method(…)`, through a copy if the owner's strides do not allow that view."""
    if not isinstance(owner, Tensor):
        return getattr(owner, method)(*args, **kwargs)
    return _rescued(getattr(Tensor, method), owner, *args, **kwargs)


class RescueViews(TorchFunctionMode):
    """The same for code that runs untraced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (functools.partial(_rescued, func) if func in _VIEWS and args else func)(*args, **(kwargs or {}))


def invoke_rescuing_views(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    with RescueViews():
        return callee(*args, **kwargs)


def is_rescuing() -> bool:
    return torch._C._is_torch_function_mode_enabled() and isinstance(_get_current_function_mode(), RescueViews)


@contextlib.contextmanager
def not_rescuing() -> Iterator[None]:
    """The mode slows every tensor call, and a fused forward looks after its own views."""
    with _pop_mode_temporarily():
        yield


def _is_permuted(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not value.is_contiguous()
        and all(value.stride())
    )


def restore(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Outputs that are contiguous, as stock's are unless an input or the weights are channels-last."""
    if not any(map(_is_permuted, (outputs,) if isinstance(outputs, Tensor) else tree_leaves(outputs))):
        return outputs
    if any(isinstance(given, Tensor) and is_channels_last(given) for given in tree_leaves(inputs)):
        return outputs
    windows = (weight for weight in module.parameters() if weight.dim() == 4 and min(weight.shape[1:3]) > 1)
    if (weight := next(windows, None)) is not None and is_channels_last(weight):
        return outputs
    return tree_map_only(Tensor, lambda out: _copied(out, "at the output") if _is_permuted(out) else out, outputs)
