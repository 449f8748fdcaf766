import pytest
import torch

from convweld.ops.batch_norm.problem import Activation, MaxPool, Norm
from convweld.ops.unit.api import run_chain
from convweld.ops.unit.chain import Layer, Pattern, Window
from convweld.runtime.context import backend
from tests.support.targets import DEVICES, assert_compiles

RELU, NONE = Activation("relu"), Activation()


def layer(channels, filters, kernel, stride, dtype, training=True):
    weight = torch.empty(filters, channels, kernel, kernel, device="meta", dtype=dtype, requires_grad=True)
    vectors = [torch.empty(filters, device="meta", requires_grad=index < 2) for index in range(4)]
    counter = torch.empty((), dtype=torch.long, device="meta") if training else None
    window = Window((stride, stride), (kernel // 2, kernel // 2), (1, 1), 1)
    return Layer(weight, None, window, Norm(*vectors, counter, training, 0.1, 1e-5))


def run(pattern, layers, side, adds=False):
    weight = layers[0].weight
    x = torch.empty(256, weight.shape[1], side, side, device="meta", dtype=weight.dtype, requires_grad=side < 224)
    x = x.contiguous(memory_format=torch.channels_last)
    with backend("triton"):
        out = run_chain(pattern, layers, x, x if adds else None)
    if out.requires_grad:
        out.sum().backward()


def workload():
    """A stem, both kinds of block, the widest folded layer, a paired one, odd channels in float32, and inference."""
    half = torch.bfloat16
    run(Pattern((RELU,), pool=MaxPool((3, 3), (2, 2), (1, 1))), [layer(3, 64, 7, 2, half)], 224)
    main = [layer(256, 128, 1, 1, half), layer(128, 128, 3, 2, half), layer(128, 512, 1, 1, half)]
    run(Pattern((RELU, RELU, NONE), True, RELU), [*main, layer(256, 512, 1, 2, half)], 56, adds=True)
    run(Pattern((RELU, NONE), after=RELU), [layer(512, 128, 1, 1, half), main[2]], 28, adds=True)
    run(Pattern((Activation("relu6"),)), [layer(256, 1024, 1, 1, torch.float16)], 14)
    run(Pattern((NONE,), True, RELU), [layer(64, 256, 1, 1, half) for _ in range(2)], 56, adds=True)
    run(Pattern((RELU,)), [layer(256, 64, 1, 1, half)], 56)
    run(Pattern((Activation("gelu"),)), [layer(33, 20, 3, 1, torch.float32)], 28)
    with torch.no_grad():
        run(Pattern((NONE,), after=Activation("silu")), [layer(64, 64, 1, 1, half, training=False)], 28, adds=True)


def deepest_streamed():
    """A frozen norm that gives float32, with a residual in it too, takes the most shared memory."""
    for depth, filters in (256, 128), (256, 64), (192, 128), (64, 128):
        frozen = layer(depth, filters, 1, 1, torch.bfloat16, training=False)
        x, z = (torch.empty(8, channels, 28, 28, device="meta") for channels in (depth, filters))
        with torch.no_grad():
            run_chain(
                Pattern((NONE,), after=RELU),
                [frozen._replace(norm=frozen.norm._replace(promotes=True))],
                x.bfloat16(),
                z,
            )


def test_the_deepest_streamed_tiles_fit():
    assert "pointwise_normalized" in assert_compiles(deepest_streamed, "sm_90")


@pytest.mark.parametrize("arch", DEVICES)
def test_kernels_compile_within_the_targets_limits(arch):
    streamed = {"pointwise_forward", "pointwise_normalized", "pointwise_data_gradient"} if arch == "sm_90" else set()
    assert assert_compiles(workload, arch) == streamed | {
        "conv_pack_stem", "conv_forward", "conv_data_gradient", "conv_weight_gradient", "conv_weight_gradient_sum",
        "norm_finalize", "norm_apply", "norm_pool", "norm_gradient_sums", "norm_gradient_finalize",
        "norm_input_gradient", "norm_pool_input_gradient", "norm_mask_gradient",
        "fold_gram", "fold_moments", "fold_weight_gradient", "fold_correction", "fold_data_gradient",
    }  # fmt: skip
