import pytest
import torch

from convweld.bench import group_norm, results, sides

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(2, 64, 4, 4), (2, 32, 4, 4, 4)])
def test_every_side_gives_bfloat16_from_a_channels_last_map(monkeypatch, shape):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    seen = []
    monkeypatch.setattr(sides, "fuse", lambda model, **_: lambda x: seen.append(x) or model(x))
    steps = group_norm.checked_steps(shape, CPU)
    assert set(steps) == {"eager", "compile", "convweld", "inside", "default_layout"}
    assert seen[0].movedim(1, -1).is_contiguous() and seen[1].is_contiguous()
    assert {found.dtype for step in steps.values() for found in step()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("spoil", "name"),
    [
        (lambda model: setattr(model[0], "num_groups", 16), "output"),
        (lambda model: model[0].bias.register_hook(lambda gradient: gradient * 1.1), "bias_gradient"),
    ],
)
def test_a_wrong_result_is_not_timed(monkeypatch, spoil, name):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    monkeypatch.setattr(sides, "fuse", lambda model, **_: (spoil(model), model)[1])
    with pytest.raises(RuntimeError, match=f"{name} is off by"):
        group_norm.checked_steps((2, 64, 4, 4), CPU)


def test_the_table_compares_with_the_better_peer_and_the_floor():
    row = {
        "case": "[1, 32, 4, 4]",
        "bytes": 5000,
        "default_layout_us": 160.0,
        "inside_us": 120.0,
        "us": {"eager": 900.0, "compile": 300.0, "convweld": 150.0},
    }
    report = results.report("group_norm", "a command", [row], copy_bytes_per_us=50)
    line = group_norm.table(report).splitlines()[2]
    assert line == "| [1, 32, 4, 4] | 100 | 900 | 300 | 150 | 2.00× | 1.50× | 1.60× | 1.20× |"
