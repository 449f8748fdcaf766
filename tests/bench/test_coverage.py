import sys

import pytest
import torch
from torch import nn

from convweld.bench import coverage, miniatures, other_norms, results
from convweld.bench.errors import SetupError
from convweld.bench.objective import predictions
from convweld.runtime.context import Call


@pytest.mark.parametrize(("name", "norms"), [("transformers/resnet", 53), ("fasterrcnn_resnet50_fpn", 53)])
@pytest.mark.slow
def test_every_norm_fuses_and_nothing_changes(name, norms):
    if name.startswith("transformers"):
        pytest.importorskip("transformers")
    report = coverage.run("a command", [name])
    counts = {"norms": norms, "fused_norms": norms, "other_norms": 0, "fused_other_norms": 0}
    assert report["rows"] == [{"model": name, **counts, "faults": []}]
    assert f"| All | yes | {name.rpartition('/')[2]} ({norms}) |" in coverage.table(report)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda model: setattr(model.bn1, "eps", 1e-2), "outputs differ"),
        (lambda model: setattr(model.bn1, "momentum", 0.2), "buffers differ"),
        (lambda model: model.bn1.weight.requires_grad_(False), "gradients differ"),
        (lambda model: model.fc.bias.data.fill_(torch.nan), "outputs differ by nan"),
        (lambda model: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_difference_from_stock_is_a_fault(monkeypatch, spoil, fault):
    monkeypatch.setattr(coverage, "fuse", lambda model: (spoil(model), model)[1])
    report = coverage.run("a command", ["timm/test_resnet"])
    assert fault in coverage.faults(report)[0] and "**no**" in coverage.table(report)


def test_names_are_checked_before_any_model_runs():
    with pytest.raises(SetupError, match="unknown model 'zzz'"):
        coverage.run("a command", ["resnet18", "zzz"], log=pytest.fail)


def test_the_whole_sweep_names_a_missing_package_before_any_model_runs(monkeypatch):
    for module in ("transformers", "diffusers", "monai"):
        monkeypatch.setitem(sys.modules, module, object())
    monkeypatch.setitem(sys.modules, "dynamic_network_architectures", None)
    with pytest.raises(SetupError, match="`nnunet` extra"):
        coverage.run("a command", log=pytest.fail)


def test_an_audio_network_runs_on_waveforms():
    (row,) = coverage.run("a command", ["audio/m5"])["rows"]
    assert (row["norms"], row["other_norms"], row["faults"]) == (0, 4, [])


@pytest.mark.parametrize("subject", miniatures.SUBJECTS, ids=lambda subject: subject.name)
@pytest.mark.slow
def test_a_miniature_runs_on_its_own_shape(subject):
    if subject.name.startswith("nnunet/"):
        pytest.importorskip("dynamic_network_architectures", reason="needs the nnunet extra")
    with torch.no_grad():
        outputs = subject.outputs(subject.build(), torch.randn(subject.shape))
    assert all(len(found) == subject.shape[0] and found.isfinite().all() for found in predictions(outputs))


@pytest.mark.parametrize(("groups", "batches", "fused"), [(0, 0, 0), (0, 1, 0), (2, 1, 2), (3, 2, 4), (9, 9, 4)])
def test_other_norms_are_counted_by_call_and_apart_from_2d_batch_norms(groups, batches, fused):
    twice = nn.GroupNorm(1, 2)
    model = nn.Sequential(twice, twice, nn.InstanceNorm2d(2), nn.BatchNorm2d(2), nn.Flatten(2), nn.BatchNorm1d(2))
    with other_norms.counting(model) as called:
        model(torch.randn(2, 2, 3, 3))
    ops = ["group_norm"] * groups + ["batch_norm"] * batches + ["layer_norm"]
    recorded = [Call(op, direction, "reference", "") for op in ops for direction in ("forward", "backward")]
    assert other_norms.figures(called, recorded) == {"other_norms": 4, "fused_other_norms": fused}


def test_the_table_takes_rows_with_and_without_other_norms():
    rows = [
        {"model": "a/old", "norms": 5, "fused_norms": 5, "faults": []},
        {"model": "b/both", "norms": 5, "fused_norms": 5, "other_norms": 2, "fused_other_norms": 2, "faults": []},
        {"model": "c/some", "norms": 0, "fused_norms": 0, "other_norms": 3, "fused_other_norms": 1, "faults": []},
    ]
    assert coverage.table(results.report("coverage", "a command", rows)).splitlines()[2:5] == [
        "| a | All |  | yes | old (5) |",
        "| b | All | All | yes | both (5 + 2) |",
        "| c | No batch norms | 1 of 3 | yes | some |",
    ]
