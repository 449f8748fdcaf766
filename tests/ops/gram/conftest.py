import pytest

from convweld.ops.gram import configs
from convweld.runtime import plans


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(configs, "pays", lambda problem: problem.filters > problem.channels)
    plans.cache.clear()
    yield
    plans.cache.clear()
