"""What every reader of a captured call shares."""

from typing import Any, NamedTuple

import torch
from torch import fx

from convweld.fusion.dynamo import example
from convweld.ops.common.tensors import is_traced


class Reading(NamedTuple):
    op: str
    settings: Any
    operands: dict[str, Any]  # by role
    in_place: bool = False


def fixed(setting: Any) -> Any:
    """A setting as plain values. One that Dynamo took to vary is fixed here, with a guard."""
    if isinstance(setting, tuple | list):
        return tuple(map(fixed, setting))
    value = example(setting)
    return int(value) if isinstance(value, torch.SymInt) else value


def is_map(node: Any) -> bool:
    """Of one, two or three dimensions."""
    value = example(node) if isinstance(node, fx.Node) and not node.meta.get("opaque") else None
    return is_traced(value) and 3 <= value.dim() <= 5 and value.is_floating_point() and value.layout is torch.strided  # type: ignore[union-attr]


def is_plane(node: Any) -> bool:
    return is_map(node) and example(node).dim() == 4


def is_float_beside(node: Any, x: Any) -> bool:
    """Whether it is a plain tensor of floats on that map's device."""
    value = example(node)
    is_plain = is_traced(value) and not node.meta.get("opaque")
    return is_plain and value.is_floating_point() and value.device == example(x).device


def is_vector(node: Any, x: Any) -> bool:
    """Whether it has one float for each channel of that map."""
    return is_float_beside(node, x) and example(node).shape == example(x).shape[1:2]


def is_one_pixel(sides: Any) -> bool:
    return all(type(side) is int and side == 1 for side in sides)
