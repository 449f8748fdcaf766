import pytest

from convweld.ops.softmax import configs, repeats
from convweld.runtime.plans import cache


@pytest.fixture(autouse=True)
def fresh_plans():
    cache.clear()
    repeats.known.clear()


@pytest.fixture
def force(monkeypatch):
    """Run a schedule on tiles so small that a short row spans several parts. The rules keep it for long rows."""

    def force(schedule, rows):
        parts = {"staggered": None, "split": 2}.get(schedule, 1)
        forced = configs.Config(schedule, rows, 64, 2, 64, parts, slack=1)
        choose = configs.choose

        def chosen(problem, *facts):
            return choose(problem, *facts) if problem.op == "logsumexp" and problem.backward else forced

        monkeypatch.setattr(configs, "choose", chosen)

    yield force
    cache.clear()
    repeats.known.clear()
