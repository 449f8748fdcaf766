"""Watching a fused model run, for `explain` and `tune`."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from convweld.graph.nodes import Graph
from convweld.runtime.context import Call, record


class Ran(NamedTuple):
    """A region, or one layer by itself if there is no graph. Modules are given by their ids."""

    graph: Graph | None
    modules: Mapping[str, int]  # by the value that each makes
    calls: list[Call]
    declined: Mapping[str, str]


@dataclass
class Observer:
    ran: list[Ran] = field(default_factory=list)
    graphs: int = 0  # that Dynamo captured
    breaks: dict[nn.Module, list[str]] = field(default_factory=dict)
    as_written: dict[nn.Module, str] = field(default_factory=dict)
    entered: int = 0  # the module whose capture began last. A call in its own code names no module
    copies: list[str] = field(default_factory=list)
    # Its own, by entry: a model's usual captures may have been made for modules that it has since replaced.
    captures: dict[Any, Any] = field(default_factory=dict)

    def run(self, ran: Ran, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with record() as calls:
            self.ran.append(ran._replace(calls=calls))
            return function(*arguments)


class _Scope(threading.local):
    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.as_written = 0  # how many fused forwards are running without a capture


scope = _Scope()


def observed(module: nn.Module | int, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Run a layer by itself."""
    if scope.observer is None:
        return function(*arguments)
    identity = module if isinstance(module, int) else id(module)
    return scope.observer.run(Ran(None, {"": identity}, [], {}), function, *arguments)
