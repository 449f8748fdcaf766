"""Concatenations and channel slices."""

from collections.abc import Iterator

from convweld.graph.homes import Home
from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Backward, Builder, Forward, Part


def _parts(tasks: Builder, node: Node) -> Iterator[tuple[str, int]]:
    """Each with the channel at which it starts."""
    first = 0
    for part in node.inputs.values():
        yield part, first
        first = first + tasks.forms[part].shape[1]


def concatenate(tasks: Forward, node: Node) -> None:
    buffer, start = tasks.homes.get(node.output, Home(node.output, 0))
    for part, first in _parts(tasks, node):
        if tasks.homes.get(part) != Home(buffer, start + first):
            tasks.move(node, tasks.forms[part].shape, Part(node.output, first), Part(part))


def split_gradient(tasks: Backward, node: Node) -> None:
    gradient = tasks.take(node.output)
    assert gradient
    for part, first in _parts(tasks, node):
        if tasks.needs(part):
            tasks.give(node, part, *tasks.slice_of(node, gradient, part, first))


def channels(tasks: Forward, node: Node) -> None:
    tasks.move(node, tasks.forms[node.output].shape, Part(node.output), Part(node.inputs["x"], node.settings.first))


def add_to_source(tasks: Backward, node: Node) -> None:
    """The slice's gradient is added in place, to its channels of the source's."""
    gradient = tasks.complete(node.output, may_be_slice=True)
    total = Part(tasks.own(node, node.inputs["x"]), node.settings.first)
    tasks.move(node, tasks.forms[node.output].shape, total, Part(gradient), total)
