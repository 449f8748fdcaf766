"""A norm's backward adds up a gradient that the vendor's convolution could not add onto."""

import pytest
import torch
from torch import nn

from convweld.runtime import plans
from tests.support.checks import assert_repeats
from tests.support.regions import cached_schedules
from tests.support.training import assert_step_conforms, feature_map, randomized, repeatable_step


class Block(nn.Module):
    """Its convolution is dilated, and so the vendor's."""

    def __init__(self, width, after, norm=nn.BatchNorm2d, projects=False):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(width, width, 3, padding=2, dilation=2, bias=False), norm(width))
        self.shortcut = (
            nn.Sequential(nn.Conv2d(width, width, 1, bias=False), norm(width)) if projects else nn.Identity()
        )
        self.after = after

    def forward(self, x):
        return self.after(self.main(x) + self.shortcut(x))


FIRST = {
    "relu": lambda width: Block(width, nn.ReLU()),
    "silu": lambda width: Block(width, nn.SiLU()),
    "prelu": lambda width: Block(width, nn.PReLU(width)),
    "nothing after": lambda width: Block(width, nn.Identity()),
    "shortcut": lambda width: Block(width, nn.LeakyReLU(), projects=True),
    "group norm": lambda width: Block(width, nn.ReLU(), lambda width: nn.GroupNorm(2, width)),
    "no add": lambda width: nn.Sequential(nn.BatchNorm2d(width), nn.SiLU()),
}


def late_adds():
    return sum("more" in task.reads for schedule in cached_schedules() for task in schedule.backward)


@pytest.mark.parametrize("first", FIRST)
def test_every_tail(first):
    plans.cache.clear()
    model = randomized(nn.Sequential(FIRST[first](8), Block(8, nn.Tanh()), Block(8, nn.Identity())))
    assert_step_conforms(model, feature_map(3, 8, 5, 6))
    assert late_adds() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("first", ["silu", "nothing after"])
def test_full_size_and_the_same_bits_ten_times(first):
    plans.cache.clear()
    model, x = randomized(nn.Sequential(FIRST[first](64), Block(64, nn.SiLU()))), feature_map(64, 64, 56, 56)
    assert_step_conforms(model, x.bfloat16(), autocast=torch.bfloat16)
    run = repeatable_step(model, [x.bfloat16()], torch.bfloat16)
    assert_repeats(lambda: list(run().values()))
    assert late_adds() > 0
