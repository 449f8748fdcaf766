"""A drop-in replacement for torch.nn.functional.cross_entropy."""

import functools
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from convweld.ops.common.tensors import autocast_dtype, is_plain
from convweld.ops.softmax.cross_entropy import autograd
from convweld.ops.softmax.cross_entropy.problem import OP, REDUCTIONS, Settings
from convweld.ops.softmax.problem import DTYPES
from convweld.runtime.context import Call, state
from convweld.runtime.errors import InputError
from convweld.runtime.torch_compat import (
    dispatch_modes,
    has_storage,
    has_tangents,
    is_transformed,
    is_transformed_while_compiling,
)

_LABEL_DTYPES = (torch.int64, torch.uint8)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits [N, C, …] or [C] against labels [N, …], or against probabilities of the logits' shape.

    A label that is neither a class nor `ignore_index` makes its row's loss and gradient NaN.
    """
    ignore_index, smoothing = _checked_settings(ignore_index, reduction, label_smoothing)
    tensors = {"input": input, "target": target} | ({} if weight is None else {"weight": weight})
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) or torch.overrides.is_tensor_like(tensor)):
            raise InputError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    context = state.context
    if (reason := _why_standard(*tensors.values())) or context.backend == "vendor":
        loss = F.cross_entropy(
            input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
        )
        if not is_compiling():
            names = ("reference", "standard", reason) if reason else ("vendor", "native", "")
            context.note(Call(OP, "forward", *names))
        return loss
    _check_tensors(input, target, weight, ignore_index)
    settings = Settings(ignore_index, reduction, smoothing, _loss_dtype(input, target, weight))
    logits = input.double() if settings.dtype is torch.float64 else input
    if is_one_row := logits.dim() == 1:
        logits, target = logits[None], target[None] if target.is_floating_point() else target.reshape(1)
    if not target.is_floating_point():
        target = target.contiguous()
    if is_compiling():
        loss = autograd.forward_op(logits, target, weight, *settings, context.backend)[0]
    elif logits.requires_grad and torch.is_grad_enabled():
        loss = autograd.Loss.apply(logits, target, weight, settings, context)
    else:
        loss = autograd.run_forward(logits, target, weight, settings, False, context)[0]
    return loss.reshape(()) if is_one_row else loss


def _checked_settings(ignore_index: Any, reduction: Any, smoothing: Any) -> tuple[int, float]:
    if reduction not in REDUCTIONS:
        raise InputError(f"reduction: expected one of {', '.join(REDUCTIONS)}, got {reduction!r}")
    if not isinstance(smoothing, (Real, Tensor)) or not 0 <= float(smoothing) <= 1:
        raise InputError(f"label_smoothing: expected a number from 0 to 1, got {smoothing!r}")
    if not isinstance(ignore_index, (Integral, Tensor)) or not -(2**63) <= int(ignore_index) < 2**63:
        raise InputError(f"ignore_index: expected a 64-bit int, got {ignore_index!r}")
    return int(ignore_index), float(smoothing)


def _why_standard(logits: Tensor, *others: Tensor) -> str:
    compiling = is_compiling()
    transformed = (
        is_transformed_while_compiling() or has_tangents() if compiling else is_transformed() or dispatch_modes()
    )
    tensors = (logits, *others)
    if transformed or not all(
        is_plain(each) and each.layout is torch.strided and not each.is_nested for each in tensors
    ):
        return "this tensor or mode needs standard operators"
    if logits.numel() == 0 or not (compiling or all(has_storage(each) and not each.is_neg() for each in tensors)):
        return "a tensor has no values in memory"
    if torch.is_grad_enabled() and any(each.requires_grad for each in others):
        return "the target or the weights need a gradient"
    return ""


def _check_tensors(logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> None:
    if logits.dtype not in DTYPES:
        raise InputError(f"input: expected float16, bfloat16, float32 or float64, got {logits.dtype}")
    if logits.dim() == 0:
        raise InputError("input: expected an axis of classes, got a single number")
    shape, classes = tuple(logits.shape), logits.shape[min(logits.dim() - 1, 1)]
    rows = (shape[0], *shape[2:]) if logits.dim() > 1 else (1,) * min(target.dim(), 1)
    if target.dtype in DTYPES:
        if tuple(target.shape) != shape:
            raise InputError(f"target: expected probabilities of shape {shape} or int64 labels, {_got(target)}")
        if ignore_index >= 0:
            raise InputError(f"ignore_index: probabilities have no label to ignore, got {ignore_index}")
    elif target.dtype not in _LABEL_DTYPES or tuple(target.shape) != rows:
        raise InputError(f"target: expected int64 or uint8 labels of shape {rows} or probabilities, {_got(target)}")
    if weight is not None and (weight.dtype not in DTYPES or tuple(weight.shape) != (classes,)):
        raise InputError(f"weight: expected a float for each of the {classes} classes, {_got(weight)}")
    for name, tensor in ("target", target), ("weight", weight):
        if tensor is not None and tensor.device != logits.device:
            raise InputError(f"{name}: expected it on {logits.device}, like the input, got {tensor.device}")


def _got(tensor: Tensor) -> str:
    return f"got {tensor.dtype} of shape {tuple(tensor.shape)}"


def _loss_dtype(logits: Tensor, target: Tensor, weight: Tensor | None) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in (logits, target, weight) if tensor is not None and tensor.is_floating_point()]
    if autocast_dtype(logits.device.type) is not None:
        dtypes.append(torch.float32)
    return functools.reduce(torch.promote_types, dtypes)
