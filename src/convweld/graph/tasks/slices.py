"""Concatenations and channel slices."""

from convweld.graph.homes import Part, parts_of
from convweld.graph.nodes import Node
from convweld.graph.tasks.builder import Backward, Forward


def concatenate(tasks: Forward, node: Node) -> None:
    buffer, start = tasks.homes.get(node.output, Part(node.output))
    for part, first in parts_of(node, tasks.forms):
        if tasks.homes.get(part) != Part(buffer, start + first):
            tasks.move(node, tasks.forms[part].shape, Part(node.output, first), Part(part))


def split_gradient(tasks: Backward, node: Node) -> None:
    gradient = tasks.take(node.output)
    assert gradient
    for part, first in parts_of(node, tasks.forms):
        if tasks.needs(part):
            tasks.give(node, part, *tasks.slice_of(node, gradient, part, first))


def channels(tasks: Forward, node: Node) -> None:
    tasks.move(node, tasks.forms[node.output].shape, Part(node.output), Part(node.inputs["x"], node.settings.first))


def add_to_source(tasks: Backward, node: Node) -> None:
    """The slice's gradient is added in place, to its channels of the source's."""
    gradient = tasks.complete(node.output, may_be_slice=True)
    total = Part(tasks.own(node, node.inputs["x"]), node.settings.first)
    tasks.move(node, tasks.forms[node.output].shape, total, Part(gradient), total)
