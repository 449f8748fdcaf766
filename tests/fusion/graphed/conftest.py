"""On a CPU the graphs are a stand-in."""

from collections import Counter

import pytest

from convweld.fusion.graphed.recording import Recording
from convweld.runtime import cuda_graphs
from tests.support import taped
from tests.support.checks import DEVICE


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    """How often each of a recording's methods has run."""
    found = Counter()

    def counting(name, method):
        return lambda *arguments: (method(*arguments), found.update([name]))[0]

    for name in "__init__", "replay_forward", "replay_backward":
        monkeypatch.setattr(Recording, name, counting(name.removeprefix("replay_"), getattr(Recording, name)))
    if DEVICE == "cpu":
        taped.install(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "_pools", [])
    return found
