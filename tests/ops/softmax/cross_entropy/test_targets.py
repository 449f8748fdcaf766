"""The kernels compile for real devices."""

import pytest
import torch

import convweld as cw
from tests.support.targets import assert_compiles


def workload():
    for shape in (4096, 21), (64, 50257), (2**22, 150, 4):
        logits = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
        labels = torch.empty(shape[:1] + shape[2:], dtype=torch.int64, device="meta")
        cw.cross_entropy(logits, labels, torch.empty(shape[1], device="meta"), label_smoothing=0.1).backward()


@pytest.mark.parametrize("arch", [pytest.param("sm_90", marks=pytest.mark.slow), "gfx942"])
def test_compiles(arch):
    names = {f"cross_entropy_{name}" for name in ("rows", "total", "gradient", "packed_gradient")}
    assert assert_compiles(workload, arch) == names
