"""A convolution takes its input in its own dtype, which under autocast may be narrower than the map's.

cast    x       settings: the Form of its output
"""

from dataclasses import replace

import torch

from convweld.graph.nodes import CONVOLUTIONS, Graph, Node
from convweld.graph.problem import Known
from convweld.graph.rewrites.changes import Changes
from convweld.runtime.memory import map_form


def dtype_wanted(graph: Graph, value: str) -> torch.dtype | None:
    """The convolutions' dtype, if nothing else reads the value; or a map that the graph makes, and its slices and
    concatenations."""
    wanted = None
    for node, role in graph.readers.get(value, []):
        if node.op in ("concatenate", "channels") and value in graph.producers:
            wanted = dtype_wanted(graph, node.output)
        else:
            wanted = node.settings.dtype if role == "x" and node.op in CONVOLUTIONS else None
        if wanted is None:
            return None
    return wanted


def narrow(graph: Graph, known: Known) -> Changes:
    """A map that only convolutions read is written in their dtype."""
    changes: Changes = {}
    for node in graph.nodes:
        if node.op in ("normalize", "gate") and (dtype := dtype_wanted(graph, node.output)):
            if node.op == "gate":
                problem = replace(node.settings, norm=replace(node.settings.norm, out_dtype=dtype))
            else:
                problem = replace(node.settings, out_dtype=dtype)
            changes[node.output] = (node._replace(settings=problem),)
    return changes


def cast(graph: Graph, known: Known) -> Changes:
    """Any other map in another dtype is copied, once for all the convolutions that read it."""
    changes: Changes = {}
    copied = set()
    for node in (node for node in graph.nodes if node.op in ("product", "convolution")):
        x, dtype = node.inputs["x"], node.settings.dtype
        if known.forms[x].dtype != dtype and not dtype_wanted(graph, x):
            copy = Node("cast", {"x": x}, f"{x}.cast", map_form(known.forms[x].shape, dtype))
            reader = node._replace(inputs={**node.inputs, "x": copy.output})
            changes[node.output] = (reader,) if x in copied else (copy, reader)
            copied.add(x)
    return changes
