from dataclasses import replace

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from convweld.ops.conv import tuning
from convweld.ops.conv.passes import STAGES
from convweld.runtime import tuned, tuner
from tests.ops.conv.support import assert_moments_of, check, problem_of, stock
from tests.support.checks import DEVICE, assert_conforms, on_hopper, ran
from tests.support.passes import plan_passes
from tests.support.targets import DEVICES, assert_compiles
from tests.support.training import assert_step_conforms, feature_map, randomized

HALF = torch.bfloat16


def grouped(shape, group, stride=1, padding=None, dtype=HALF, **options):
    return problem_of(shape, shape[1], (3, 3), (stride, stride), padding, dtype, groups=shape[1] // group, **options)


def check_ours(problem, repeats=False):
    data_gradient = "grouped_sliding" if problem.stride == (1, 1) else "grouped_strided_data_gradient"
    kernels = [stage.call.kernel for stage in plan_passes(problem, "triton")[1:]]
    assert kernels == ["grouped_sliding", data_gradient, "grouped_weight_gradient"]
    check(problem, repeats=repeats)


SHAPES = {
    "a last bundle that is not full": ((2, 40, 5, 6), 4),
    "two strips": ((15, 16, 3, 9), 8),
    "lines cut into parts": ((1, 32, 27, 3), 16),
    "idle lanes": ((2, 48, 4, 4), 24),
    "groups of three": ((2, 48, 3, 4), 3),
    "a weight gradient in squares": ((2, 112, 3, 3), 56),
    "one pixel": ((3, 64, 1, 1), 32),
}


@on_hopper
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(shape, stride):
    check_ours(grouped(*SHAPES[shape], stride))


@on_hopper
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("padding", [((0, 0), (0, 0)), ((0, 1), (1, 2)), ((3, 3), (4, 4))])
def test_paddings(padding, stride):
    check_ours(grouped((2, 16, 6, 5), 8, stride, padding, torch.float16))


@on_hopper
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("shape", "group", "bad"),
    [((2, 40, 3, 4), 4, torch.inf), ((1, 24, 4, 3), 3, torch.nan), ((1, 32, 3, 3), 8, -torch.inf)]
    + [pytest.param((32, 128, 56, 56), 4, torch.inf, marks=pytest.mark.gpu)],
)
def test_an_infinity_or_nan_stays_in_its_group(shape, group, bad, stride):
    problem = grouped(shape, group, stride)
    x, dy = (feature_map(*size, dtype=HALF) for size in (problem.input, problem.output))
    weight = torch.randn(problem.weight, device=DEVICE) * 0.2
    expected, exact = (stock(problem, x, weight, dy, None, dtype) for dtype in (HALF, torch.float64))
    channels = torch.tensor([13, shape[1] - 1], device=DEVICE)
    x[0, channels, 1, 1] = dy[-1, channels, -1, -1] = bad
    clean = ~torch.isin(torch.arange(shape[1], device=DEVICE) // group, channels // group)

    passes = plan_passes(problem, "triton")
    packed_x, packed_weight = passes.prepare(x, weight)
    y, moments = passes.forward.run(packed_x, packed_weight)
    found = y, passes.data_gradient.run(dy, packed_weight, None), passes.weight_gradient.run(packed_x, dy)
    assert passes.forward.call.kernel == "grouped_sliding"
    for name, axis, *results in zip(("y", "dx", "dw"), (1, 1, 0), found, expected, exact, strict=True):
        assert_conforms(*(result.movedim(axis, 0)[clean] for result in results), name, HALF)
        assert not results[0].movedim(axis, 0)[channels].flatten(1).isfinite().all(1).any()
    assert_moments_of(y[:, clean], moments[..., clean])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": DEVICES["sm_86"]}, "off Hopper"),
        ({"device": DEVICES["gfx942"]}, "off Hopper"),
        ({"dtype": torch.float32}, "float32"),
        ({"dilation": (2, 2)}, "undilated"),
        ({"stride": (1, 2)}, "stride"),
        ({"weight": (512, 8, 3, 3)}, "channel count"),
        ({"weight": (256, 128, 3, 3), "groups": 2}, "wide or odd"),
        ({"weight": (256, 64, 3, 3), "groups": 4}, "faster"),
        ({"input": (2**20, 256, 56, 56)}, "32-bit"),
    ],
)
def test_the_rest_goes_to_the_vendor(change, reason):
    problem = grouped((64, 256, 56, 56), 8, device=DEVICES["sm_90"])
    assert {stage.call.backend for stage in plan_passes(problem, None)[1:]} == {"triton"}
    for stage in plan_passes(replace(problem, **change), None)[1:]:
        assert stage.call.backend == "vendor" and reason in stage.call.reason


@pytest.mark.parametrize(
    ("batch", "group", "moments", "theirs"),
    [
        (64, 8, True, {"forward", "weight_gradient"}),
        (8, 8, True, set()),
        (64, 32, True, {"weight_gradient"}),
        (64, 32, False, {"forward", "weight_gradient"}),
        (8, 32, False, set()),
        (64, 4, False, set()),
    ],
)
def test_the_vendor_takes_the_passes_of_a_large_strided_layer_that_it_wins(batch, group, moments, theirs):
    problem = replace(grouped((batch, 256, 56, 56), group, 2, device=DEVICES["sm_90"]), moments=moments)
    backends = [stage.call.backend for stage in plan_passes(problem, None)[1:]]
    assert backends == ["vendor" if stage in theirs else "triton" for stage in STAGES]


@on_hopper
@pytest.mark.parametrize(("group", "stride"), [(8, 1), (24, 2)])
@pytest.mark.parametrize("stage", STAGES)
def test_every_tile_that_tuning_tries_is_right(group, stride, stage):
    (trial,), place = tuning.trials(grouped((2, 48, 4, 5), group, stride), stage), torch.device(DEVICE)
    tuner.compile_ahead(trial)
    usual, *others = map(trial.build, {tile[:-1]: tile for tile in trial.candidates}.values())
    expected = tuner._results(trial, usual, place)
    assert len(others) >= 4 and usual.kernel.startswith("grouped")
    for run in others + [trial.vendor] * bool(trial.vendor):
        assert tuner._is_right(trial, run, expected, place, 1)


def test_a_tuned_plan_sets_the_tile_and_the_back_end():
    problem = grouped((64, 256, 56, 56), 8, device=DEVICES["sm_90"])
    for stage, backend in ("forward", "triton"), ("weight_gradient", "vendor"):
        (trial,) = tuning.trials(problem, stage)
        settings = trial.candidates[0]._replace(stages=7)._asdict()
        tuned.store(tuned.Entry(trial.key, tuned.Choice(backend, settings, trial.kernels), 1.0, 2.0))
    passes = plan_passes(problem, None)
    assert [stage.call.backend for stage in passes[1:]] == ["triton", "triton", "vendor"]
    assert [stage.run.steps[0].run.arguments["STAGES"] == 7 for stage in passes[1:3]] == [True, False]


@on_hopper
@pytest.mark.parametrize(("training", "differentiate"), [(True, True), (False, True), (False, False)])
def test_in_a_resnext_block(training, differentiate):
    model = randomized(Bottleneck(32, 8, groups=4, base_width=32)).train(training)
    calls = assert_step_conforms(model, feature_map(3, 32, 5, 4), autocast=HALF, differentiate=differentiate)
    assert ("triton", "grouped_sliding") in ran(calls, "conv", "forward")
    assert (("triton", "grouped_weight_gradient") in ran(calls, "conv")) == differentiate


class AfterAGramLayer(nn.Module):
    """The grouped layer cannot apply the block's mask, and may share its input with the add."""

    def __init__(self, adds):
        super().__init__()
        self.adds, self.block = adds, Bottleneck(32, 8)
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1, groups=4, bias=False), nn.BatchNorm2d(32)

    def forward(self, x):
        x = self.block(x)
        out = self.norm(self.conv(x))
        return out + x if self.adds else out


@on_hopper
@pytest.mark.parametrize("adds", [False, True])
def test_after_a_gram_layer(always_gram, adds):
    model = randomized(AfterAGramLayer(adds))
    calls = assert_step_conforms(model, feature_map(3, 32, 5, 4, dtype=HALF), autocast=HALF)
    assert ("triton", "norm_mask_gradient") in ran(calls, "batch_norm")
    assert ("triton", "grouped_sliding") in ran(calls, "conv", "backward")


def workload():
    for group, stride in (8, 1), (56, 2):
        problem = grouped((64, 4 * group, 28, 28), group, stride, device=DEVICES["sm_90"])
        passes = plan_passes(problem, "triton")
        x, w = (torch.empty(shape, dtype=HALF, device="meta") for shape in (problem.input, problem.weight))
        y, _ = passes.forward.run(x, w)
        passes.data_gradient.run(y, w, None)
        passes.weight_gradient.run(x, y)


def test_kernels_compile_within_hoppers_limits():
    compiled = assert_compiles(workload, "sm_90")
    assert compiled >= {"grouped_sliding", "grouped_strided_data_gradient", "grouped_weight_gradient"}


# Channels, input side, group and stride, from ResNeXt and RegNet.
LAYERS = [
    (128, 56, 4, 1), (256, 56, 8, 2), (512, 14, 16, 1), (1024, 7, 32, 1), (48, 112, 24, 2), (336, 14, 24, 1),
    (448, 28, 56, 2), (2048, 7, 64, 1),
]  # fmt: skip


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "side", "group", "stride"), LAYERS)
def test_at_full_size_it_is_right_and_repeats(channels, side, group, stride):
    check_ours(grouped((128, channels, side, side), group, stride), repeats=True)
