"""The kernels for narrow 3×3 and 3×3×3 layers."""

import pytest
import torch
from torch import nn

from convweld.ops.conv.configs import keeps_weights_shared
from convweld.ops.conv.narrow import configs
from convweld.runtime import plans
from tests.ops.conv.support import check, problem_of
from tests.support.checks import ran
from tests.support.passes import plan_passes
from tests.support.training import assert_step_conforms, feature_map, randomized

HALF = torch.bfloat16
KERNELS = ["narrow_sliding", "narrow_sliding", "narrow_weight_gradient"]


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(configs, "pays", lambda problem, stage: True)
    plans.cache.clear()
    yield
    plans.cache.clear()


def narrow(shape, filters, taps=None, padding=None, dtype=HALF, **options):
    axes = len(shape) - 2
    return problem_of(shape, filters, taps or (3,) * axes, (1,) * axes, padding, dtype, **options)


def kernels(problem, backend="triton"):
    if not keeps_weights_shared(problem.device):
        pytest.skip("needs Hopper")
    return [stage.call.kernel for stage in plan_passes(problem, backend)[1:]]


CASES = {
    "several strips and cuts": lambda: narrow((3, 16, 17, 45), 16),
    "channels that fill no tile": lambda: narrow((2, 24, 5, 7), 40, dtype=torch.float16),
    "no padding": lambda: narrow((2, 8, 6, 5), 8, padding=((0, 0), (0, 0))),
    "uneven and wide padding": lambda: narrow((2, 8, 3, 4), 16, padding=((3, 0), (0, 3))),
    "one pixel": lambda: narrow((2, 32, 1, 1), 8),
    "adding in place": lambda: narrow((2, 16, 4, 6), 32, accumulates=True),
    "adding beside": lambda: narrow((2, 64, 3, 6), 16, accumulates=True, overwrites=False),
    "volume": lambda: narrow((2, 8, 4, 3, 5), 16),
    "volume, unpadded in depth": lambda: narrow((2, 8, 4, 3, 5), 8, padding=((0, 0), (1, 1), (1, 1))),
    "planes apart": lambda: narrow((2, 16, 3, 4, 5), 8, (1, 3, 3)),
    "moments by sample": lambda: narrow((3, 8, 3, 2, 47), 8, segments=3),
}


@pytest.mark.parametrize("case", CASES)
def test_passes(case, at_any_size):
    problem = CASES[case]()
    assert kernels(problem) == KERNELS
    check(problem)


def test_in_a_network(at_any_size):
    layers = nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 5, 3, padding=1)
    calls = assert_step_conforms(randomized(nn.Sequential(*layers)), feature_map(2, 8, 5, 6), autocast=HALF)
    assert ran(calls, "conv") == {("triton", kernel) for kernel in kernels(narrow((2, 8, 5, 6), 16))}


FULL_SIZE = [
    ((8, 16, 512, 512), 16), ((4, 32, 512, 512), 16), ((4, 16, 512, 512), 24), ((16, 32, 256, 256), 32),
    ((1, 32, 96, 96, 96), 32), ((32, 64, 80, 80), 32), ((32, 32, 80, 80), 64), ((16, 16, 160, 160), 32),
    ((2, 16, 64, 64, 64), 16), ((64, 32, 40, 40), 32), ((8, 8, 160, 160), 8), ((8, 48, 128, 128), 24),
]  # fmt: skip


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize(("shape", "filters"), FULL_SIZE)
def test_at_full_size_they_are_chosen_and_right_and_repeat(shape, filters):
    problem = narrow(shape, filters)
    assert kernels(problem, None) == KERNELS
    check(problem, repeats=True)


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.parametrize(("shape", "filters"), [((128, 128, 56, 56), 32), ((1, 64, 64, 64, 64), 32)])
def test_a_wide_input_is_right_and_repeats_whoever_serves_each_pass(shape, filters):
    assert kernels(narrow(shape, filters), None)[2] == KERNELS[2]
    check(narrow(shape, filters), None, ["triton", "vendor"], repeats=True)
