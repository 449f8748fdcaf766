"""Every rewrite, in the order in which they run. Each is a pure function.

Those in `fuse` go by structure alone, so that a model's graph can be divided up before any size is known. `phases`
and those in `specialize` go by sizes and by the device, and the last two groups work on the lists of tasks. `boundary`
then works on the whole schedule.
"""

from collections.abc import Collection, Sequence
from functools import partial

from convweld.graph.nodes import Graph
from convweld.graph.problem import Known
from convweld.graph.rewrites import (
    add,
    casts,
    depthwise_gradients,
    epilogue,
    fixed,
    frozen_tables,
    gram,
    in_place,
    late_add,
    layers,
    masks,
    precision,
    problems,
    prologue,
    remake,
    slices,
    squeeze_excite,
    tails,
    without_norm,
)
from convweld.graph.rewrites.changes import applied
from convweld.graph.tasks.builder import Backward, Forward
from convweld.runtime.schedule import Task


def fuse(graph: Graph, needs_gradient: Collection[str] | None = None) -> Graph:
    """Primitives that are left in the result are those that no kernel of ours takes."""
    for rewrite in (
        layers.embedding,
        layers.convolution_before_norm,
        layers.split_norm,
        layers.layer_norm,
        partial(tails.modulation, op="multiply", role="gain"),
        partial(tails.modulation, op="add", role="shift"),
        tails.activation,
        squeeze_excite.gate,
        tails.pool,
        tails.scale,
        add.residual,
        tails.activation,
        partial(add.shortcut, needs_gradient=needs_gradient),
        without_norm.windows,
        without_norm.convolution,
        without_norm.shift,
        without_norm.add,
        without_norm.activation,
        without_norm.idle,
        slices.channels,
        slices.concatenate,
        slices.unread,
    ):
        graph = applied(graph, rewrite(graph))
    return graph


def specialize(graph: Graph, known: Known) -> tuple[Graph, dict[str, str]]:
    """A fused graph with kernels' problems for settings; and by value, why a rewrite declined it."""
    declined: dict[str, str] = {}
    for rewrite in (
        problems.describe,
        precision.narrow,
        precision.cast,
        gram.main_path,
        gram.shortcut,
        epilogue.frozen_norm,
        fixed.norms,
    ):
        changes = rewrite(graph, known)
        declined |= {value: change for value, change in changes.items() if isinstance(change, str)}
        graph = applied(graph, changes)
    return graph, declined


def rewrite_forward(tasks: Forward) -> Sequence[Task]:
    found = casts.together(prologue.forward(tasks.tasks, tasks), tasks.known, tasks.forms, tasks.saved)
    return in_place.overwrite(frozen_tables.together(found, tasks.known, tasks.forms), tasks)


def rewrite_backward(built: Backward) -> Sequence[Task]:
    tasks, graph, known = built.tasks, built.graph, built.known
    for rewrite in (prologue.backward, depthwise_gradients.join, masks.hand_over, remake.activations):
        tasks = rewrite(tasks, graph, known)
    tasks = late_add.into_norms(tasks, known, built.forms)
    again = partial(Forward, graph, known, built.forms, built.homes, saved=())
    return remake.weights(remake.upsampled(tasks, again()), again())
