"""The search, on made-up candidates whose speed and faults are known."""

import itertools
from typing import NamedTuple

import pytest
import torch

from convweld.runtime import clock, tuned, tuner
from convweld.runtime.device import Device

CPU = Device("cpu", "cpu")


class Candidate(NamedTuple):
    microseconds: int
    fault: str = ""


def search(monkeypatch, *candidates, vendor=None, vendor_host_time=0, **options):
    memory, calls, last = torch.zeros(1000), itertools.count(), []

    def build(candidate):
        if candidate.fault == "does not compile":
            raise RuntimeError("out of shared memory")

        def run(x):
            last.append(candidate)
            written = 999 if candidate.fault == "skips an element" else 1000
            memory[:written] = 2 * x[:written]
            if candidate.fault == "one wrong value":
                memory[3] += 0.2
            if candidate.fault == "races" and next(calls) == 7:
                memory[3] += 1e-5
            return [memory, None]

        return run

    monkeypatch.setattr(tuner, "_time", lambda trial, run: (run(), last[-1].microseconds)[1])
    monkeypatch.setattr(clock, "host_time", lambda run: (run(), vendor_host_time * (last[-1] is vendor))[1])
    trial = tuner.Trial(
        tuned.key("op", "forward", CPU), CPU, lambda device: [torch.linspace(1, 2, 1000)], candidates, build,
        lambda *results: results, 1e-2, vendor and build(vendor), **options,
    )  # fmt: skip
    entry = tuner.search(trial)
    return entry.choice.backend, entry.choice.settings["microseconds"], entry.microseconds, entry.untuned_microseconds


@pytest.mark.parametrize("fault", ["does not compile", "skips an element", "one wrong value", "races"])
def test_the_fastest_right_candidate_wins(monkeypatch, fault):
    candidates = Candidate(100), Candidate(10, fault), Candidate(50), Candidate(70)
    assert search(monkeypatch, *candidates) == ("triton", 50, 50, 100)


def test_a_gain_within_the_noise_changes_nothing(monkeypatch):
    assert search(monkeypatch, Candidate(100), Candidate(98)) == ("triton", 100, 100, 100)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"vendor": Candidate(20)}, ("vendor", 50, 20, 100)),
        ({"vendor": Candidate(20), "vendor_host_time": 60}, ("triton", 50, 50, 100)),
        ({"vendor": Candidate(20, "one wrong value")}, ("triton", 50, 50, 100)),
        ({"vendor": Candidate(80), "vendor_by_default": True}, ("triton", 50, 50, 80)),
        ({"vendor": Candidate(51), "vendor_by_default": True}, ("vendor", 50, 51, 51)),
        ({"vendor_by_default": True}, ("vendor", 50, 50, 100)),
    ],
)
def test_ours_against_the_vendor(monkeypatch, options, expected):
    assert search(monkeypatch, Candidate(100), Candidate(50), **options) == expected
