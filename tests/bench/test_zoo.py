"""Detectors and segmenters in the benchmarks."""

import pytest
import torch

from convweld.bench import objective, zoo
from convweld.bench.errors import SetupError
from convweld.bench.step import Case, Step, initial_model, random_batch
from convweld.bench.zoo import Task

for package in "timm", "ultralytics", "segmentation_models_pytorch":
    pytest.importorskip(package)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("densenet121", Task.classification),
        ("timm/resnet50d.ra2_in1k", Task.classification),
        ("deeplabv3_resnet50", Task.segmentation),
        ("smp/unet-efficientnet-b0", Task.segmentation),
        ("ultralytics/yolo11s", Task.detection),
        ("ultralytics/yolov8m-p2", Task.detection),
        ("ultralytics/yolov10b", Task.detection),
        ("ultralytics/yolov3-tiny", Task.detection),
    ],
)
def test_a_name_gives_its_task(name, task):
    assert zoo.task_of(name) is task


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ultralytics/yolo11", "did you mean ultralytics/yolo11"),
        ("ultralytics/yolo11n-cls", "unknown model"),
        ("smp/unet_resnet34", "did you mean smp/unet-resnet34"),
        ("other/resnet18", "expected a torchvision classifier or segmenter"),
        ("smp/deeplabv3-vgg11", "cannot build smp/deeplabv3-vgg11: ValueError"),
    ],
)
def test_a_name_that_cannot_be_built_is_named(name, message):
    with pytest.raises(SetupError, match=message):
        zoo.create(name)


def test_the_scale_in_a_name_is_built():
    model = zoo.create("ultralytics/yolo11s")
    assert round(sum(parameter.numel() for parameter in model.parameters()), -5) == 9_500_000


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("ultralytics/yolo11n", (64 + 80) * 84),  # box bins and scores, at 8² + 4² + 2² places
        ("ultralytics/yolo26n", 2 * (4 + 80) * 84),  # two heads
        ("smp/unet-resnet18", 21 * 64 * 64),
        ("lraspp_mobilenet_v3_large", 21 * 64 * 64),
    ],
)
def test_a_step_reaches_every_parameter_and_checks_every_prediction(name, values):
    model, batch = initial_model(name), random_batch(Case(name, 3, 64, "float32"), torch.device("cpu"))
    training, inference = (Step("eager", model, batch, torch.float32, mode) for mode in ("training", "inference"))
    for step in training, inference:
        step()
        assert step.outcome().outputs.shape == (3, values)
    assert set(training.outcome().gradients) == {key for key, found in model.named_parameters() if found.requires_grad}


def test_a_segmenters_labels_follow_the_pattern_in_its_images():
    images, labels = random_batch(Case("fcn_resnet50", 8, 64, "float32"), torch.device("cpu"))
    assert labels.shape == (8, 64, 64) and labels.unique().tolist() == list(range(16))
    assert all(0.9 < images[:, 0][labels == label].std() < 1.1 for label in range(16)) and images[:, 0].std() > 1.2


def test_the_losses():
    assert objective.loss([torch.full((2, 3), 2.0), torch.full((5,), 3.0)], None) == 13
    uniform = objective.loss([torch.zeros(1, 4, 2, 2, dtype=torch.bfloat16)], torch.zeros(1, 2, 2, dtype=torch.long))
    assert uniform.dtype is torch.float32 and uniform.exp() == pytest.approx(4)
