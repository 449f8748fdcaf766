"""Maps that a schedule does not keep, or writes over."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

import convweld as cw
from convweld.runtime import plans
from tests.support.checks import backends
from tests.support.regions import cached_schedules
from tests.support.training import assert_step_conforms, feature_map, randomized


@pytest.fixture
def schedules():
    plans.cache.clear()
    return cached_schedules


def unit(*after):
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), *after)


def projection(filters):
    return nn.Sequential(nn.Conv2d(8, filters, 1, 2, bias=False), nn.BatchNorm2d(filters))


def frozen(model):
    for module in randomized(model).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().requires_grad_(False)
    return model


FROZEN = {
    "no activation": unit,
    "relu6": lambda: unit(nn.ReLU6()),
    "leaky relu": lambda: unit(nn.LeakyReLU(0.2)),
    "pool": lambda: unit(nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
    "silu and pool": lambda: unit(nn.SiLU(), nn.MaxPool2d(2)),
    "residual": lambda: BasicBlock(8, 8),
    "shortcut": lambda: Bottleneck(8, 8, 2, projection(32)),
}


def reads_a_convolutions_output(schedule):
    made = {task.writes.get("y") for task in schedule.forward if task.op == "conv" and "statistics" not in task.reads}
    return not made.isdisjoint(schedule.saved)


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_norm_keeps_no_convolutions_output(name, schedules):
    calls = assert_step_conforms(frozen(FROZEN[name]()), feature_map(2, 8, 6, 5))
    assert backends(calls, "batch_norm", "backward") == {"triton"}
    assert [reads_a_convolutions_output(each) for each in schedules()] == [False]


def test_nor_does_the_shortcut_of_a_gram_layer(always_gram, schedules):
    model = frozen(Bottleneck(8, 4, 1, nn.Sequential(nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16))))
    assert_step_conforms(model, feature_map(2, 8, 6, 5, dtype=torch.bfloat16), autocast=torch.bfloat16)
    (schedule,) = schedules()
    assert "mask_gradient" in {task.stage for task in schedule.backward} and not reads_a_convolutions_output(schedule)


@pytest.mark.parametrize("why", ["silu", "one norm trains"])
def test_a_frozen_norm_keeps_what_its_gradients_need(why, schedules):
    model = frozen(unit(nn.SiLU()) if why == "silu" else BasicBlock(8, 8, 2, projection(8)))
    if why != "silu":
        model.downsample[1].weight.requires_grad_()
    assert_step_conforms(model, feature_map(2, 8, 6, 5))
    assert [reads_a_convolutions_output(each) for each in schedules()] == [True]


class Narrowing(nn.Module):
    """A diffusion model's block, whose shortcut is written last."""

    def __init__(self):
        super().__init__()
        self.first, self.shortcut = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 1)
        self.main = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 8, 3, padding=1))

    def forward(self, x):
        x = self.first(x)
        return self.main(x) + self.shortcut(x)


@pytest.mark.parametrize(
    ("make", "overwritten"), [(Narrowing, 4), (lambda: nn.Sequential(*(BasicBlock(8, 8) for _ in range(2))), 1)]
)
def test_inference_writes_over_its_own_spent_maps_and_never_over_the_input(make, overwritten, schedules):
    x = feature_map(2, 8, 6, 5)
    before = x.clone()
    assert_step_conforms(randomized(make()).eval(), x, differentiate=False)
    assert sum(task.stage == "reuse" for each in schedules() for task in each.forward) == overwritten
    assert torch.equal(x, before)


def test_the_first_activation_after_a_bias_is_made_again(schedules):
    model = randomized(nn.Sequential(nn.Conv2d(8, 16, 1), nn.GELU(), nn.Conv2d(16, 8, 1), nn.BatchNorm2d(8)))
    model[2].bias = None
    fused, x = cw.fuse(copy.deepcopy(model)), feature_map(2, 8, 6, 5)
    with cw.backend("triton"):
        found, expected = (torch.autograd.grad(each(x).sin().sum(), [*each.parameters()]) for each in (fused, model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    (schedule,) = schedules()
    assert [task.op for task in schedule.backward if "activated" in task.writes] == ["bias"]


@pytest.mark.parametrize("is_frozen", [True, False])
def test_with_frozen_norms_a_windows_weights_are_narrowed_again(is_frozen, schedules):
    model = (frozen if is_frozen else randomized)(BasicBlock(8, 8))
    assert_step_conforms(model, feature_map(2, 8, 6, 5, dtype=torch.bfloat16), autocast=torch.bfloat16)
    (schedule,) = schedules()
    assert sum(value.endswith(".w") for value in schedule.kept) == (0 if is_frozen else 2)
