"""Reading concatenations and slices along the channels."""

from typing import Any

from torch import fx

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.fusion.readings import Reading, fixed, is_map
from convweld.graph.nodes import part_roles
from convweld.ops.slices.problem import Channels

_SPLITS = {"chunk": "chunks", "split": "split_size_or_sections", "split_with_sizes": "split_sizes"}
_WHOLE = (slice(None), Ellipsis)


def _is_channel_axis(dim: Any, x: Any) -> bool:
    return is_map(x) and dim in (1, 1 - example(x).dim())


def _cat(node: fx.Node) -> Reading | None:
    given, parts = calls.bound(node, {"dim": 0}), node.args[0] if node.args else None
    if given and _is_channel_axis(given["dim"], node) and isinstance(parts, tuple | list) and all(map(is_map, parts)):
        return Reading("cat", None, part_roles(parts))
    return None


def _splits_channels(node: Any) -> bool:
    name = calls.name_of(node) if isinstance(node, fx.Node) else None
    given = calls.bound(node, {_SPLITS[name]: 0, "dim": 0}) if name in _SPLITS else None
    return bool(given and _is_channel_axis(given["dim"], node.args[0]) and len(node.all_input_nodes) == 1)


def _slice(source: Any, first: int, end: int, of: int) -> Reading | None:
    return Reading("slice", Channels(first, end, of), {"x": source}) if first < end else None


def _split(node: fx.Node) -> Reading | None:
    """It stands for the whole map, of which each of its items is a slice."""
    channels = fixed(example(node.args[0]).shape[1]) if _splits_channels(node) else 0
    return _slice(node.args[0], 0, channels, channels) if channels else None


def _item(node: fx.Node) -> Reading | None:
    source, index = node.args
    if _splits_channels(source) and type(index) is int:
        counts = [fixed(each.shape[1]) for each in example(source)]
        first = sum(counts[:index])
        return _slice(source, first, first + counts[index], sum(counts))
    if not (is_map(source) and isinstance(index, tuple) and len(index) > 1 and len(node.all_input_nodes) == 1):
        return None
    samples, channels, *rest = index
    if samples != slice(None) or not isinstance(channels, slice) or any(each not in _WHOLE for each in rest):
        return None
    first, end, step = channels.indices(count := fixed(example(source).shape[1]))
    return _slice(source, first, end, count) if step == 1 else None


READERS = {
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(_SPLITS, _split),
    "getitem": _item,
}


def drop_unread_items(graph: fx.Graph) -> None:
    """Dynamo names every item of a split, and one that nothing reads would keep the others from fusing."""
    for node in list(graph.nodes):
        if calls.name_of(node) == "getitem" and not node.users and _splits_channels(node.args[0]):
            graph.erase_node(node)
