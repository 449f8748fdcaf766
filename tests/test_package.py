"""What users install: the wheel, away from the checkout."""

import importlib.util
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import convweld

ROOT = Path(__file__).parents[1]

WITHOUT_TRITON = """
import copy, runpy, sys
sys.modules["triton"] = None
import torch
from torch import nn
import convweld as cw

assert cw.__file__.startswith(sys.argv[1]), cw.__file__
assert not {"torchvision", "timm", "sklearn", "typer", "ultralytics"} & set(sys.modules)
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False
stock = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()).to(device)
fused, images = cw.fuse(copy.deepcopy(stock)), torch.randn(2, 3, 8, 8, device=device)
with cw.record() as calls:
    for model in stock, fused:
        model(images).square().mean().backward()
assert any(call.op == "batch_norm" for call in calls) and all(call.backend != "triton" for call in calls), calls
torch.testing.assert_close(fused[0].weight.grad, stock[0].weight.grad)
sys.argv[1:] = ["info"]
runpy.run_module("convweld", run_name="__main__")
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", str(folder), str(ROOT)]
    if importlib.util.find_spec("hatchling"):
        command.append("--no-build-isolation")
    environment = {**os.environ, "PIP_RETRIES": "0", "PIP_DEFAULT_TIMEOUT": "15"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if "No matching distribution found for hatchling" in done.stdout + done.stderr:
        pytest.skip("the build back end is not installed, and pip cannot fetch it")
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = folder.glob("convweld-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_the_wheel_holds_every_file_and_the_command(unpacked):
    assert files(unpacked / "convweld") == files(ROOT / "src/convweld")
    metadata = unpacked / f"convweld-{convweld.__version__}.dist-info"
    assert set(unpacked.iterdir()) == {unpacked / "convweld", metadata}
    assert "convweld = convweld.cli:main" in (metadata / "entry_points.txt").read_text()


def test_the_wheel_works_elsewhere_and_without_triton(unpacked, tmp_path):
    command = [sys.executable, "-c", WITHOUT_TRITON, str(unpacked)]
    environment = {**os.environ, "PYTHONPATH": str(unpacked)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Triton is not installed" in done.stdout


def test_the_versions_agree():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == convweld.__version__
