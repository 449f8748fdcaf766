"""Property tests that draw the same examples in every run; or, given FUZZ_SECONDS, new ones until the time is up."""

import os
import random
import time

from hypothesis import HealthCheck, Phase, given, seed, settings

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))


def for_each(strategy, check, examples, share=1.0):
    """`share` is this test's part of the time."""
    end, count = time.monotonic() + share * SECONDS, 0

    def counted(example):
        nonlocal count
        check(example)
        count += 1

    while not count or time.monotonic() < end:
        phases = (Phase.generate, Phase.shrink) if SECONDS else (Phase.generate,)
        limits = settings(
            max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck), phases=phases
        )
        seed(random.SystemRandom().getrandbits(32) if SECONDS else 0)(limits(given(strategy)(counted)))()
    print(f"{count} examples agreed")
