"""Drawn shapes, and the segmenters and detectors that learn them."""

import json

import pytest
import torch

from convweld.bench import convergence, shapes, training, yolo_training
from convweld.bench.training import Run
from convweld.cli import main

pytest.importorskip("PIL")


def test_labels_and_boxes_describe_the_same_shapes():
    scenes = shapes.draw(60, 96)
    assert torch.equal(scenes.data.images, shapes.draw(60, 96).data.images)
    assert scenes.data.labels.unique().tolist() == list(range(scenes.data.classes))
    shares = {"ellipse": 0.785, "rectangle": 1, "triangle": 0.5, "diamond": 0.5}
    alone = [(label, *scene) for label, scene in zip(scenes.data.labels, scenes.shapes, strict=True) if len(scene) == 1]
    assert {shape.kind for _, shape in alone} == {0, 1, 2, 3}
    for label, (kind, left, top, right, bottom) in alone:
        rows, columns = (label == 1 + kind).nonzero().T
        assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (left, top, right, bottom)
        assert len(rows) / (right - left) / (bottom - top) == pytest.approx(shares[shapes.KINDS[kind]], abs=0.05)


def test_boxes_are_stored_by_their_centres(tmp_path):
    scenes = shapes.draw(5, 40)._replace(shapes=[[shapes.Shape(2, 10, 0, 30, 10)]] * 5)
    yolo_training.write(scenes, tmp_path)
    assert (tmp_path / "labels/val/0.txt").read_text() == "2 0.5 0.125 0.5 0.25\n"
    assert sorted(path.stem for path in (tmp_path / "images/train").iterdir()) == list("1234")


def test_a_yolo_that_needs_other_labels_is_refused_before_any_model_trains(capsys):
    pytest.importorskip("ultralytics")
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "convergence", "--model", "fcn_resnet50", "--model", "ultralytics/yolo11n-seg"])
    assert capsys.readouterr().err.startswith("error: ultralytics/yolo11n-seg needs labels other than upright boxes")


def test_mean_iou_leaves_out_a_class_that_nobody_names():
    assert training.mean_iou(torch.tensor([[0, 0, 3, 1]]), torch.tensor([[0, 3, 3, 3]])) == pytest.approx(
        (1 / 2 + 0 + 1 / 3) / 3
    )


@pytest.mark.slow
def test_a_unet_trains_on_both_sides(tmp_path, monkeypatch):
    pytest.importorskip("segmentation_models_pytorch")
    monkeypatch.setattr(convergence, "faults", lambda report: [])  # three steps leave the score to chance
    line = "bench convergence --model smp/unet-resnet18 --steps 3 --batch 8 --size 32 --data absent"
    with pytest.raises(SystemExit, match="0"):
        main([*line.split(), f"--out={tmp_path}/runs.json"])
    (row,) = json.loads((tmp_path / "runs.json").read_text())["rows"]
    stock, fused = ([found["losses"][0] for found in row["runs"][side]] for side in ("eager", "convweld"))
    assert row["score"] == "Mean IoU" and fused == pytest.approx(stock, rel=3e-2) and len(set(stock)) == 3


@pytest.mark.slow
def test_ultralytics_trainer_starts_both_sides_alike_and_runs_ours_fused():
    pytest.importorskip("ultralytics")
    runs = [Run("eager", 0), Run("convweld", 0), Run("eager", 1)]
    stock, fused, other = yolo_training.train("ultralytics/yolo11n", shapes.draw(20, 64), 3, 8, torch.float32, runs)
    assert len(fused.losses) == 4  # two whole epochs
    assert stock.losses[0] == pytest.approx(fused.losses[0], rel=3e-2) != other.losses[0]
