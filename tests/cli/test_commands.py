import importlib
import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import convweld as cw
from convweld.bench import models, results, sides, zoo
from convweld.cli import main
from convweld.runtime import device, tuned

GPU = torch.cuda.is_available()
without_gpu = pytest.mark.skipif(GPU, reason="describes a machine with no GPU")
TINY = "--model timm/test_resnet --batch 4 --size 64"


@pytest.fixture
def convweld(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder. Any exception but an exit fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, status=0):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        out, err = (re.sub(r"\x1b\[[\d;]*m", "", text) for text in capsys.readouterr())
        assert ended.value.code == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run


def figures(text, title):
    line = next(line for line in text.splitlines() if title in line)
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*", line)]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "demo bench explain compare info"),
        ("demo", "--model --data --steps"),
        ("explain", "MODEL --size --shape --details"),
        ("compare", "MODEL --shape --inference"),
        ("bench", "models softmax depthwise table"),
        ("bench models", "--peers --graph --out"),
        ("bench softmax", "--quick --out"),
    ],
)
def test_help(convweld, command, words):
    shown = convweld(f"{command} --help").out
    assert all(word in shown for word in words.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("demo --model resnet5", "unknown model 'resnet5': did you mean resnet50"),
        ("explain timm/zzz", "unknown model 'timm/zzz'"),
        ("explain fasterrcnn_resnet50_fpn", "unknown model"),
        ("bench --model resnet18 --model zzz", "unknown model 'zzz'"),
        ("explain squeezenet1_1 --size 2", "cannot run squeezenet1_1 on an input of (2, 3, 2, 2)"),
        ("demo --model ultralytics/yolo11n", "the demo trains classifiers and segmenters"),
        ("demo --model resnet18 --task segmentation", "resnet18 is for classification"),
        ("demo --model fcn_resnet50 --data .", "a segmenter learns drawn shapes"),
        ("demo --task segmentation --size 8", "need at least 32"),
        ("explain absent.nets:Net", "No module named 'absent'"),
        ("compare torch.nn:Absent", "cannot import torch.nn:Absent: AttributeError"),
        ("tune nets.py:Net", "expected package.module:Factory"),
        ("explain torch.nn:Conv2d", "cannot be called with no arguments"),
        ("explain os:getcwd", "expected a torch.nn.Module, or something that returns one; got str"),
        ("explain torch.nn:ReLU --shape 2x3", "--shape: expected positive sizes"),
        ("explain torch.nn:ReLU --shape 2,0", "--shape: expected positive sizes"),
        ("explain torch.nn:ReLU --shape 2,3 --batch 4", "cannot go with --batch"),
        ("compare torch.nn:ReLU --shape 2,3 --shape 4", "on an input of (2, 3) and (4,): TypeError"),
        ("bench --model resnet18:4", "--model: expected NAME or NAME:BATCHxSIZE"),
        ("bench --model resnet18:0x64", "--model: expected NAME or NAME:BATCHxSIZE"),
        ("bench convergence --model fcn_resnet50 --size 8", "need at least 32"),
        ("demo --model r3d_18", "trains on labelled 2-D images"),
        ("bench convergence --model nnunet/plain-3d", "trains on labelled 2-D images"),
        ("bench convergence --model diffusers/sd-vae", "trains on labelled 2-D images"),
        ("bench --model resnet18 --model diffusers/sd-vae-decoder:1x100", "a multiple of 8; got 100"),
        ("explain monai/zzz", "did you mean monai/segresnet, monai/unet, monai/basicunet?"),
        ("demo --data absent", "absent is not a folder"),
        ("demo --data .", "found 0 in 0"),
        ("bench --peers eager,jax", "--peers: expected"),
        ("bench jobs --job all", "--job: expected one of"),
        ("bench convergence --data absent", "cannot read Fashion-MNIST in absent"),
        ("bench convergence --plot curves.txt", "--plot: expected"),
        ("bench coverage --model zzz", "unknown model 'zzz'"),
        ("bench --out .", "--out: cannot write"),
        ("bench softmax --out list.json/inside.json", "--out: cannot write"),
        ("bench table absent.json", "cannot read absent.json"),
        ("bench table cut.json", "cannot read cut.json"),
        ("bench table list.json", "not a results file"),
        ("bench table bare.json", "incomplete"),
        pytest.param("bench --graph", "--graph needs a GPU", marks=without_gpu),
        pytest.param("bench softmax --quick", "needs a GPU", marks=without_gpu),
        pytest.param("bench group-norm", "needs a GPU", marks=without_gpu),
        pytest.param("bench convolution", "needs a GPU", marks=without_gpu),
        pytest.param("bench depthwise", "needs a GPU", marks=without_gpu),
    ],
)
def test_a_mistake_gets_one_line(convweld, tmp_path, line, message):
    for name, text in {"cut": '{"format"', "list": "[]", "bare": '{"format": 1, "suite": "models"}'}.items():
        (tmp_path / f"{name}.json").write_text(text)
    shown = convweld(line, status=1)
    assert not shown.out and shown.err.startswith("error: ") and shown.err.count("\n") == 1 and message in shown.err


@pytest.mark.parametrize(
    ("line", "module", "package"),
    [
        ("explain resnet18", "torchvision", "torchvision"),
        ("bench --model timm/resnet18", "timm", "timm"),
        ("explain smp/unet-resnet18", "segmentation_models_pytorch", "segmentation-models-pytorch"),
        ("explain diffusers/sd-vae", "diffusers", "diffusers"),
        ("explain monai/unet", "monai.networks.nets", "monai"),
        ("demo", "sklearn.datasets", "scikit-learn"),
    ],
)
def test_a_missing_extra_is_named(convweld, monkeypatch, line, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {package}" in convweld(line, status=1).err


def test_a_model_may_have_a_batch_and_size_of_its_own(convweld, monkeypatch):
    seen = []
    monkeypatch.setattr(
        models, "run", lambda command, cases, *_, **__: seen.extend(cases) or results.report("", "", [])
    )
    convweld("bench --model resnet18:3x40 --model resnet34 --batch 5 --size 32")
    assert [(case.model, case.batch, case.size) for case in seen] == [("resnet18", 3, 40), ("resnet34", 5, 32)]


def test_the_default_layout_reaches_the_cases_and_the_command(convweld, monkeypatch):
    seen = []
    monkeypatch.setattr(
        models, "run", lambda command, cases, *_, **__: seen.extend(cases) or results.report("", command, [])
    )
    assert " --default-layout` on" in convweld("bench --default-layout").out and seen[0].default_layout


def test_explain_gives_a_video_model_clips(convweld, monkeypatch):
    shapes, model = set(), torch.nn.Conv3d(3, 4, 1)
    monkeypatch.setattr(zoo, "create", lambda name: model)
    monkeypatch.setattr("convweld.fusion.api.explain", lambda model, clips: shapes.add(clips.shape))
    convweld("explain r3d_18 --size 8")
    assert shapes == {(2, 3, 16, 8, 8)}


def test_info(convweld, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "kernels")
    shown = convweld("info").out
    assert cw.__version__ in shown and torch.__version__ in shown and re.search("Kernel cache +kernels", shown)
    assert re.search("triton +serves .*batch_norm" if GPU else "triton +unavailable", shown)
    assert re.search("reference +serves .*batch_norm", shown)


def test_info_says_when_launches_are_slow(convweld, monkeypatch):
    assert re.search("Launches +direct", convweld("info").out)
    monkeypatch.setattr("convweld.runtime.launcher.triton_release", lambda: "4.2")
    assert re.search("Launches +slower.*Triton 4.2", convweld("info").out)


def test_info_without_triton(convweld, monkeypatch):
    monkeypatch.setattr(device, "has_triton", lambda: False)
    monkeypatch.setattr(importlib.import_module("convweld.cli.info"), "has_triton", lambda: False)
    shown = convweld("info").out
    assert "unavailable: Triton is not installed" in shown and re.search("Kernel cache +none", shown)


def test_explain(convweld):
    shown = convweld("explain resnet18 --size 32 --details").out
    assert re.search("20 of 20", shown) and "layer4" in shown


NETS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, gain=1):
        super().__init__()
        self.conv, self.norm, self.gain = nn.LazyConv2d(8, 3, bias=False), nn.BatchNorm2d(8), gain

    def forward(self, x, z):
        return (self.norm(self.conv(x)) + z) * (self.gain if torch.compiler.is_compiling() else 1)

def wrong():
    return Net(2)
"""


def test_a_model_of_the_users_from_the_current_folder(convweld, tmp_path):
    (tmp_path / "users_project").mkdir()
    (tmp_path / "users_project/nets.py").write_text(NETS)
    shapes = "--shape 2,5,6,6 --shape 2,8,4,4"
    shown = convweld(f"explain users_project.nets:Net {shapes}").out
    assert "Net: 1 of 1 batch norms fused" in shown and "users_project/nets.py:11: return (self.norm" in shown
    shown = convweld(f"compare users_project.nets:Net {shapes}").out
    assert "agrees with stock" in shown and "Error in gradients" in shown and ("×" in shown) == GPU
    shown = convweld(f"compare users_project.nets:wrong {shapes} --inference", status=1).out
    assert "first at the forward of Net" in shown and "only forward ran" in shown
    assert ("Tuned" if GPU else "Nothing to tune") in convweld(f"tune users_project.nets:Net {shapes}").out


def test_the_demo_trains_a_segmenter_on_drawn_shapes(convweld, monkeypatch):
    def create(name, classes, seed):
        return torch.nn.Sequential(torch.nn.Conv2d(3, classes, 3, padding=1), torch.nn.BatchNorm2d(classes))

    monkeypatch.setattr(zoo, "create", create)
    shown = convweld("demo --task segmentation --steps 3 --batch 4 --size 32").out
    stock, fused = figures(shown, "First loss")
    assert "Drawn shapes: 5 classes" in shown and fused == pytest.approx(stock, rel=3e-2 if GPU else 1e-4)
    assert all(0 < score < 100 for score in figures(shown, "Held-out mean IoU")) and ("× the speed" in shown) == GPU


def test_the_demo_learns_the_digits_alike_on_both_sides(convweld):
    with cw.record() as calls:
        shown = convweld("demo --model timm/test_resnet --steps 60 --batch 32 --size 32").out
    assert any(call.op == "batch_norm" and call.direction == "backward" for call in calls)
    stock, fused = figures(shown, "First loss")
    assert fused == pytest.approx(stock, rel=3e-2 if GPU else 1e-4)
    assert max(figures(shown, "Final loss")) < 0.5 * stock
    assert min(figures(shown, "Held-out accuracy")) > 70
    assert min(figures(shown, "Images a second")) > 0
    assert ("No speed-up is to be had here" in shown) != GPU


def test_the_demo_trains_on_a_small_folder_and_names_a_bad_file(convweld, tmp_path):
    image = pytest.importorskip("PIL.Image")
    for index in range(6):
        (tmp_path / f"pets/{index % 2}").mkdir(parents=True, exist_ok=True)
        image.new("L", (9, 9), 40 * index).save(tmp_path / f"pets/{index % 2}/{index}.png")
    (tmp_path / "pets/0/bad.png").touch()
    shown = convweld("demo --model timm/test_resnet --data pets --steps 1 --size 32")
    assert "bad.png" in shown.err and "2 classes, 5 images to train on, 1 held out" in shown.out


def test_bench_runs_models_and_its_file_gives_the_same_table(convweld, tmp_path):
    shown = convweld(f"bench {TINY} --peers eager --dtype float32 --seconds 0 --out new/results.json").out
    assert ("speed-up" in shown) == bool(re.search(r"\d\.\d\d×", shown)) == GPU
    assert shown.count("passed") == 2 and shown == convweld("bench table new/results.json").out
    command = json.loads((tmp_path / "new/results.json").read_text())["command"]
    assert command == f"convweld bench models {TINY} --dtype float32 --peers eager --seconds 0"


def test_bench_fails_when_its_check_does(convweld, monkeypatch):
    monkeypatch.setattr(sides, "fuse", lambda model, **_: lambda images: -model(images))
    assert "convweld: failed the check" in convweld(f"bench {TINY} --peers none --seconds 0", status=1).err


@pytest.mark.parametrize("name", ["softmax", "depthwise", "cross-entropy", "group-norm", "convolution"])
def test_an_op_suite_is_run_saved_and_shown(convweld, monkeypatch, name):
    suite = SimpleNamespace(
        run=lambda command, quick=False: results.report(name.replace("-", "_"), command, [{"quick": quick}]),
        table=lambda report: f"{report['command']}: {report['rows']}",
    )
    monkeypatch.setitem(sys.modules, f"convweld.bench.{name.replace('-', '_')}", suite)
    shown = convweld(f"bench {name} --quick --out results.json").out
    assert shown == f"convweld bench {name} --quick: [{{'quick': True}}]\n" == convweld("bench table results.json").out


def test_tune_then_list_and_clear(convweld, monkeypatch):
    layers = torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8)
    monkeypatch.setattr(zoo, "create", lambda name: torch.nn.Sequential(*layers))
    assert convweld("cache").out.startswith("Tuned plans: 0 in")
    with cw.backend("triton"):
        assert "Tuned 1 of 1 passes" in convweld("tune resnet18 --batch 1 --size 6 --dtype float16 --inference").out
    (tuned.folder() / "stray.json").write_text("{")
    shown = convweld("cache list")
    assert "conv forward, 3→8, 3×3 at stride 1×1, about 16 pixels, float16" in shown.out and "ignored: 1" in shown.err
    assert re.search("Tuned plans +1 in", convweld("info").out)
    assert "Removed 2" in convweld("cache clear").out and "0 in" in convweld("cache").out
