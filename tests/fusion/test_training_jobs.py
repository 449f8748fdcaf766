"""What real training scripts do around a model: loss scaling, graphs, determinism, changing sizes, ONNX."""

import copy
import random
from collections import defaultdict

import pytest
import torch
import torchvision
import triton.language as tl
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock

import convweld as cw
from convweld.graph import precompile
from convweld.runtime import plans
from convweld.runtime.execute import RUNS_BEFORE_REPLAY
from convweld.runtime.launcher import Launch
from convweld.runtime.precompile import planning_for
from convweld.runtime.torch_compat import tree_leaves
from tests.support.checks import DEVICE, backends
from tests.support.targets import DEVICES
from tests.support.training import feature_map, randomized, step


def network():
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4), nn.LogSoftmax(1)
    return randomized(nn.Sequential(*stem, BasicBlock(8, 8), InvertedResidual(8, 8, 1, 2), *head))


def images(side=10):
    return feature_map(4, 3, side, side, channels_last=False)


def test_grad_scaler_skips_the_step_that_overflows_and_takes_the_next():
    stock, x = network(), images()
    fused, outcomes = cw.fuse(copy.deepcopy(stock)), []
    for model in stock, fused:
        # The head stays in float32 and is not trained, so only the convolutions' gradients can report the overflow.
        optimizer, before = torch.optim.SGD(model[:6].parameters(), 0.1), model[0].weight.clone()
        scaler, changed = torch.amp.GradScaler(DEVICE, init_scale=2.0**30, backoff_factor=2.0**-24), []
        with cw.backend("triton"), cw.record() as calls:
            for _ in range(2):
                optimizer.zero_grad()
                with torch.autocast(DEVICE, torch.float16):
                    features = model[:6](x)
                scaler.scale(model[6:](features.float())[:, 0].mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                changed.append(not torch.equal(model[0].weight, before))
        assert changed == [False, True] and scaler.get_scale() == 64
        outcomes.append(model[0].weight - before)
    assert backends(calls, "conv") == backends(calls, "batch_norm") == {"triton"}
    assert (outcomes[1] - outcomes[0]).norm() < 0.1 * outcomes[0].norm()


def test_strict_deterministic_mode_gives_the_same_bits():
    torch.use_deterministic_algorithms(True)
    model, x = network()[:6], images()
    with cw.backend(None if DEVICE == "cuda" else "triton"), cw.record() as calls:
        first, second = (step(cw.fuse(copy.deepcopy(model)), [x], torch.float16) for _ in range(2))
    assert backends(calls, "batch_norm") == backends(calls, "depthwise") == {"triton"}
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def training_step(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def run():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = model(x)[:, 0].mean()
        loss.backward()
        optimizer.step()

    return run


@pytest.mark.gpu
@pytest.mark.parametrize("warm_ups", [0, RUNS_BEFORE_REPLAY - 1, RUNS_BEFORE_REPLAY])
def test_a_captured_step_trains_as_eager_steps_do(warm_ups):
    """The capture meets a shape with no plan, the run after which it is written out for replay, or a replayed one."""
    plans.cache.clear()
    captured, x = cw.fuse(network()), images(14)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        training_step(captured, images())()  # cuBLAS, for the head, cannot start inside a capture
        run, graph = training_step(captured, x), torch.cuda.CUDAGraph()
        for _ in range(warm_ups):
            run()
        eager = copy.deepcopy(captured)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            run()
        for _ in range(3):
            x.normal_()
            graph.replay()
            with cw.record() as calls:
                training_step(eager, x)()
        torch.testing.assert_close(captured.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert {call.backend for call in calls if "softmax" not in call.op} == {"triton"}  # a small one is the vendor's


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    plans.cache.clear()
    run = training_step(cw.fuse(network()), images())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with cw.record() as calls:
            for _ in range(RUNS_BEFORE_REPLAY + 2):  # the first step, planned ones, and replayed ones
                run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert {call.backend for call in calls if "softmax" not in call.op} == {"triton"}  # a small one is the vendor's


def variant(launch, leading):
    """All that Triton compiles a kernel for: its pointers' dtypes, and every argument but its run-time sizes."""
    kinds = launch.kernel.fn.__annotations__
    fixed = [item for item in launch.arguments.items() if kinds.get(item[0]) not in (tl.int32, tl.int64)]
    return (
        launch.kernel,
        *(
            given if isinstance(given, torch.dtype) else getattr(given, "dtype", type(given))
            for given in tree_leaves(leading)
        ),
        *fixed,
    )


@pytest.mark.parametrize("frozen", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_new_image_sizes_soon_stop_needing_new_kernels(monkeypatch, frozen):
    monkeypatch.setattr(precompile, "_seen", defaultdict(set))
    monkeypatch.setattr(precompile, "compiles", lambda device: True)
    monkeypatch.setattr(Launch, "compile_ahead", lambda *call: listing.launches.append(call))
    norm = torchvision.ops.FrozenBatchNorm2d if frozen else nn.BatchNorm2d
    with torch.device("meta"):
        model = torchvision.models.resnet.ResNet(torchvision.models.resnet.Bottleneck, [2] * 4, norm_layer=norm)
    backbone = cw.fuse(nn.Sequential(*list(model.children())[:-2]).bfloat16())
    draw, variants, counts = random.Random(0), set(), []
    with planning_for(DEVICES["sm_90"]) as listing:
        for _ in range(50):
            x = torch.empty(2, 3, draw.randint(480, 800), draw.randint(640, 1333), device="meta").bfloat16()
            backbone(x).sum().backward()
            variants.update(variant(*launch) for launch in listing.launches)
            listing.launches.clear()
            counts.append(len(variants))
    assert 0 < counts[19] == counts[-1] < 120, counts


@pytest.mark.parametrize("name", ["resnet50", pytest.param("efficientnet_b0", marks=pytest.mark.slow)])
def test_every_kernel_starts_compiling_before_the_first_launch(monkeypatch, name):
    started = {}
    monkeypatch.setattr(precompile, "_seen", defaultdict(set))
    monkeypatch.setattr(precompile, "compiles", lambda device: True)
    monkeypatch.setattr(Launch, "compile_ahead", lambda *call: started.setdefault(variant(*call), len(made.launches)))
    with torch.device("meta"):
        model = cw.fuse(torchvision.models.get_model(name).bfloat16())
    with planning_for(DEVICES["sm_90"]) as made:
        model(torch.empty(256, 3, 224, 224, device="meta").bfloat16()).sum().backward()
    alone = ("excite", "transpose")
    of_regions = {variant(*call) for call in made.launches if not call[0].kernel.__name__.startswith(alone)}
    assert len(of_regions) > 50 and {started.get(each) for each in of_regions} == {0}


def test_onnx_holds_standard_operators_and_gives_stocks_answer(tmp_path):
    onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnxscript"))
    stock, path = network().eval(), tmp_path / "model.onnx"
    torch.onnx.export(cw.fuse(copy.deepcopy(stock)), (images(),), path, input_names=["x"], dynamic_shapes=[{0: "n"}])
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    x = images()[:3]
    found = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.cpu().numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(found), stock(x).cpu(), rtol=1e-4, atol=1e-5)
