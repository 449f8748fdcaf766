import gzip
import json

import pytest
import torch

import convweld as cw
from convweld.bench import convergence, datasets
from convweld.bench.errors import SetupError
from convweld.cli import main


@pytest.fixture
def folder(tmp_path):
    """Fashion-MNIST's files, with images whose brightness gives their label away."""
    for part, count in ("train", 32), ("t10k", 6):
        labels = [index % 2 for index in range(count)]
        pixels = b"".join(bytes([30 + 200 * label]) * 784 for label in labels)
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(labels)))
    return tmp_path


def test_the_published_test_images_are_held_out(folder):
    data = datasets.fashion_mnist(folder)
    assert (data.held_out, data.training, data.images.shape[1:]) == (6, 32, (28, 28, 3))
    assert torch.equal(data.images[:, 5, 5, 2].long(), 30 + 200 * data.labels)


@pytest.mark.parametrize(
    "content",
    [b"", b"not gzip", gzip.compress(bytes(100)), gzip.compress(bytes(16 + 784))],
    ids=["empty", "not gzip", "part of an image", "too few images"],
)
def test_a_damaged_file_gets_one_line(folder, content):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(SetupError, match="--data: "):
        datasets.fashion_mnist(folder)


@pytest.mark.slow
def test_both_sides_train_from_three_seeds(folder, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(convergence, "faults", lambda report: [])  # three steps leave accuracy to chance
    line = "bench convergence --model timm/test_resnet --steps 3 --batch 32 --size 32"
    with cw.record() as calls, pytest.raises(SystemExit, match="0"):
        main([*line.split(), f"--data={folder}", f"--out={folder}/runs.json", f"--plot={folder}/new/curves.svg"])
    runs = json.loads((folder / "runs.json").read_text())["rows"][0]["runs"]
    stock, fused = ([found["losses"][0] for found in runs[side]] for side in ("eager", "convweld"))
    assert fused == pytest.approx(stock, rel=3e-2) and len(set(stock)) == 3
    assert any(call.op == "batch_norm" for call in calls) and "<svg" in (folder / "new/curves.svg").read_text()


@pytest.mark.parametrize(("fused", "keeps_up"), [(0.95, True), (0.895, True), (0.885, False)])
def test_the_verdict_follows_stocks_spread(fused, keeps_up):
    runs = {"eager": [{"accuracy": value} for value in (0.90, 0.91, 0.92)], "convweld": [{"accuracy": fused}] * 3}
    report = {"command": "", "device": "", "torch": "", "triton": "", "rows": [{"model": "net", "runs": runs}]}
    assert (not convergence.faults(report)) == keeps_up == ("| yes |" in convergence.table(report))


def test_more_seeds_do_not_widen_the_spread():
    """Stock's range is 0.04, but three of its seeds span 0.012 on average."""
    stock = [0.88, 0.92] + [0.90] * 8
    runs = {"eager": [{"accuracy": value} for value in stock], "convweld": [{"accuracy": 0.885}] * 10}
    report = {"command": "", "device": "", "torch": "", "triton": "", "rows": [{"model": "net", "runs": runs}]}
    assert convergence.faults(report) and "| -1.50 ± 0.30 | 1.20 | **no** |" in convergence.table(report)
