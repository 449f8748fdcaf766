"""Which values of a captured graph share memory."""

from typing import Any

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from convweld.fusion import calls
from convweld.fusion.dynamo import example
from convweld.ops.common.tensors import is_traced
from convweld.runtime.torch_compat import tree_leaves


def storages_of(value: Any) -> set[Any]:
    """The memory of the fake tensors in any container."""
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
    return {
        StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if is_traced(tensor) and not tensor.is_sparse
    }


def roots(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the one that made its memory in stock PyTorch. A node marked "fresh" makes its own."""
    found: dict[fx.Node, fx.Node] = {}
    storages = {node: storages_of(example(node)) for node in graph.nodes}
    for node in graph.nodes:
        sources = [] if node.meta.get("fresh") else node.all_input_nodes
        found[node] = next((found[source] for source in sources if storages[source] & storages[node]), node)
    return found


def is_private(node: fx.Node, roots: dict[fx.Node, fx.Node]) -> bool:
    """Whether its one user is the only one that can see this tensor's memory from here on."""
    if len(node.users) != 1 or node.op not in ("call_function", "call_method"):
        return False
    if roots[node] is node:
        return True
    source = node.args[0] if node.args else None
    return isinstance(source, fx.Node) and example(source) is example(node) and is_private(source, roots)


def last_changes(graph: fx.Graph, roots: dict[fx.Node, fx.Node]) -> dict[fx.Node, fx.Node]:
    """By root, the last node that may write to its memory. For what the caller has or gets, that is the output."""
    changing = (node for node in graph.nodes if node.target not in calls.MARKERS)
    found = {roots[source]: node for node in changing for source in calls.may_change(node)}
    return found | {node: graph.output_node() for node in graph.nodes if not node.op.startswith("call")}
