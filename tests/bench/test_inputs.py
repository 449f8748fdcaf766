"""Volumes, clips and latents in the benchmarks, and the layout that each side gets."""

import pytest
import torch
from torch import nn

from convweld.bench import medical, models, results, zoo
from convweld.bench.conditioning import calibrate, steadied
from convweld.bench.step import Case, Step, initial_model, random_batch, step_for

pytest.importorskip("torchvision")
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "batch", "size", "shape", "title"),
    [
        ("resnet18", 4, 224, (4, 3, 224, 224), "4×224²"),
        ("diffusers/sd-vae", 8, 256, (8, 3, 256, 256), "8×256²"),
        ("diffusers/sd-vae-decoder", 1, 1024, (1, 4, 128, 128), "1×1024²"),
        ("nnunet/plain-3d", 2, 128, (2, 1, 128, 128, 128), "2×128³"),
        ("r3d_18", 32, 112, (32, 3, 16, 112, 112), "32×16×112²"),
    ],
)
def test_the_model_decides_the_shape_and_the_title(name, batch, size, shape, title):
    assert Case(name, batch, size, "float32").shape == shape
    row = {"model": name, "batch": batch, "size": size, "shape": shape, "dtype": "float32", "sides": {"convweld": {}}}
    assert f"| {name}, {title}, float32 |" in models.table(results.report("models", "a command", [row]))


def test_a_volumes_labels_are_among_its_classes_and_a_generative_model_has_none():
    volumes, labels = random_batch(Case("monai/unet", 2, 8, "float32"), CPU)
    assert volumes.shape == (2, 1, 8, 8, 8) and labels.shape == (2, 8, 8, 8)
    assert labels.unique().tolist() == list(range(medical.CLASSES))
    assert random_batch(Case("diffusers/unet-2d", 2, 8, "float32"), CPU)[1] is None


@pytest.mark.parametrize("default_layout", [False, True])
@pytest.mark.parametrize(
    ("name", "conv", "layout"),
    [("resnet18", nn.Conv2d, torch.channels_last), ("r3d_18", nn.Conv3d, torch.channels_last_3d)],
)
def test_only_our_input_takes_the_default_layout(name, conv, layout, default_layout):
    case = Case(name, 2, 8, "float32", default_layout=default_layout)
    ours, peer = (step_for(side, case, conv(3, 4, 3)) for side in ("convweld", "eager"))
    assert torch.equal(ours.images, peer.images) and ours.model.weight.is_contiguous()
    assert ours.images.is_contiguous(memory_format=torch.contiguous_format if default_layout else layout)
    assert peer.images.is_contiguous(memory_format=layout) and peer.model.weight.is_contiguous(memory_format=layout)


def test_norms_of_volumes_are_conditioned_calibrated_and_frozen():
    norms = nn.BatchNorm3d(3), nn.GroupNorm(1, 3), nn.InstanceNorm3d(3, affine=True)
    model = steadied(nn.Sequential(*norms, nn.InstanceNorm3d(3), nn.Conv3d(3, 3, 1)))
    assert all(norm.bias.min() > 0.3 and norm.weight.max() < 1 for norm in norms) and not norms[0].running_var.any()
    clips, _ = random_batch(Case("r3d_18", 2, 8, "float32"), CPU)
    calibrate(model, clips)
    step = Step("eager", model, (clips, None), torch.float32, "frozen")
    step()
    assert set(step.outcome().gradients) == {"4.weight", "4.bias"} and not step.model[0].training
    torch.testing.assert_close(step.model[0].running_var, clips.var((0, 2, 3, 4)).to(step.model[0].running_var))


def test_a_segmenter_of_volumes_passes_the_check(monkeypatch):
    pytest.importorskip("dynamic_network_architectures")
    monkeypatch.setattr(zoo, "create", lambda name: medical.nnunet(medical.CLASSES, widths=(4, 8)))
    case = Case("nnunet/plain-3d", 2, 8, "float32", default_layout=True)
    report = models.run("a command", [case], ["eager"], seconds=0)
    assert models.faults(report) == []
    assert "| nnunet/plain-3d, 2×8³, float32, ours on the default layout |" in models.table(report)


@pytest.mark.parametrize(
    ("name", "size", "package", "values"),
    [
        ("diffusers/sd-vae", 16, "diffusers", 3 * 16**2),
        ("diffusers/sd-vae-decoder", 16, "diffusers", 3 * 16**2),
        ("diffusers/unet-2d", 16, "diffusers", 3 * 16**2),
        ("nnunet/plain-3d", 64, "dynamic_network_architectures", 14 * 64**3),
        ("monai/segresnet", 16, "monai", 14 * 16**3),
        ("monai/unet", 32, "monai", 14 * 32**3),
        ("monai/basicunet", 32, "monai", 14 * 32**3),
        ("mc3_18", 16, "torchvision", 400),
    ],
)
@pytest.mark.slow
def test_a_model_is_built_in_silence_and_draws_nothing(capsys, name, size, package, values):
    pytest.importorskip(package)
    step = step_for("eager", Case(name, 1, size, "float32", "inference"), initial_model(name, 1))
    first, second = ((step(), step.outcome().outputs)[1] for _ in range(2))
    assert first.shape == (1, values) and torch.equal(first, second) and not capsys.readouterr().out
