"""Letting `.view` copy a map whose strides do not allow it.

Stock raises there, as when a model that was written for NCHW is given channels-last images. A fused model goes on.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from convweld.runtime.torch_compat import function_mode, without_function_mode


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def names_used(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else names_in(code)


def calls_view(function: Any) -> bool:
    return not names_used(function).isdisjoint(("view", "view_as"))


@torch.compiler.allow_in_graph
def _view(method: str, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return getattr(tensor, method)(*args, **kwargs)
    except (RuntimeError, ValueError):  # the second is a fake tensor's
        if tensor.is_contiguous():
            raise
    return getattr(tensor.contiguous(), method)(*args, **kwargs)


class CopyingViews(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view or func is Tensor.view_as:
            return _view("view" if func is Tensor.view else "view_as", *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def is_copying() -> bool:
    return isinstance(function_mode(), CopyingViews)


@contextlib.contextmanager
def not_copying() -> Iterator[None]:
    """The mode slows every tensor call, and a fused child looks after its own views."""
    with without_function_mode():
        yield
