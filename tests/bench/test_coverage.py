import pytest
import torch

from convweld.bench import coverage
from convweld.bench.errors import SetupError


@pytest.mark.parametrize(("name", "norms"), [("transformers/resnet", 53), ("fasterrcnn_resnet50_fpn", 53)])
@pytest.mark.slow
def test_every_norm_fuses_and_nothing_changes(name, norms):
    if name.startswith("transformers"):
        pytest.importorskip("transformers")
    report = coverage.run("a command", [name])
    assert report["rows"] == [{"model": name, "norms": norms, "fused_norms": norms, "faults": []}]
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
