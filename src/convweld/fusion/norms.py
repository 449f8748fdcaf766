"""PyTorch's norm functions in a captured graph become markers, whichever module or code called them."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.fusion.readings import fixed, is_float_beside, is_map, is_one_pixel, is_vector
from convweld.nn import _markers
from convweld.ops.common.tensors import FLOATS
from convweld.ops.norm.problem import NormSettings

_VECTORS = dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
_BATCH = _VECTORS | {"training": False, "momentum": 0.1, "eps": 1e-5}
_INSTANCE = _VECTORS | {"use_input_stats": True, "momentum": 0.1, "eps": 1e-5}
_GROUP = {"num_groups": 0, "weight": None, "bias": None, "eps": 1e-5}
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")


def _mark(node: fx.Node, x: Any, given: dict[str, Any], settings: NormSettings) -> None:
    tensors = tuple(map(given.get, _markers.NORM_ROLES))
    node.op, node.target, node.kwargs = "call_function", _markers.norm, {}
    node.args = (x, tensors, given.get("momentum", 0.0), given["eps"], tuple(settings), True)


def _arguments(node: fx.Node, function: Any, parameters: dict[str, Any]) -> dict[str, Any] | None:
    """None unless it is a call of this function on a map, with vectors that fit it."""
    given = calls.bound(node, parameters) if node.op == "call_function" and node.target is function else None
    if not (given and is_map(node.args[0]) and is_map(node)):
        return None
    vectors = (given[role] for role in _VECTORS if given.get(role) is not None)
    return given if all(is_vector(vector, node.args[0]) for vector in vectors) else None


def _dtypes(given: dict[str, Any]) -> set[torch.dtype]:
    return {example(given[role]).dtype for role in _VECTORS if given.get(role) is not None}


def _counter_before(norm: fx.Node) -> fx.Node | None:
    """The `num_batches_tracked.add_(1)` with which a norm's forward begins."""
    node = norm.prev
    while node.op == "placeholder":
        node = node.prev
    counts = calls.name_of(node) == "add_" and node.args[1:] == (1,) and not node.users and not node.kwargs
    return node if counts and (example(node).dtype, example(node).dim()) == (torch.int64, 0) else None


def _is_weight(x: Any) -> bool:
    """Weight standardization takes the norm of a reshaped parameter, which is too small to gain."""
    source = x.args[0] if calls.name_of(x) in ("reshape", "view") else x
    return isinstance(example(source), nn.Parameter)


def mark_batch_norms(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (
            (given := _arguments(node, F.batch_norm, _BATCH))
            and type(given["training"]) is bool
            and not _is_weight(node.args[0])
        ):
            counting = _counter_before(node) if given["training"] else None
            given["counter"] = counting.args[0] if counting else None
            _mark(node, node.args[0], given, NormSettings(given["training"]))
            if counting:
                graph.erase_node(counting)


def takes_dtypes(node: fx.Node, given: dict[str, Any]) -> bool:
    """Whether a group or layer norm really takes its vectors' dtypes. Fake tensors accept a mixture that a GPU refuses,
    unless autocast widens the norm."""
    x, dtypes = example(node.args[0]), _dtypes(given)
    if example(node).dtype != x.dtype:
        return dtypes <= set(FLOATS)
    return dtypes <= {x.dtype} or (dtypes == {torch.float32} and x.dtype in FLOATS and x.device.type == "cpu")


def _is_cast(node: fx.Node, source: Any, dtypes: Collection[torch.dtype]) -> bool:
    """Whether the node only copies the source into one of these dtypes."""
    if calls.name_of(node) not in _CASTS or node.args[0] is not source or "memory_format" in node.kwargs:
        return False
    before, after = example(source), example(node)
    is_copy = is_map(source) and is_map(node) and before.device == after.device and before.dtype != after.dtype
    return is_copy and before.dtype in FLOATS and after.dtype in dtypes


def _is_only_reader(node: fx.Node, of: fx.Node) -> bool:
    """And whether no call between the two could change a tensor."""
    between = of.next
    while between is not node and (between.op == "placeholder" or calls.name_of(between) in _CASTS):
        between = between.next
    return between is node and len(of.users) == 1


def _mark_group_norm(node: fx.Node, given: dict[str, Any]) -> None:
    """Diffusion models widen the map themselves, and narrow the result again. Those casts join the norm."""
    x, user = node.all_input_nodes[0], next(iter(node.users), None)
    widens, source = example(node).dtype != example(x).dtype, x.args[0] if x.args else None
    settings = NormSettings(True, spans="group", channel_groups=fixed(given["num_groups"]), widens=widens)
    if not (_is_cast(x, source, [torch.float32]) and _is_only_reader(node, x)):
        _mark(node, x, given, settings)
        return
    if user and _is_cast(user, node, [example(source).dtype]) and _is_only_reader(user, node):
        _mark(user, source, given, settings._replace(widens=True, narrows_again=True))
        user.meta["nn_module_stack"] = node.meta.get("nn_module_stack")
        node.graph.erase_node(node)
    else:
        _mark(node, source, given, settings._replace(widens=True))
    x.graph.erase_node(x)


def mark_norms_by_sample(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (given := _arguments(node, F.group_norm, _GROUP)) and takes_dtypes(node, given):
            _mark_group_norm(node, given)
        elif (given := _arguments(node, F.instance_norm, _INSTANCE)) and type(given["use_input_stats"]) is bool:
            x, dtypes = example(node.args[0]), _dtypes(given)
            is_paired = (given["running_mean"] is None) == (given["running_var"] is None)
            fits = len(dtypes) < 2 and dtypes <= {x.dtype, torch.promote_types(x.dtype, torch.float32)}
            if is_paired and fits and example(node).dtype == x.dtype:
                _mark(node, node.args[0], given, NormSettings(given["use_input_stats"], spans="instance"))


def _is_layer_scale(x: Any, scale: Any) -> bool:
    if not (is_map(x) and x.target is _markers.convolution and len(x.users) == 1 and isinstance(scale, fx.Node)):
        return False
    value, (_, channels, *sides) = example(scale), example(x).shape
    if not is_float_beside(scale, x):
        return False
    shape = value.shape[1:] if value.dim() == len(sides) + 2 and is_one_pixel(value.shape[:1]) else value.shape
    is_weight = scale.op == "placeholder" or all(each.op == "placeholder" for each in scale.all_input_nodes)
    return is_weight and len(shape) == 1 + len(sides) and shape[0] == channels and is_one_pixel(shape[1:])


def mark_layer_scales(graph: fx.Graph) -> None:
    """A convolution's output times a learned number for each channel is a norm with no statistics."""
    for node in list(graph.nodes):
        is_product = calls.name_of(node) == "mul" and len(node.args) == 2 and not node.kwargs and is_map(node)
        for x, scale in (node.args, node.args[::-1]) if is_product else ():
            if _is_layer_scale(x, scale) and not is_one_pixel(example(x).shape[2:]):
                with graph.inserting_before(node):
                    weight = graph.call_method("flatten", (scale,))
                weight.meta["example_value"] = example(scale).flatten()
                mark_scale(node, x, weight)
                break


def mark_scale(node: fx.Node, x: Any, weight: fx.Node) -> None:
    _mark(node, x, {"weight": weight, "eps": 0.0}, NormSettings(False, promotes=True, spans="scale"))
