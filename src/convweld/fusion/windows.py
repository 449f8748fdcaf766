"""Reading pools and upsampling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from convweld.fusion import calls, dynamo
from convweld.fusion.dynamo import example
from convweld.fusion.readings import Reading, is_map
from convweld.nn._layers import per_axis
from convweld.ops.pool.problem import MaxPool
from convweld.ops.resample.problem import MODES, AdaptivePool, AveragePool, Resize

_WINDOW = {"kernel_size": 0, "stride": None, "padding": 0}
_MAX_POOL = _WINDOW | {"dilation": 1, "ceil_mode": False, "return_indices": False}
_AVG_POOL = _WINDOW | {"ceil_mode": False, "count_include_pad": True, "divisor_override": None}
_INTERPOLATE = {
    "size": None,
    "scale_factor": None,
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
    "antialias": False,
}


def _axes(node: fx.Node) -> int:
    return example(node.args[0]).dim() - 2


def _constants(node: fx.Node, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """A pool's settings, if none of them varies and it keeps its input's dtype. Its input must be a batch: to
    `max_pool3d`, a tensor of rank 4 is a single volume."""
    is_batch = (calls.name_of(node) or "").endswith(f"pool{_axes(node)}d")
    is_plain = len(node.all_input_nodes) == 1 and example(node).dtype == example(node.args[0]).dtype
    return calls.bound(node, parameters) if is_batch and is_plain else None


def _window(given: dict[str, Any], axes: int) -> tuple[Any, Any, Any]:
    size = given["kernel_size"]
    return per_axis(size, axes), per_axis(given["stride"] or size, axes), per_axis(given["padding"], axes)


def max_pool(node: fx.Node) -> Reading | None:
    given = _constants(node, _MAX_POOL)
    if given is None or given["return_indices"] or set(per_axis(given["dilation"], _axes(node))) != {1}:
        return None
    return Reading("max_pool", MaxPool(*_window(given, _axes(node)), bool(given["ceil_mode"])), {"x": node.args[0]})


def avg_pool(node: fx.Node) -> Reading | None:
    given = _constants(node, _AVG_POOL)
    if given is None or given["divisor_override"] is not None:
        return None
    settings = AveragePool(*_window(given, _axes(node)), bool(given["ceil_mode"]), bool(given["count_include_pad"]))
    return Reading("avg_pool", settings, {"x": node.args[0]})


def adaptive_pool(node: fx.Node) -> Reading | None:
    given = _constants(node, {"output_size": 0})
    if given is None:
        return None
    return Reading("avg_pool", AdaptivePool(per_axis(given["output_size"], _axes(node))), {"x": node.args[0]})


def _empty_map(sides: Sequence[int], device: torch.device) -> Tensor:
    return torch.empty(0, 1, *sides, device=device)


def _resizing(node: fx.Node) -> dict[str, Any] | None:
    is_call = calls.name_of(node) == "interpolate" and node.args and is_map(node.args[0]) and is_map(node)
    given = calls.bound(node, _INTERPOLATE) if is_call else None
    return given if given and given["mode"] in MODES and given["antialias"] is False else None


def _goes_by_size(given: dict[str, Any]) -> bool:
    return given["scale_factor"] is None or bool(given["recompute_scale_factor"])


def carry_sizes(graph: fx.Graph) -> None:
    """A graph holds no size that varies. So upsampling to such a size gets an empty map that has it."""
    for node in list(graph.nodes):
        if not ((given := _resizing(node)) and _goes_by_size(given)):
            continue
        value = example(node)
        sides = value.shape[2:]
        if any(type(side) is not int for side in sides) and (found := dynamo.sizes_from_inputs(graph, sides)):
            with graph.inserting_before(node):
                sizes = graph.call_function(*found)
                node.meta["like"] = like = graph.call_function(_empty_map, (sizes, value.device))
            sizes.meta["example_value"] = sides
            like.meta["example_value"] = value.new_empty(0, 1, *sides, dtype=torch.float32)


def interpolate(node: fx.Node) -> Reading | None:
    if not (given := _resizing(node)):
        return None
    x, value, factor = node.args[0], example(node), given["scale_factor"]
    settings = Resize(given["mode"], bool(given["align_corners"]), widens=value.dtype != example(x).dtype)
    if "like" in node.meta:
        return Reading("interpolate", settings, {"x": x, "like": node.meta["like"]})
    if _goes_by_size(given):
        is_fixed = all(type(side) is int for side in value.shape[2:])
        return Reading("interpolate", settings._replace(size=tuple(value.shape[2:])), {"x": x}) if is_fixed else None
    factors = tuple(factor) if isinstance(factor, tuple | list) else (factor,) * _axes(node)
    if not all(isinstance(each, int | float) for each in factors):
        return None
    return Reading("interpolate", settings._replace(factor=tuple(map(float, factors))), {"x": x})


# By a stock call's name.
READERS: dict[str, Callable[[fx.Node], Reading | None]] = {
    **{f"max_pool{axes}d": max_pool for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": avg_pool for axes in (1, 2, 3)},
    "interpolate": interpolate,
}
