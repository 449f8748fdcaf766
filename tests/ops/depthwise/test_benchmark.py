"""The depthwise benchmark's arithmetic, and its behaviour with and without a GPU."""

import pytest
import torch

from convweld.bench import depthwise, depthwise_3d, depthwise_sweep, results
from tests.support.targets import DEVICES


def row(case, channels_last, nchw):
    times = {"channels_last": channels_last, "nchw": nchw}
    sides = {name: {"pytorch_us": theirs, "convweld_us": ours} for name, (theirs, ours) in times.items()}
    return {**case._asdict(), "kernel_family": "sliding", "bytes": 3000, **sides}


def test_the_summary_is_over_pytorchs_better_layout():
    rows = [
        row(depthwise.Case(1, 8, 9, 3), (200, 100), (900, 300)),
        row(depthwise.Case(1, 8, 9, 7), (900, 100), (800, 300)),
        row(depthwise.Case(1, 8, 9, 3, dtype="float32"), (100, 200), (100, 200)),
        row(depthwise.Case(1, 8, 9, 13), (9000, 500), (4000, 400)),
    ]
    table = depthwise.table(results.report("depthwise", "command", rows, copy_bytes_per_us=100))
    assert "4.00× (geometric mean)" in table and "10.0× in NCHW and 8.0× in channels-last" in table
    assert "| 1×8×9×9, 3×3, float32 | sliding | 30 | 100 | 200 | 0.5× |" in table


def test_the_3d_summary_is_over_cubic_filters_and_pytorchs_better_layout():
    rows = [
        row(depthwise_3d.Case((1, 8, 9, 9, 9), (3, 3, 3), (1, 2, 2)), (200, 100), (900, 200)),
        row(depthwise_3d.Case((1, 8, 9, 9, 9), (7, 7, 7)), (900, 100), (800, 200)),
        row(depthwise_3d.Case((1, 8, 9, 9, 9), (5, 1, 1)), (100, 200), (100, 200)),
    ]
    table = depthwise_3d.table(results.report("depthwise_3d", "command", rows, copy_bytes_per_us=100))
    assert "4.00× in channels-last and 2.00× in NCDHW" in table
    assert "| 1×8×9×9×9, 3×3×3, stride 1×2×2, bfloat16 | sliding | 30 | 200 | 100 | 2.0× |" in table


def test_the_3d_benchmark_can_list_its_kernels_before_it_runs():
    listed = {launch.kernel.__name__ for launch, _ in depthwise_3d.launches(depthwise_3d.CASES, DEVICES["sm_90"])}
    assert listed == {"depthwise_blocked", "depthwise_blocked_weight_gradient", "depthwise_add_parts"}


@pytest.mark.gpu
def test_a_quick_3d_run():
    assert "geometric mean" in depthwise_3d.table(depthwise_3d.run("command", quick=True))


@pytest.mark.parametrize("suite", [depthwise, depthwise_3d])
def test_no_gpu_is_said_plainly(suite, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a GPU"):
        suite.run("command")


@pytest.mark.gpu
def test_a_quick_run_covers_both_main_families():
    report = depthwise.run("command", quick=True)
    assert [found["kernel_family"] for found in report["rows"]] == ["sliding", "banded"]
    assert "kernels 13 to 31" in depthwise.table(report)


def test_the_sweep_shows_each_kinds_worst_side():
    rows = [row(depthwise.Case(1, 8, side, 5), (200, 100), (80, ours)) for side, ours in ((7, 40), (32, 100))]
    assert "| 5×5 | 2.00× at 7 | 0.80× at 32 |" in depthwise_sweep.table(results.report("depthwise_sweep", "", rows))


def test_the_sweep_can_list_its_kernels_before_it_runs():
    listed = depthwise_sweep.launches((depthwise.Case(2, 8, 14, 4), depthwise.Case(2, 8, 14, 9)), DEVICES["sm_90"])
    assert {"depthwise_sliding", "depthwise_banded"} <= {launch.kernel.__name__ for launch, _ in listed}
    assert not any(isinstance(given, torch.Tensor) for _, leading in listed for given in leading)
