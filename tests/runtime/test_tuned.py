"""The folder of tuned plans, under every fault that a disk or a neighbour can bring."""

import json
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import convweld as cw
from convweld.bench import ship, zoo
from convweld.ops.conv import choice
from convweld.ops.conv.configs import Tile
from convweld.ops.conv.problem import ConvProblem
from convweld.runtime import tuned
from convweld.runtime.precompile import planning_for
from tests.support.targets import DEVICES

H100 = DEVICES["sm_90"]


def entry(number=0, device=H100, rows=64):
    key = tuned.key("conv", "forward", device, channels=number, taps=(3, 3))
    return tuned.Entry(key, tuned.Choice("triton", {"rows": rows}), 1.0, 2.0)


@pytest.fixture(autouse=True)
def nothing_in_memory(monkeypatch):
    monkeypatch.setattr(tuned, "_unwritten", {})


def test_an_entry_serves_only_its_own_problem_gpu_and_compiler(monkeypatch):
    assert tuned.choice(entry().key) is None
    tuned.store(entry())
    assert tuned.choice(entry().key) == entry().choice
    assert tuned.choice(entry(1).key) is tuned.choice(entry(device=DEVICES["sm_86"]).key) is None
    assert tuned.choice(entry(device=replace(H100, index=5)).key) == entry().choice
    monkeypatch.setattr(tuned, "triton_release", lambda: "9.9")
    assert tuned.choice(entry().key) is None


def other_format(text):
    record = {**json.loads(text), "format": 2}
    del record["checksum"]
    return json.dumps({**record, "checksum": tuned._digest(record)})


DAMAGE = {
    "truncated": lambda text: text[: len(text) // 2],
    "empty": lambda text: "",
    "a digit changed": lambda text: text.replace('"rows": 64', '"rows": 65'),
    "a list": lambda text: "[1]",
    "a number": lambda text: "1",
    "no fields": lambda text: "{}",
    "deeply nested": lambda text: "[" * 100_000,
    "not text": lambda text: "\xff\xfe\x00",
    "another format": other_format,
    "another problem's": lambda text: (tuned.folder() / tuned.name(entry(1).key)).read_text(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_miss_and_spoils_no_other(damage):
    tuned.store(entry(0))
    tuned.store(entry(1))
    path = tuned.folder() / tuned.name(entry(0).key)
    path.write_text(DAMAGE[damage](path.read_text()), encoding="latin-1")
    assert tuned.choice(entry(0).key) is None and tuned.choice(entry(1).key) == entry(1).choice
    assert list(tuned.entries()).count(None) == 1
    tuned.store(entry(0))
    assert tuned.choice(entry(0).key) == entry(0).choice


def test_settings_that_the_kernel_does_not_have_are_a_miss():
    usual = Tile(128, 128, 64, 128, 3)
    tuned.store(entry())
    assert tuned.settings_for(entry().key, usual) == usual._replace(rows=64)
    tuned.store(entry()._replace(choice=tuned.Choice("triton", {"rows": 64, "unknown": 1})))
    assert tuned.settings_for(entry().key, usual) == usual


def test_a_folder_that_cannot_be_written_warns_once_and_the_plans_still_serve(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CONVWELD_CACHE_DIR", str(tmp_path / "file/cache"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tuned.store(entry(0))
        tuned.store(entry(1))
    assert len(caught) == 1 and "CONVWELD_CACHE_DIR" in str(caught[0].message)
    assert tuned.choice(entry(1).key) == entry(1).choice and tuned.choice(entry(2).key) is None


def test_the_default_folder_is_the_platforms(monkeypatch):
    platformdirs = pytest.importorskip("platformdirs")
    monkeypatch.delenv("CONVWELD_CACHE_DIR")
    assert tuned.folder() == Path(platformdirs.user_cache_dir("convweld", False), "plans", "v1")


WRITERS = """
import os, signal
from tests.runtime.test_tuned import entry, tuned

def write(rank):
    for number in range(20):
        tuned.store(entry(number, rows=rank))
        assert tuned.choice(entry(number).key)
    if rank == 0:  # killed with its draft written, just before the rename
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        tuned.store(entry(0, rows=-1))
    os._exit(0)

ranks = [os.fork() or write(rank) for rank in range(8)]
assert [os.waitpid(rank, 0)[1] for rank in ranks] == [signal.SIGKILL] + [0] * 7
"""


def test_eight_processes_write_to_one_new_folder_and_one_is_killed():
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}" + WRITERS], cwd=root, check=True)
    assert all(tuned.choice(entry(number).key).settings["rows"] in range(8) for number in range(20))
    assert len(list(tuned.folder().glob("*.tmp"))) == 1
    assert tuned.clear() == 20 and not list(tuned.folder().iterdir())


def test_a_shipped_plan_serves_like_cards_until_the_user_has_one(monkeypatch, tmp_path):
    barely = entry(1)._replace(microseconds=1.99)
    ship.write([entry(rows=32), barely, None], tmp_path)
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    monkeypatch.setattr(tuned, "_shipped", tuned._shipped.__wrapped__)
    like, smaller = (entry(device=replace(H100, name="H200", processors=count)).key for count in (132, 114))
    assert tuned.choice(like).settings == {"rows": 32} and tuned.stored(like) is None
    assert tuned.choice(smaller) is tuned.choice(barely.key) is None
    tuned.store(entry(rows=64))
    assert tuned.choice(entry().key).settings == {"rows": 64}
    monkeypatch.setattr(tuned, "triton_release", lambda: "9.9")
    assert tuned.choice(entry().key) is None


def test_each_triton_release_ships_plans_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(tuned, "SHIPPED", tmp_path)
    monkeypatch.setattr(tuned, "_shipped", tuned._shipped.__wrapped__)
    keys = {}
    for release, rows in ("3.6", 32), ("3.8", 16):
        monkeypatch.setattr(tuned, "triton_release", lambda release=release: release)
        ship.write([entry(rows=rows)], tmp_path)
        keys[rows] = entry().key
    assert all(tuned.choice(key).settings == {"rows": rows} for rows, key in keys.items())


LAYER = ConvProblem(H100, torch.bfloat16, (8, 64, 9, 9), (64, 64, 1, 1), torch.float32, (64, 1, 1, 1))


def test_a_key_tells_dilation_groups_rank_and_family_apart():
    line = replace(LAYER, input=(8, 64, 81), weight=(64, 64, 1), stride=(1,), padding=((0, 0),), dilation=(1,))
    problems = [LAYER, replace(LAYER, dilation=(2, 2)), replace(LAYER, groups=2), line]
    keys = [*(choice.key(problem, "forward") for problem in problems), choice.key(LAYER, "forward", "strips")]
    assert len(set(map(tuned.name, keys))) == len(keys)


@pytest.mark.parametrize(("tried", "holds"), [(("general",), False), (("general", "streamed"), True)])
def test_a_verdict_for_the_vendor_hides_no_kernel_that_it_did_not_try(tried, holds):
    tuned.store(tuned.Entry(choice.key(LAYER, "forward"), tuned.Choice("vendor", {}, tried), 1.0, 2.0))
    assert choice.vendor_advantages("forward", LAYER) == ["tuning found the vendor faster"] * holds


@pytest.mark.parametrize("path", sorted(tuned.SHIPPED.glob("sm_90-*.json")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_plans_that_ship_are_found_by_the_layers_that_they_were_tuned_for(monkeypatch, path):
    table = json.loads(path.read_text())
    monkeypatch.setattr(tuned, "triton_release", lambda: table["triton"])
    asked, portable, loaded = set(), tuned._portable, tuned._shipped("sm_90")
    shipped = {portable(table | plan) for plan in table["plans"]}
    monkeypatch.setattr(tuned, "_portable", lambda key: asked.add(portable(key)) or portable(key))
    names = "resnet50", "mobilenet_v2", "convnext_tiny", "resnext50_32x4d", "regnet_y_1_6gf"
    cases = [(zoo.create(name), (256, 3, 224, 224)) for name in names]
    cases.append((zoo.create("ultralytics/yolo11s"), (64, 3, 640, 640)))
    for channels, side in (96, 56), (192, 28), (768, 7):  # ConvNeXt's depthwise layers, with no norm to take their bias
        cases.append((nn.Conv2d(channels, channels, 7, padding=3, groups=channels), (256, channels, side, side)))
    for model, shape in cases:
        x = torch.empty(shape, device="meta", dtype=torch.bfloat16, memory_format=torch.channels_last)
        with planning_for(H100), cw.backend("triton"):
            out = cw.fuse(model.to("meta", torch.bfloat16))(x)
            if isinstance(model, nn.Conv2d):
                out.backward(torch.empty_like(out))
    assert len(shipped) == len(table["plans"]) > 0 and shipped <= asked & loaded.keys()
