"""Which maps are written straight into their slice of a concatenation."""

from collections.abc import Mapping
from typing import NamedTuple

from convweld.graph.nodes import Graph, Node
from convweld.runtime.memory import Form

_WIDE_LOAD = 8  # channels
_WRITE_SLICES = ("normalize", "gram_normalize", "normalized_product", "bias", "resample", "maxima", "channels")
_READ_SLICES = ("concatenate", "channels", "resample", "maxima")  # and their backward does not read the map again


class Home(NamedTuple):
    buffer: str  # the outermost concatenation
    first: int  # the channel of it at which the map starts


def keeps_wide_loads(first: int, pitch: int) -> bool:
    """Only such a slice is handed to kernels as a tensor of its own, since they take every map to be aligned."""
    return first % _WIDE_LOAD == 0 and pitch % _WIDE_LOAD == 0


def _reads_a_slice(reader: Node, role: str, may_be_saved: bool) -> bool:
    if reader.op in ("statistics", "normalize"):
        return may_be_saved and role == "y" and not reader.settings.tail.pool
    return reader.op in _READ_SLICES


def homes(graph: Graph, forms: Mapping[str, Form]) -> dict[str, Home]:
    """Any other part is copied in. Backward may not read the graph's output, which the user is free to change."""
    found: dict[str, Home] = {}
    for node in (node for node in reversed(graph.nodes) if node.op == "concatenate"):
        buffer, first = found.get(node.output, Home(node.output, 0))
        for part in node.inputs.values():
            producer = graph.producers.get(part)
            if (
                producer
                and producer.op in (*_WRITE_SLICES, "concatenate")
                and part not in found
                and forms[part].dtype == forms[buffer].dtype
                and keeps_wide_loads(first, forms[buffer].shape[1])
                and all(_reads_a_slice(*reader, buffer != graph.output) for reader in graph.readers[part])
            ):
                found[part] = Home(buffer, first)
            first = first + forms[part].shape[1]
    return found
