"""Several frozen norms get their statistics from one launch."""

import copy

import pytest
import torch
from torch import nn

import convweld as cw
from convweld.ops.common.slots import SLOTS
from tests.support.checks import DEVICE
from tests.support.regions import cached_schedules
from tests.support.training import assert_step_conforms, feature_map, randomized

pytestmark = pytest.mark.usefixtures("no_cached_plans")


def layers(widths, **options):
    """Each norm has an eps of its own."""
    for index, (channels, filters) in enumerate(zip((8, *widths), widths, strict=False)):
        yield nn.Conv2d(channels, filters, 1, bias=options.get("bias", False))
        yield nn.BatchNorm2d(filters, eps=0.03 * (1 + index), affine=options.get("affine", True))


def launches():
    """How many norms each launch for statistics serves."""
    (schedule,) = cached_schedules()
    return [len(task.writes) for task in schedule.forward if task.stage.endswith("statistics")]


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": True}, {"affine": False}])
def test_each_norm_gets_its_own(options, differentiate):
    model = randomized(nn.Sequential(*layers((5, 136, 8), **options))).eval()
    assert_step_conforms(model, feature_map(2, 8, 3, 3), differentiate=differentiate)
    assert launches() == [3]


def test_more_norms_than_slots():
    model = randomized(nn.Sequential(*layers([8] * (SLOTS + 2)))).eval()
    assert_step_conforms(model, feature_map(2, 8, 3, 3), differentiate=False)
    assert launches() == [SLOTS, 2]


def test_norms_of_other_kinds_stay_apart():
    model = randomized(nn.Sequential(*layers((8, 8)), *layers((8, 8), bias=True), *layers((8,)))).eval()
    model[3].train()
    assert_step_conforms(model, feature_map(2, 8, 3, 3), differentiate=False)
    assert launches() == [2, 1, 2]


def test_statistics_that_an_earlier_norm_advances_are_read_after_that():
    model = randomized(nn.Sequential(*layers((8, 8, 8)))).eval()
    model[3].train().momentum = 0.9
    model[5].running_mean, model[5].running_var = model[3].running_mean, model[3].running_var
    fused, x = cw.fuse(copy.deepcopy(model)), feature_map(2, 8, 3, 3)
    with cw.backend("triton"), torch.no_grad():
        torch.testing.assert_close(fused(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_vectors_may_lie_at_any_address():
    model, x = randomized(nn.Sequential(*layers((256, 256)))).eval(), feature_map(2, 8, 3, 3)
    assert_step_conforms(model, x, differentiate=False)
    expected = model(x)
    for tensor in *model.parameters(), *model.buffers():
        shifted = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=DEVICE)[1:]
        tensor.data = shifted.view_as(tensor).copy_(tensor.data)
    with torch.no_grad():
        torch.testing.assert_close(cw.fuse(model)(x), expected, rtol=1e-4, atol=1e-4)
