"""`fuse`, `unfuse`, `explain` and `tune`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import fx, nn

from convweld.fusion import code
from convweld.fusion.classes import is_fused, stock_method
from convweld.fusion.explain import Report, describe
from convweld.fusion.install import install, uninstall
from convweld.fusion.kinds import has_own_kernel, holds_work
from convweld.fusion.program import programs_of, usual_signature
from convweld.fusion.tune import Tuning, tune_fused
from convweld.runtime.errors import InputError

Model = TypeVar("Model", bound=nn.Module)


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def _has_own_forward(module: nn.Module) -> bool:
    """Whether the module's forward is code to trace: not a layer or a wrapper of PyTorch's, and not generated."""
    definer, _ = stock_method(module, "forward") or (nn.Module, None)
    generated = isinstance(module, fx.GraphModule | torch.jit.ScriptModule)
    return not generated and (definer is nn.Sequential or not code.is_torchs(definer))


def _called_directly(module: nn.Module) -> Iterator[nn.Module]:
    """A module's children, and those in its lists and dicts."""
    for child in module.children():
        yield child
        if not _has_own_forward(child):
            yield from _called_directly(child)


def fuse(model: Model, *, channels_last: bool = True) -> Model:
    """Run the model's convolutions, batch norms, adds and activations on convweld's kernels. In place; returns it.

    Modules, parameters, buffers and their strides stay as they are. With `channels_last`, feature maps are
    channels-last inside the model whatever comes in; without it, each keeps the layout that it has in stock PyTorch.
    """
    _check_model(model)
    if not isinstance(channels_last, bool):
        raise InputError(f"channels_last: expected True or False, got {channels_last!r}")
    unfuse(model)
    # A layer keeps its exact type unless nothing above it can take its call over.
    alone: list[nn.Module] = [model] if _has_own_forward(model) else [model, *_called_directly(model)]
    for module in model.modules():
        if _has_own_forward(module) and not has_own_kernel(module) and (holds_work(module) or code.reach(module).views):
            install(module, channels_last)
    for module in filter(is_fused, model.modules()):
        layers = list(filter(has_own_kernel, _called_directly(module)))
        if layers and programs_of(module).find(module, usual_signature(module), channels_last)[0].run is None:
            alone += layers
    for layer in alone:
        if has_own_kernel(layer):
            install(layer, channels_last)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place, leaving nothing behind. Returns the model."""
    _check_model(model)
    for module in model.modules():
        uninstall(module)
    return model


@contextmanager
def _fused_meanwhile(model: nn.Module) -> Iterator[None]:
    _check_model(model)
    if any(map(is_fused, model.modules())):
        yield
        return
    try:
        fuse(model)
        yield
    finally:
        unfuse(model)


def explain(model: nn.Module, *inputs: Any, **keywords: Any) -> Report:
    """A printable report of what fuses and why the rest does not. The model need not be fused, and is left as it is.

    With inputs, the model runs forward and backward once, and the report also names each stage's kernel and each copy
    between layouts.
    """
    with _fused_meanwhile(model):
        return describe(model, inputs, keywords)


def tune(model: nn.Module, *inputs: Any, progress: bool = True, **keywords: Any) -> Tuning:
    """Find the fastest kernel settings for the model's convolutions at these inputs, and store them for later runs.

    Call it as the model is run: in the same mode, and under the same autocast. The model runs forward and backward
    once and is left as it is; it need not be fused. `progress` shows a bar on standard error.
    """
    if not (inputs or keywords):
        raise InputError("inputs: expected the arguments of one call of the model, got none")
    with _fused_meanwhile(model):
        return tune_fused(model, inputs, keywords, progress)
