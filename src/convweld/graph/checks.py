"""Each value's shape and dtype, an InputError for what stock would refuse, and why our kernels may refuse more."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from convweld.graph.nodes import SCALAR_ROLES, Graph, Node
from convweld.graph.problem import GraphProblem
from convweld.ops.common.sizes import output_sides
from convweld.ops.common.tensors import FLOATS, compute_dtype
from convweld.ops.conv.problem import Window
from convweld.ops.norm.problem import NormSettings
from convweld.runtime.errors import InputError
from convweld.runtime.memory import Form, map_form

Forms = Mapping[str, Form]  # by role
_NORM_VECTORS = ("weight", "bias", "running_mean", "running_var")


def conv_output(name: str, window: Window, given: Forms, autocast: torch.dtype | None) -> Form:
    """`name` is what an error calls the input."""
    x, weight, bias = given["x"], given["weight"], given.get("bias")
    if len(weight.shape) not in (2, len(x.shape)) or x.shape[1] != weight.shape[1] * window.groups:
        expected = f"{weight.shape[1] * window.groups} channels for a weight of shape {weight.shape}"
        raise InputError(f"{name}: expected {expected}, got shape {x.shape}")
    dtype = compute_dtype(weight.dtype, autocast)
    if compute_dtype(x.dtype, autocast) != dtype:
        raise InputError(f"{name}: expected dtype {weight.dtype}, as the weight has, got {x.dtype}")
    if bias and (bias.shape != weight.shape[:1] or compute_dtype(bias.dtype, autocast) != dtype):
        got = f"{bias.shape} in {bias.dtype}"
        raise InputError(f"convolution bias: expected shape ({weight.shape[0]},) in {weight.dtype}, got {got}")
    if len(weight.shape) == 2:
        return map_form((x.shape[0], weight.shape[0], *x.shape[2:]), dtype)
    padding = window.sides(x.shape[2:], weight.shape[2:])
    if min(*window.stride, *window.dilation) < 1 or (window.padding != "same" and min(map(min, padding)) < 0):
        raise InputError(f"convolution: expected a positive stride and dilation and no negative padding, got {window}")
    sides = output_sides(x.shape[2:], weight.shape[2:], window.stride, padding, window.dilation)
    if any(side < 1 for side in (*sides, *x.shape[2:])):
        raise InputError(f"{name}: shape {x.shape} is too small for a {'×'.join(map(str, weight.shape[2:]))} kernel")
    return map_form((x.shape[0], weight.shape[0], *sides), dtype)


def norm_dtype(name: str, settings: NormSettings, given: Forms, ranks: int) -> torch.dtype:
    x = given["x"]
    if settings.spans in ("group", "instance"):  # these are read only from calls that PyTorch has checked
        return torch.float32 if settings.widens and not settings.narrows_again else x.dtype
    if not x.dtype.is_floating_point:
        raise InputError(f"{name}: expected a floating-point dtype, got {x.dtype}")
    for role, vector in ((role, given[role]) for role in _NORM_VECTORS if role in given):
        if vector.shape != (x.shape[1],):
            raise InputError(
                f"{name}: the norm's {role} has shape {vector.shape}, but it is given {x.shape[1]} channels"
            )
        if not settings.promotes and vector.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
            raise InputError(f"{name}: expected dtype {vector.dtype}, as the norm's {role} has, got {x.dtype}")
    if settings.batch_statistics and ranks == 1 and x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise InputError(f"{name}: Expected more than 1 value per channel when training, got input size {x.shape}")
    if not (settings.batch_statistics or settings.spans == "scale") and not (
        "running_mean" in given and "running_var" in given
    ):
        raise InputError("norm: expected both running_mean and running_var in evaluation mode")
    return torch.promote_types(x.dtype, given["weight"].dtype) if settings.promotes else x.dtype


def eps(graph: Graph, scalars: Sequence[float]) -> None:
    """Whether an eps of zero is refused depends on PyTorch's release, so PyTorch is asked."""
    given = dict(zip(graph.scalars, scalars, strict=True))
    for node in graph.nodes:
        is_batch_norm = node.op == "norm" and node.settings.spans == "batch" and not node.settings.promotes
        if is_batch_norm and (value := given[node.inputs["eps"]]) <= 0:
            x = torch.ones(2, 1, device="cpu")
            try:
                F.batch_norm(x, x[0].clone(), x[1].clone(), training=node.settings.batch_statistics, eps=value)
            except ValueError as error:
                raise InputError(str(error)) from None


def _enlarged(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    """It is read only from calls that PyTorch has checked."""
    (batch, _, *sides), weight = given["x"].shape, given["weight"]
    shape = (batch, weight.shape[1], *map(operator.mul, sides, node.settings.factors))
    return map_form(shape, compute_dtype(weight.dtype, problem.modes.autocast))


def _norm(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    return map_form(given["x"].shape, norm_dtype(name, node.settings, given, problem.ranks(node.settings.group)))


def _layer_norm(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    return map_form(given["x"].shape, torch.float32 if node.settings.widens else given["x"].dtype)


def _like_its_input(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    return map_form(given["x"].shape, given["x"].dtype)


def _pooled(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    x = given["x"]
    if any(side < 1 for side in node.settings.output(x.shape)[2:]):
        raise InputError(f"{name}: a map of shape {x.shape} is too small for {node.settings}")
    return map_form(node.settings.output(x.shape), x.dtype)


def _interpolated(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    x = given["x"]
    shape = (*x.shape[:2], *given["like"].shape[2:]) if "like" in given else node.settings.output(x.shape)
    if any(side < 1 for side in (*x.shape[2:], *shape[2:])):
        raise InputError(f"{name}: cannot resize a map of shape {x.shape} to {shape}")
    return map_form(shape, torch.float32 if node.settings.widens else x.dtype)


def _concatenated(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    shapes = [form.shape for form in given.values()]
    batch, _, *sides = shapes[0]
    if any(shape[0] != batch or list(shape[2:]) != sides for shape in shapes):
        raise InputError(f"{name}: Sizes of tensors must match except in dimension 1, got {shapes}")
    dtype = reduce(torch.promote_types, (form.dtype for form in given.values()))
    return map_form((batch, sum(shape[1] for shape in shapes), *sides), dtype)


def _sliced(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    (batch, _, *sides), _, dtype = given["x"]
    return map_form((batch, node.settings.end - node.settings.first, *sides), dtype)


def _paired(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    x, other = given.values()
    if len(x.shape) != len(other.shape) or any(
        ours != theirs and 1 not in (ours, theirs) for ours, theirs in zip(x.shape, other.shape, strict=True)
    ):
        raise InputError(f"z: expected it to give the output's shape {x.shape}, got {other.shape}")
    shape = [theirs if ours == 1 else ours for ours, theirs in zip(x.shape, other.shape, strict=True)]
    keeps_dtype = node.op == "add" and node.settings.keeps_dtype
    return map_form(shape, x.dtype if keeps_dtype else torch.promote_types(x.dtype, other.dtype))


def _mean(name: str, node: Node, given: Forms, problem: GraphProblem) -> Form:
    shape, _, dtype = given["x"]
    return map_form((*shape[:2], *(1 for _ in shape[2:])), dtype)


_OUTPUTS: dict[str, Callable[[str, Node, Forms, GraphProblem], Form]] = {
    "conv": lambda name, node, given, problem: conv_output(name, node.settings, given, problem.modes.autocast),
    "transposed": _enlarged,
    "norm": _norm,
    "layer_norm": _layer_norm,
    "shift": _like_its_input,
    "activation": _like_its_input,
    "add": _paired,
    "scale": _paired,
    "multiply": _paired,
    "max_pool": _pooled,
    "avg_pool": _pooled,
    "interpolate": _interpolated,
    "cat": _concatenated,
    "slice": _sliced,
    "mean": _mean,
}


def _tensors(node: Node) -> dict[str, str]:
    return {role: value for role, value in node.inputs.items() if role not in SCALAR_ROLES}


def infer(problem: GraphProblem) -> dict[str, Form]:
    """The form of every value of a graph of primitives. Those that it computes are channels-last."""
    given, first = problem.given, problem.graph.inputs[0]
    for value, each in given.items():
        if each.device != problem.device and value in problem.graph.batched:
            raise InputError(f"{value}: expected a tensor on {problem.device}, as {first} is, got {each.device}")
        if each.device != problem.device and each.form.shape != ():
            raise InputError(f"{first}: expected a tensor on {each.device}, as the weights are, got {problem.device}")
    forms, origins = {value: each.form for value, each in given.items()}, dict[str, Any]()
    for node in problem.graph.nodes:
        origins[node.output] = origin = origins.get(node.inputs["x"], node.inputs["x"])
        operands = {role: forms[value] for role, value in _tensors(node).items()}
        forms[node.output] = _OUTPUTS[node.op](origin, node, operands, problem)
    return forms


def _refusal(node: Node, given: Forms) -> str | None:
    if node.op == "add" and given["x"].shape != given["z"].shape and not node.settings.by_channel:
        return "the add broadcasts"
    if node.op == "cat" and any(form.shape[1] == 0 for form in given.values()):
        return "a part has no channels"
    if node.op != "norm" and (others := {given[role].dtype for role in given if role[0] in "xz"}.difference(FLOATS)):
        return f"no kernel for {others.pop()}"
    if node.op == "scale":
        samples, each = given["x"].shape[0], given["x"].shape[1] if node.settings.by_channel else 1
        if (*given["scale"].shape[:2], given["scale"].strides[0]) != (samples, each, each):
            return "the scale is not one number a sample"
    if any(len(form.shape) == 1 and form.shape[0] > 1 and form.strides != (1,) for form in given.values()):
        return "a per-channel vector is strided"
    if node.op == "norm" and ("running_mean" in given) != ("running_var" in given):
        return "the norm has one running statistic without the other"
    return None


def refusal(problem: GraphProblem, forms: Mapping[str, Form]) -> str | None:
    """Why no schedule can be made, whatever the kernels."""
    if not all(each.is_plain for each in problem.inputs):
        return "a tensor is of a subclass"
    if any(each.device != problem.device for each in problem.inputs):
        return "a tensor is on another device"
    reasons = (
        _refusal(node, {role: forms[value] for role, value in _tensors(node).items()}) for node in problem.graph.nodes
    )
    return next(filter(None, reasons), None)
