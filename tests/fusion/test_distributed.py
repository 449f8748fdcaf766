import os
import re
import socket
import subprocess
import sys

import pytest

from tests.support.checks import DEVICE
from tests.support.targets import ROOT


def torchrun(*program):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}", *program]
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def test_two_ranks():
    assert torchrun("-m", "tests.fusion.ranks").count("passed") == 2 * (4 if DEVICE == "cpu" else 3)


@pytest.mark.slow
def test_the_example_learns():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", torchrun("examples/distributed.py"))]
    assert len(losses) == 5 and losses[-1] < losses[0]
