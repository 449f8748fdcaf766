"""A kernel that cannot be built never stops training."""

import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torchvision.ops import SqueezeExcitation

import convweld as cw
from convweld.graph import planner
from convweld.ops.conv.configs import Tile
from convweld.runtime import errors, plans, registry
from convweld.runtime.errors import BackendError, BuildError, Fault
from convweld.runtime.launcher import Launch
from tests.support.checks import DEVICE, backends
from tests.support.training import assert_step_conforms, feature_map, randomized, step

CAUSE = "OutOfResources: out of resource: shared memory"


@pytest.fixture
def breaking(monkeypatch):
    """`breaking(prefix)` makes the kernels with such names fail. The interpreter is chosen as a GPU's kernels are."""
    broken = []

    def guarded(method):
        def call(launch, *arguments):
            if launch.kernel.__name__.startswith(tuple(broken)):
                raise BuildError(Fault("OutOfResources", CAUSE))
            return method(launch, *arguments)

        return call

    for name in "build", "__call__":
        monkeypatch.setattr(Launch, name, guarded(getattr(Launch, name)))
    for module in planner, registry:
        monkeypatch.setattr(module, "triton_refusals", lambda device, requested: [])
    monkeypatch.setattr(errors, "_warned", set())
    plans.cache.clear()
    yield broken.append
    plans.cache.clear()


def network():
    layers = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU()
    return randomized(nn.Sequential(*layers, nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)))


def checked_step(model, x):
    """Against stock, with the warnings that it gave."""
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        calls = assert_step_conforms(model, x, backend=None, autocast=torch.bfloat16)
    assert [CAUSE in str(each.message) for each in given if "convweld" in str(each.message)] == [True]
    return calls


def test_a_convolution_falls_back_to_the_vendor_and_its_norm_stays_ours(breaking):
    breaking("conv_weight_gradient")
    model, x = network(), feature_map(3, 8, 8, 8, dtype=torch.bfloat16)
    calls = checked_step(model, x)
    assert backends(calls, "conv") == {"vendor"} and backends(calls, "batch_norm") == {"triton"}
    with torch.autocast(DEVICE, torch.bfloat16):
        assert CAUSE in str(cw.explain(model, x))


def test_only_the_layer_whose_backward_fails_takes_the_reference(breaking):
    breaking("norm_pool_input_gradient")
    calls = checked_step(network(), feature_map(3, 8, 8, 8, dtype=torch.bfloat16))
    norms = [call for call in calls if (call.op, call.direction) == ("batch_norm", "forward")]
    assert [call.backend for call in norms] == ["triton", "reference"] and CAUSE in norms[1].reason


@pytest.mark.parametrize(
    ("layer", "kernel", "op", "direction"),
    [
        (lambda: nn.Conv2d(8, 8, 3, groups=8), "depthwise", "depthwise", "forward"),
        (lambda: nn.Conv2d(8, 8, 3, groups=8), "depthwise_sliding_weight", "depthwise", "backward"),
        (lambda: nn.Softmax(1), "softmax", "softmax", "backward"),
        (lambda: SqueezeExcitation(8, 2), "excite_scale", "squeeze_excite", "forward"),
    ],
)
def test_an_op_by_itself_falls_back(breaking, layer, kernel, op, direction):
    breaking(kernel)
    calls = checked_step(nn.Sequential(layer()).to(DEVICE), feature_map(3, 8, 6, 6, dtype=torch.bfloat16))
    fallen = [call for call in calls if (call.op, call.direction) == (op, direction) and CAUSE in call.reason]
    assert fallen and all(call.backend != "triton" for call in fallen)


def test_a_repeated_small_softmax_falls_back_every_time(breaking):
    breaking("softmax")
    x = torch.randn(3, 11, device=DEVICE)
    with pytest.warns(match=CAUSE):
        for _ in range(3):
            torch.testing.assert_close(cw.softmax(x), x.softmax(-1))


@pytest.mark.parametrize("kernel", ["cross_entropy_total", "cross_entropy_packed_gradient"])
def test_either_pass_of_a_cross_entropy_falls_back_alone(breaking, kernel):
    breaking(kernel)
    logits, labels = torch.randn(3, 11, device=DEVICE, requires_grad=True), torch.tensor([1, -100, 7], device=DEVICE)
    with pytest.warns(match=CAUSE), cw.record() as calls:
        losses = cw.cross_entropy(logits, labels), nn.functional.cross_entropy(logits, labels)
        torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in losses))
    assert backends(calls, "cross_entropy") == {"triton", "reference"}


def test_the_users_own_compile_falls_back(breaking):
    breaking("norm_pool_input_gradient")
    stock, x = network(), feature_map(3, 8, 8, 8)
    fused = cw.fuse(copy.deepcopy(stock))
    with pytest.warns(match=CAUSE):
        found = step(fused, [x], forward=torch.compile(fused, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(found, step(stock, [x]), rtol=1e-3, atol=1e-4)


def test_a_named_back_end_raises_before_anything_changes(breaking):
    breaking("norm_pool_input_gradient")
    breaking("softmax")
    model, x = cw.fuse(network()), feature_map(3, 8, 8, 8)
    for call in model, cw.softmax:
        with cw.backend("triton"), pytest.raises(BackendError, match=CAUSE):
            call(x)
    assert model[1].num_batches_tracked == 0


WITHOUT_A_COMPILER = """
import copy, runpy, sys, torch, convweld as cw
from torch import nn

torch.backends.cudnn.allow_tf32 = False
stock = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, groups=8), nn.Softmax(1)).cuda()
fused, x = cw.fuse(copy.deepcopy(stock)), torch.randn(2, 8, 9, 9, device="cuda")
for model in stock, fused, stock, fused:
    model(x).square().sum().backward()
torch.testing.assert_close(fused[0].weight.grad, stock[0].weight.grad, rtol=1e-3, atol=1e-4)
assert "C compiler" in str(cw.explain(fused, x))
sys.argv[1:] = ["info"]
runpy.run_module("convweld", run_name="__main__")
"""


@pytest.mark.gpu
def test_with_no_c_compiler_training_goes_on_and_one_warning_names_it(tmp_path):
    slim = {"CC": "no-such-compiler", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", WITHOUT_A_COMPILER]
    done = subprocess.run(command, env=os.environ | slim, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Warning: convweld falls back") == 1 and "no-such-compiler" in done.stderr
    assert "unavailable: a kernel cannot be built" in done.stdout


@pytest.mark.gpu
def test_a_tile_that_does_not_fit_falls_back(monkeypatch):
    huge = Tile(256, 256, 128, 256, 6, 1)
    monkeypatch.setattr("convweld.ops.conv.choice.tile", lambda problem, stage: huge)
    monkeypatch.setattr(errors, "_warned", set())
    model = randomized(nn.Sequential(nn.Conv2d(256, 256, 3, bias=False), nn.BatchNorm2d(256))).requires_grad_(False)
    x = feature_map(2, 256, 11, 13, dtype=torch.bfloat16)
    with pytest.warns(match="shared memory"):
        calls = assert_step_conforms(model, x, backend=None, autocast=torch.bfloat16, differentiate=False)
    assert backends(calls, "conv") == {"vendor"}
