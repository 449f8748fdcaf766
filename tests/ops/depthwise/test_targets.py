"""Every depthwise kernel compiles for NVIDIA and AMD, within their limits."""

import pytest
import torch

from convweld.runtime import context
from tests.ops.depthwise.support import evaluate, ours, unit_passes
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
    assert assert_compiles(workload, arch) == {f"depthwise_{name}" for name in [*names.split(), "add_parts"]}
