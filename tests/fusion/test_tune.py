"""`cw.tune` on the real kernels, and the plans that it leaves."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

import convweld as cw
from convweld.fusion import tune
from convweld.runtime import plans, tuned, tuner
from convweld.runtime.launcher import Launch
from convweld.runtime.precompile import planning_for
from tests.support.checks import DEVICE
from tests.support.targets import DEVICES
from tests.support.training import assert_step_conforms, feature_map, randomized


@pytest.fixture(autouse=True)
def fresh_plans():
    yield
    plans.cache.clear()


def unit(*arguments, **options):
    conv = nn.Conv2d(*arguments, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())


def small():
    return randomized(nn.Sequential(unit(8, 32, 1), unit(32, 32, 3, padding=1, groups=32), nn.Dropout()))


def test_tuning_changes_nothing_in_the_model_and_its_plans_are_then_used(monkeypatch, capsys):
    # Each candidate seems faster than the one before, so the last one wins.
    times = (1e6 * 0.9**step for step in range(1000))
    monkeypatch.setattr(tuner, "_time", lambda trial, run: next(times))
    monkeypatch.setattr(tuner, "_REPEATS", 1)
    model, x = small(), feature_map(2, 8, 4, 4, dtype=torch.float16)
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with cw.backend("triton"), torch.autocast(DEVICE, torch.float16):
        first, second = cw.tune(model, x), cw.tune(model, x, progress=False)
    assert (first.passes, first.tuned, second.passes, second.tuned) == (5, 5, 5, 0)
    assert "Tuned 5 of 5 passes" in str(first) and capsys.readouterr().err.count("100%") == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(seed, torch.get_rng_state()) and type(model) is nn.Sequential
    assert all(parameter.grad is None for parameter in model.parameters())

    launched, call = {}, Launch.__call__

    def spy(launch, *leading):
        launched[launch.kernel.__name__] = launch.arguments
        call(launch, *leading)

    monkeypatch.setattr(Launch, "__call__", spy)
    assert_step_conforms(model[:2], x, autocast=torch.float16)
    stored = {(entry.key["op"], entry.key["stage"]): entry.choice.settings for entry in tuned.entries()}
    assert launched["conv_forward"]["TRANSPOSED"] == stored["conv", "forward"]["transposed"] is False


BLOCKS = {
    "stem": (lambda: unit(3, 32, 3, stride=2), 3, True),
    "strided": (lambda: unit(32, 32, 3, stride=2), 32, True),
    "folded, with a residual": (lambda: Bottleneck(64, 16), 64, True),
    "inference": (lambda: cw.nn.ResNetUnit(32, 32, 1).eval(), 32, False),
    "depthwise in a unit": (lambda: unit(8, 8, 3, groups=8), 8, True),
    "depthwise by itself": (lambda: nn.Conv2d(8, 8, 3, stride=2, groups=8), 8, True),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_every_candidate_is_right(monkeypatch, always_gram, name):
    """The search passes over a candidate that raises or is wrong, so only this test would show one."""
    build, channels, differentiate = BLOCKS[name]
    trials, place = [], torch.device(DEVICE)
    monkeypatch.setattr(tune, "_search_all", lambda found, progress: trials.extend(found))
    with cw.backend("triton"), torch.set_grad_enabled(differentiate):
        cw.tune(randomized(build()).half(), feature_map(2, channels, 7, 6, dtype=torch.float16))
    # A bottleneck's other passes are like those of the other blocks.
    trials = [trial for trial in trials if name != "folded, with a residual" or "epilogue" in trial.key["problem"]]
    assert trials
    for trial in trials:
        tuner.compile_ahead(trial)
    for trial in trials:
        usual, *others = map(trial.build, trial.candidates)
        expected = tuner._results(trial, usual, place)
        assert len(others) >= 3
        for run in others + [trial.vendor] * bool(trial.vendor):
            assert tuner._is_right(trial, run, expected, place, 1), trial.key


@pytest.mark.gpu
def test_real_timings_never_choose_a_slower_tile():
    model, x = randomized(unit(64, 64, 1)), feature_map(64, 64, 56, 56, dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        assert cw.tune(model, x, progress=False).tuned == 3
    assert all(0 < entry.microseconds <= entry.untuned_microseconds for entry in tuned.entries())
    assert_step_conforms(model, x, backend=None, autocast=torch.bfloat16)


def planned_on_hopper(batch):
    model = cw.fuse(small()[:2].to("meta", torch.bfloat16))
    x = torch.empty(batch, 8, 56, 56, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with planning_for(DEVICES["sm_90"]) as listing, cw.record() as calls:
        model(x).sum().backward()
        model[0].requires_grad_(False)  # depthwise's weight gradient runs by itself where its input needs none
        model(x.detach()).sum().backward()
    return {launch.kernel.__name__: launch.arguments for launch, _ in listing.launches}, calls


def test_plans_stored_by_the_first_release_still_serve(monkeypatch):
    monkeypatch.setattr(tuned, "triton_release", lambda: "3.6")
    shutil.copytree(Path(__file__).with_name("tuned_plans_v1"), tuned.folder())
    for batch, is_tuned in (8, True), (10, True), (16, False):
        launched, calls = planned_on_hopper(batch)
        assert (launched.get("conv_forward", {}).get("num_stages") == 5) == is_tuned
        assert (launched["depthwise_sliding_weight_gradient"]["maxnreg"] == 200) == is_tuned
        assert ("tuning found the vendor faster" in {call.reason for call in calls}) == is_tuned


def test_without_our_kernels_there_is_nothing_to_tune():
    with cw.backend("reference"):
        report = cw.tune(small(), feature_map(2, 8, 6, 6))
    assert report.passes == 0 and "Nothing to tune" in str(report) and not tuned.folder().exists()


def test_bad_arguments():
    with pytest.raises(ValueError, match="inputs: expected"):
        cw.tune(small())
    with pytest.raises(TypeError, match="model: expected"):
        cw.tune(torch.relu, torch.ones(1))
