"""Every depthwise kernel compiles for NVIDIA and AMD, within their limits."""

import pytest
import torch

from convweld.runtime import context
from tests.ops.depthwise.support import LAYOUTS_3D, evaluate, ours, unit_passes
from tests.support.targets import assert_compiles


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def workload():
    x, weight = empty(64, 96, 56, 56), empty(96, 1, 5, 5)
    passes = unit_passes(x, weight, "triton", moments=True, stride=(2, 2), padding=((2, 2), (2, 2)))
    passes.forward.run(*passes.prepare(x, weight))
    with context.backend("triton"):
        x = empty(64, 96, 56, 56, dtype=torch.float16).contiguous(memory_format=torch.channels_last)
        evaluate(ours, (x, empty(96, 1, 1, 3, dtype=torch.float16)), x, padding="same")
        x = empty(64, 128, 56, 56).contiguous(memory_format=torch.channels_last)
        evaluate(ours, (x, empty(128, 1, 31, 31)), x, padding=15)
        x, weight = empty(70001, 3, 40000, dtype=torch.float32), empty(6, 1, 3, dtype=torch.float32)
        evaluate(ours, (x, weight), empty(70001, 6, 40000), padding=1)


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.slow), "gfx942"])
def test_compiles(arch):
    names = "sliding sliding_weight_gradient banded banded_weight_gradient bands planes general general_weight_gradient"
    expected = {f"depthwise_{name}" for name in [*names.split(), "add_parts"]}
    assert assert_compiles(workload, arch) == expected | {"transpose"}


def workload_3d():
    """Words of channels, words of columns, single numbers, and the general kernels."""
    with context.backend("triton"):
        for layout, width, filters in (("channels_last", 2, 6), ("nchw", 4, 6), ("nchw", 1, 6), ("nchw", 4, 12)):
            x = empty(2, 6, 5, 2, width).contiguous(memory_format=LAYOUTS_3D[layout])
            evaluate(
                ours, (x, empty(filters, 1, 2, 1, 2)), empty(2, filters, 3, 2, width), stride=(2, 1, 1), padding="same"
            )


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_compiles_in_3d(arch):
    names = "blocked blocked_weight_gradient general general_weight_gradient add_parts"
    assert assert_compiles(workload_3d, arch) == {f"depthwise_{name}" for name in names.split()}
