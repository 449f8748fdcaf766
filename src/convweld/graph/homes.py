"""Which maps are written straight into their slice of a concatenation."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from convweld.graph.nodes import Graph, Node
from convweld.runtime.memory import Form

_WIDE_LOAD = 8  # channels
_WRITE_SLICES = ("normalize", "gram_normalize", "normalized_product", "bias", "resample", "maxima", "channels")
_READ_SLICES = ("concatenate", "channels", "resample", "maxima")  # and their backward does not read the map again


class Part(NamedTuple):
    """A map's channels from `first` on."""

    value: str
    first: int = 0


def parts_of(concatenation: Node, forms: Mapping[str, Form]) -> Iterator[tuple[str, int]]:
    """Each with the channel at which it starts."""
    first = 0
    for part in concatenation.inputs.values():
        yield part, first
        first = first + forms[part].shape[1]


def keeps_wide_loads(first: int, pitch: int) -> bool:
    """Only such a slice is handed to kernels as a tensor of its own, since they take every map to be aligned."""
    return first % _WIDE_LOAD == 0 and pitch % _WIDE_LOAD == 0


def _reads_a_slice(reader: Node, role: str, may_be_saved: bool) -> bool:
    if reader.op in ("statistics", "normalize"):
        return may_be_saved and role == "y" and not reader.settings.tail.pool
    return reader.op in _READ_SLICES


def homes(graph: Graph, forms: Mapping[str, Form]) -> dict[str, Part]:
    """Each map's place in the outermost concatenation. Any other part is copied in.

    Backward may not read the graph's output, which the user is free to change.
    """
    found: dict[str, Part] = {}
    for node in (node for node in reversed(graph.nodes) if node.op == "concatenate"):
        buffer, start = found.get(node.output, Part(node.output))
        for part, first in parts_of(node, forms):
            producer = graph.producers.get(part)
            if (
                producer
                and producer.op in (*_WRITE_SLICES, "concatenate")
                and part not in found
                and forms[part].dtype == forms[buffer].dtype
                and keeps_wide_loads(start + first, forms[buffer].shape[1])
                and all(_reads_a_slice(*reader, buffer != graph.output) for reader in graph.readers[part])
            ):
                found[part] = Part(buffer, start + first)
    return found
