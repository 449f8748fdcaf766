"""The check must pass another right implementation, and fail each kind of wrong one."""

import copy
import math

import pytest
import torch
from torch import nn

from convweld.bench import check
from convweld.bench.step import Case, Step, initial_model, random_batch

pytest.importorskip("timm")
DTYPE = torch.bfloat16
CASE = Case("timm/test_resnet", batch=8, size=64, dtype="bfloat16")


def outcome(model, dtype=DTYPE, jitter=0.0, case=CASE):
    images, labels = random_batch(case, torch.device("cpu"))
    step = Step("eager", model, (images * (1 + jitter * torch.randn_like(images)), labels), dtype)
    step()
    return step.outcome()


@pytest.fixture(scope="module")
def model():
    return initial_model(CASE.model)


@pytest.fixture(scope="module")
def failed(model):
    eager, exact = outcome(model), outcome(model, torch.float32)
    return lambda found: check.compare(found, eager, exact, DTYPE)["failed"]


def test_other_roundings_pass(model, failed):
    for _ in range(3):
        assert failed(outcome(model, jitter=1e-3)) == []


def test_a_gradient_that_ignores_the_activations_mask_fails(model, failed):
    class Unmasked(nn.Module):
        def forward(self, x):
            return x + (x.relu() - x).detach()

    model = copy.deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.ReLU):
            model.set_submodule(name, Unmasked())
    assert "gradients" in failed(outcome(model))


def test_one_norm_with_a_wrong_momentum_fails(model, failed):
    model = copy.deepcopy(model)
    model.layer2[0].bn1.momentum = 0.11
    assert failed(outcome(model))[-1:] == ["worst of the statistics"]


@pytest.mark.parametrize("factor", [0, 2, math.nan, None])
def test_one_small_wrong_or_missing_gradient_fails(model, failed, factor):
    found = outcome(model)
    gradient = found.gradients.pop("layer2.0.bn1.weight")
    if factor is not None:
        found.gradients["layer2.0.bn1.weight"] = gradient * factor
    assert "worst of the gradients" in failed(found)


def test_wrong_outputs_and_loss_fail(model, failed):
    found = outcome(model)
    assert failed(found._replace(loss=found.loss * 1.05, outputs=found.outputs * 1.1)) == ["loss", "outputs"]


def test_a_yardstick_that_is_noise_passes_nothing(model):
    exact = outcome(model, torch.float32)
    noise = exact._replace(gradients={name: -gradient for name, gradient in exact.gradients.items()})
    assert check.compare(noise, noise, exact, DTYPE)["failed"] == [
        "gradients (too noisy in eager PyTorch to be compared)"
    ]


def test_two_images_that_shrink_to_a_pixel_can_be_checked():
    case, model = Case(CASE.model, 2, 32, "bfloat16"), initial_model(CASE.model, batch=2)
    eager, exact = (outcome(model, dtype, case=case) for dtype in (DTYPE, torch.float32))
    assert check.compare(eager, eager, exact, DTYPE)["failed"] == []


def test_dropout_stays_in_the_model_and_drops_nothing():
    model = initial_model("efficientnet_b0")
    images = torch.randn(8, 3, 32, 32)
    assert model.training and model.classifier[0].p > 0 and model.features[6][1].stochastic_depth.p > 0
    with torch.no_grad():
        assert torch.equal(model(images), model(images))
