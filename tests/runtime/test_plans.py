import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from convweld.runtime.plans import PlanCache


def build(*arguments):
    return [*arguments]


def test_a_repeated_call_plans_nothing():
    cache = PlanCache(4)
    first = cache.get(build, 1, "a")
    assert first == [1, "a"] and cache.get(build, 1, "a") is first
    assert cache.info() == (1, 1, 1, 4)
    cache.clear()
    assert cache.info() == (0, 0, 0, 4) and cache.get(build, 1, "a") is not first


def test_the_key_is_the_builder_and_its_whole_arguments():
    cache = PlanCache(4)
    assert hash(-1) == hash(-2)
    assert [cache.get(build, -1), cache.get(build, -2), cache.get(str, -1)] == [[-1], [-2], "-1"]


def test_a_changed_setting_plans_again(monkeypatch):
    cache = PlanCache(4)
    monkeypatch.delenv("CONVWELD_DISABLE_VENDOR", raising=False)
    first = cache.get(build, 1)
    monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", "all")
    assert cache.get(build, 1) is not first
    monkeypatch.delenv("CONVWELD_DISABLE_VENDOR")
    assert cache.get(build, 1) is first


def test_the_least_recently_used_plan_goes_first():
    cache = PlanCache(2)
    used, unused = cache.get(build, "used"), cache.get(build, "unused")
    cache.get(build, "used")
    cache.get(build, "new")
    assert cache.info().size == 2
    assert cache.get(build, "used") is used and cache.get(build, "unused") is not unused


def test_a_failed_build_is_not_kept():
    cache = PlanCache(2)
    with pytest.raises(ValueError, match="invalid literal"):
        cache.get(int, "wide")
    assert cache.info().size == 0


def test_a_builder_may_use_the_cache():
    cache = PlanCache(4)
    assert cache.get(lambda size: [cache.get(build, size)], 3)[0] is cache.get(build, 3)


def test_threads_that_build_at_once_get_one_plan():
    cache, together = PlanCache(4), threading.Barrier(4)

    def slow(size):
        together.wait(timeout=60)
        return [size]

    with ThreadPoolExecutor(4) as pool:
        plans = list(pool.map(lambda _: cache.get(slow, 7), range(4)))
    assert all(plan is plans[0] for plan in plans)


def test_threads_that_evict_each_other_get_their_own_plans():
    cache = PlanCache(3)
    with ThreadPoolExecutor(4) as pool:
        assert all(
            pool.map(lambda start: all(cache.get(build, i % 7) == [i % 7] for i in range(start, 5000)), range(4))
        )
    assert cache.info().size == 3


def test_a_remembered_plan_is_recalled_only_for_like_tensors():
    cache, x = PlanCache(4), torch.ones(2, 3)
    cache.remember("hint", [x], "plan")
    assert cache.recall("hint", [torch.zeros(2, 3)]) == "plan" and cache.recall("other", [x]) is None
    unlike = [x.double(), x[:1], torch.ones(3, 2).t(), x.to("meta"), torch.nn.Parameter(x, requires_grad=False)]
    assert [cache.recall("hint", [other]) for other in unlike] == [None] * 5
    cache.clear()
    assert cache.recall("hint", [x]) is None
