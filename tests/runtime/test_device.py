from types import SimpleNamespace

import pytest
import torch

from convweld.runtime import device, plans
from convweld.runtime.device import Device, describe, triton_refusals
from convweld.runtime.precompile import planning_for

AMPERE = Device("cuda", "A100", "sm_80", 0)
INSTINCT = Device("hip", "MI300X", "gfx942", 0, warp_size=64)
CPU = Device("cpu", "cpu")


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(hip, **properties):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(**properties))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)

    device._describe_gpu.cache_clear()
    yield pretend
    device._describe_gpu.cache_clear()


def test_an_nvidia_card_is_described(pretend_gpu):
    sizes = {"multi_processor_count": 132, "warp_size": 32, "shared_memory_per_block_optin": 9000, "L2_cache_size": 50}
    pretend_gpu(None, name="H100", major=9, minor=0, **sizes)
    found = describe(torch.device("cuda", 1))
    assert found == Device("cuda", "H100", "sm_90", 1, processors=132, shared_bytes=9000, l2_bytes=50)
    assert found.is_gpu and found.capability == 90
    assert describe(torch.device("cuda")).index == 3


def test_an_amd_card_is_described(pretend_gpu):
    sizes = {"multi_processor_count": 304, "warp_size": 64, "L2_cache_size": 4}
    pretend_gpu("7.0", name="MI300X", gcnArchName="gfx942:sramecc+:xnack-", **sizes)
    found = describe(torch.device("cuda", 0))
    assert found == Device("hip", "MI300X", "gfx942", 0, processors=304, warp_size=64, l2_bytes=4)
    assert found.is_gpu and found.capability == 0


@pytest.mark.parametrize(("threads", "nvidia", "amd"), [(1, 1, 1), (256, 8, 4), (4096, 32, 16)])
def test_warps_follow_the_record(threads, nvidia, amd):
    assert (AMPERE.warps(threads), INSTINCT.warps(threads)) == (nvidia, amd)


@pytest.mark.parametrize(
    ("found", "requested", "interpret", "refusal"),
    [
        (AMPERE, False, False, None),
        (INSTINCT, False, False, None),
        (Device("cuda", "V100", "sm_70", 0), True, False, "older than compute capability 8.0"),
        (Device("hip", "MI250X", "gfx90a", 0), False, False, None),
        (Device("hip", "Radeon VII", "gfx906", 0), False, False, "older than CDNA 2 and RDNA 3"),
        (Device("hip", "RX 6800", "gfx1030", 0), False, False, "older than CDNA 2 and RDNA 3"),
        (CPU, True, True, None),
        (CPU, False, True, "on cpu"),
        (CPU, True, False, "on cpu"),
        (Device("mps", "mps"), True, True, "on mps"),
    ],
)
def test_where_triton_runs(monkeypatch, found, requested, interpret, refusal):
    monkeypatch.setattr(device, "has_triton", lambda: True)
    monkeypatch.setattr(device.settings, "interpreting", lambda: interpret)
    reasons = triton_refusals(found, requested=requested)
    assert (refusal in reasons[0]) if refusal else not reasons


def test_missing_triton_is_a_reason(monkeypatch):
    monkeypatch.setattr(device, "has_triton", lambda: False)
    assert triton_refusals(AMPERE, requested=True) == ["Triton is not installed"]


def test_planning_for_a_device_lends_it_to_meta_tensors_and_leaves_no_plan():
    with planning_for(INSTINCT):
        assert (describe(torch.device("meta")), describe(torch.device("cpu"))) == (INSTINCT, CPU)
        plans.cache.get(str, "plan")
    assert not describe(torch.device("meta")).is_gpu
    assert plans.cache.info().size == 0
