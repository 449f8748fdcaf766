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
    value = example(node) if isinstance(node, fx.Node) and not node.meta.get("opaque") else None
    return is_traced(value) and value.dim() == 4 and value.is_floating_point() and value.layout is torch.strided  # type: ignore[union-attr]
