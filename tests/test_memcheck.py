"""No kernel reads or writes outside its tensors."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from convweld.runtime.precompile import planning_for
from tests.support import awkward
from tests.support.targets import DEVICES, ROOT

KERNELS = {
    name for path in (ROOT / "src").rglob("*.py") for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())
}
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")


def test_the_workload_reaches_every_kernel():
    with planning_for(DEVICES["sm_90"]) as listing:
        awkward.workload(torch.device("meta"))
    assert {launch.kernel.__name__ for launch, _ in listing.launches} == KERNELS


def memcheck(*options):
    """Without PyTorch's pool, each tensor is an allocation of its own, whose bounds the checker knows."""
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    checker = ["compute-sanitizer", "--tool", "memcheck", "--target-processes", "application-only"]
    checker += ["--padding", "4096", "--error-exitcode", "9", "--report-api-errors", "no"]
    # The default is 10 s, which the imports can exceed. The program then hangs when it starts CUDA.
    checker += ["--launch-timeout", "600"]
    checker += [word for name in KERNELS for word in ("--kernel-name", f"kne={name}")]
    command = [*checker, sys.executable, "-m", awkward.__name__, *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=900)
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer cannot reach this device")
    return done


@pytest.mark.gpu
@needs_sanitizer
def test_memcheck_is_clean():
    done = memcheck()
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[:3000] + done.stderr[-2000:]
    absent = KERNELS - set(done.stdout.partition("launched:")[2].split())
    assert all(
        name.startswith(("pointwise", "grouped", "narrow", "dilated", "prologue", "fold_through")) for name in absent
    )
    assert not absent or torch.cuda.get_device_capability() != (9, 0)


@pytest.mark.gpu
@needs_sanitizer
def test_memcheck_sees_an_overrun():
    assert re.search(r"Invalid __global__ read.*norm_moments", memcheck("--overrun").stdout, re.DOTALL)
