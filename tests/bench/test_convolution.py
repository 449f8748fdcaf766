import pytest
import torch

import convweld as cw
from convweld.bench import convolution, results
from convweld.bench.convolution import Layer
from convweld.ops.conv import passes, vendor
from tests.support.checks import DEVICE


@pytest.mark.parametrize(
    ("layer", "stages"),
    [
        (Layer(2, 8, 5, 6), passes.STAGES),
        (Layer(2, 8, 8, 7, stride=2), passes.STAGES),
        (Layer(1, 1, 8, 4, axes=3), ("forward", "weight_gradient")),
    ],
    ids=str,
)
def test_our_kernels_are_checked_against_the_vendors(layer, stages):
    with cw.backend("triton"):
        found = convolution.checked_passes(layer, torch.device(DEVICE))
    assert {stage: each.backend for stage, each in found.items()} == dict.fromkeys(stages, "triton")


def test_a_wrong_result_is_not_timed(monkeypatch):
    planned = vendor.data_gradient
    monkeypatch.setattr(vendor, "data_gradient", lambda problem: lambda *given: planned(problem)(*given) * 1.02)
    with pytest.raises(RuntimeError, match="the data gradient of 8→8, 2×6² differs"):
        convolution.checked_passes(Layer(2, 8, 8, 6), torch.device(DEVICE))


@pytest.mark.gpu
def test_a_row_has_a_time_for_each_pass():
    row = convolution.measure(Layer(2, 16, 5, 8))
    assert tuple(row["passes"]) == passes.STAGES and row["statistics_us"] > 0


def test_the_speed_up_leaves_out_the_statistics_and_the_mean_leaves_out_wide_layers():
    times = {
        "forward": {"backend": "triton", "chosen_us": 50.0, "vendor_us": 300.0},
        "weight_gradient": {"backend": "vendor", "chosen_us": 100.0, "vendor_us": 100.0},
    }
    rows = [
        Layer(2, 1, 32, 8, axes=3)._asdict() | {"passes": times, "statistics_us": 40.0},
        Layer(2, 48, 48, 8, groups=2)._asdict() | {"passes": {"forward": times["forward"]}, "statistics_us": 9.0},
    ]
    assert convolution.table(results.report("convolution", "a command", rows)).splitlines()[2:5] == [
        "| 1→32, 2×8³ | 300 + 40 → 50 |  | 100, kept | 2.67× |",
        "| 48→48, 2×8², groups of 24 | 300 + 9 → 50 |  |  | 6.00× |",
        "| Geometric mean, up to 32 channels or filters |  |  |  | **2.67×** |",
    ]
