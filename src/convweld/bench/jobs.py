"""Training jobs other than one classifier at one size: the first step, changing sizes, detection and segmentation."""

import functools
import importlib
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from convweld.bench import check, objective, results, sides, tasks, timing
from convweld.bench.sides import OURS
from convweld.bench.step import Case, Outcome, Step, initial_model, random_batch
from convweld.runtime.execute import RUNS_BEFORE_REPLAY
from convweld.runtime.torch_compat import tree_leaves

_SEARCHING = "eager, cudnn.benchmark"
_TITLES = {OURS: "convweld", "eager": "Eager", _SEARCHING: "Eager with cudnn.benchmark"}
_PATIENCE = 2  # a peer that has taken this many times as long as we did over the changing sizes is stopped
Row = dict[str, Any]


class Scale(NamedTuple):
    classifier: Case
    sizes: int  # how many image sizes, of which the first tenth warm up
    short_side: int  # of a detector's largest images
    crop: tuple[int, int]  # a segmenter's batch and side
    calls: int


FULL = Scale(Case("resnet50", 256, 224, "bfloat16"), 200, 800, (8, 480), 10)
QUICK = Scale(Case("resnet18", 4, 32, "float32"), 10, 64, (2, 32), 1)


def _in_new_process(kernel_folder: str, work: Callable[..., Any], *arguments: Any) -> Any:
    """cuDNN's plans last as long as a process, and Triton's kernels as long as their folder."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_folder, (kernel_folder,)) as pool:
        return pool.submit(work, *arguments).result()


def _use_folder(folder: str) -> None:
    os.environ["TRITON_CACHE_DIR"] = folder
    os.environ["CONVWELD_CACHE_DIR"] = os.path.join(folder, "plans")


def _row(job: str, measure: str, figures: dict[str, Any]) -> Row:
    return {"job": job, "measure": measure, "sides": figures}


def _first_step(side: str, case: Case) -> float:
    batch = random_batch(case, sides.default_device())
    return timing.seconds(Step(side, initial_model(case.model, case.batch), batch, getattr(torch, case.dtype)))


def first_steps(scale: Scale) -> list[Row]:
    case = scale.classifier
    with tempfile.TemporaryDirectory() as folder:
        eager, cold, warm = (_in_new_process(folder, _first_step, side, case) for side in ("eager", OURS, OURS))
    job = f"{case.model}, {case.batch}×{case.size}²"
    return [
        _row(job, "First step with empty caches, s", {OURS: cold, "eager": eager}),
        _row(job, "First step in a second process, s", {OURS: warm}),
    ]


def _within(limit: float, step: Callable[[Any], None], sizes: list[Any]) -> tuple[int, float]:
    """How many of the sizes were begun within the limit, and the seconds that they took."""
    start, done = time.perf_counter(), 0
    while done < len(sizes) and time.perf_counter() - start < limit:
        step(sizes[done])
        done += 1
    timing.synchronize()
    return done, time.perf_counter() - start


def _run_sizes(side: str, scale: Scale, limit: float) -> dict[str, float]:
    device, dtype, draw = sides.default_device(), getattr(torch, scale.classifier.dtype), random.Random(0)
    model, _ = sides.prepare(OURS if side == OURS else "eager", tasks.frozen_backbone().get_submodule("body"), device)
    short = scale.short_side
    every_size = [(h, w) for h in range(short * 3 // 5, short + 1) for w in range(short * 4 // 5, short * 5 // 3 + 1)]
    sizes = draw.sample(every_size, scale.sizes)

    def step(size: tuple[int, int]) -> None:
        model.zero_grad()
        with sides.autocast(device, dtype):
            loss = objective.loss(tree_leaves(model(torch.randn(2, 3, *size, device=device))), None)
        loss.backward()

    def state() -> tuple[int, int]:
        if device.type == "cuda":
            importlib.import_module("convweld.runtime.compiler").wait_for_all()
        kernels = len(list(Path(os.environ["TRITON_CACHE_DIR"]).glob("*/__grp__*.json")))
        return kernels, torch.cuda.memory_allocated() if device.type == "cuda" else 0

    warm_up, rest = sizes[: scale.sizes // 10], sizes[scale.sizes // 10 :]
    with sides.cudnn(benchmark=side == _SEARCHING):
        step(warm_up[0])
        _within(limit / 4, step, warm_up[1:])
        before = state()
        done, seconds = _within(limit, step, rest)
        after = state()
    return {"done": done, "seconds": seconds, "kernels": after[0] - before[0], "MiB": (after[1] - before[1]) / 2**20}


def changing_sizes(scale: Scale) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        found = {OURS: _in_new_process(folder, _run_sizes, OURS, scale, float("inf"))}
        for side in ("eager", _SEARCHING):
            found[side] = _in_new_process(folder, _run_sizes, side, scale, _PATIENCE * found[OURS]["seconds"])
    job = f"ResNet-50 backbone with frozen norms, the last {found[OURS]['done']} of {scale.sizes} image sizes"
    measures = {"done": "Sizes done", "seconds": "Time, s", "kernels": "Kernels compiled", "MiB": "Memory gained, MiB"}
    return [_row(job, title, {side: found[side][key] for side in found}) for key, title in measures.items()]


class _Task(NamedTuple):
    name: str
    model: nn.Module
    images: Tensor
    loss: Callable[[nn.Module], Tensor]
    features: Callable[[nn.Module, Tensor], Any]  # the part whose result does not hang on random or discrete choices


def _outcome(task: _Task, side: str, dtype: torch.dtype) -> Outcome:
    model, images = sides.prepare(side, task.model, task.images.device)[0], task.images
    if dtype is torch.float64:
        model, images = model.double(), images.double()
    with sides.autocast(images.device, dtype):
        features = tree_leaves(task.features(model, images))
        loss = objective.loss(features, None)
    loss.backward()
    gradients = {name: found.grad for name, found in model.named_parameters() if found.grad is not None}
    statistics = {name: found for name, found in model.named_buffers() if ".running_" in name}
    return Outcome(loss.detach(), torch.cat([found.detach().flatten() for found in features]), gradients, statistics)


def _step_time(task: _Task, side: str, dtype: torch.dtype, calls: int) -> float:
    model, _ = sides.prepare(side, task.model, task.images.device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=1e-6, momentum=0.9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with sides.autocast(task.images.device, dtype):
            loss = task.loss(model)
        loss.backward()
        optimizer.step()

    for _ in range(RUNS_BEFORE_REPLAY if task.images.is_cuda else 0):
        step()
    return timing.wall_time(step, calls, rounds=min(calls, 5)) / 1e3


def _compare(task: _Task, scale: Scale) -> Row:
    dtype = getattr(torch, scale.classifier.dtype)
    with sides.cudnn(benchmark=False, allow_tf32=False):
        exact = _outcome(task, "eager", torch.float64 if dtype is torch.float32 else torch.float32)
    with sides.cudnn(benchmark=True):
        failed = check.compare(_outcome(task, OURS, dtype), _outcome(task, "eager", dtype), exact, dtype)["failed"]
        if failed:
            raise RuntimeError(f"fused {task.name} differs from stock in: {', '.join(failed)}")
        ours, eager = (_step_time(task, side, dtype, scale.calls) for side in (OURS, "eager"))
    job = f"{task.name}, {len(task.images)} images of {task.images.shape[2]}×{task.images.shape[3]}"
    return _row(job, "Step, ms", {OURS: ours, _SEARCHING: eager})


def detection(scale: Scale) -> list[Row]:
    images = torch.rand(2, 3, scale.short_side, scale.short_side * 4 // 3, device=sides.default_device())
    model, targets = tasks.faster_rcnn(scale.short_side), tasks.boxes(images)

    def loss(model: nn.Module) -> Tensor:
        return functools.reduce(torch.add, model(list(images), targets).values())

    return [_compare(_Task("Faster R-CNN", model, images, loss, lambda m, x: m.get_submodule("backbone")(x)), scale)]


def segmentation(scale: Scale) -> list[Row]:
    images, _ = random_batch(Case("deeplabv3_resnet50", *scale.crop, ""), sides.default_device())
    labels = torch.randint(tasks.CLASSES, images[:, 0].shape, device=images.device)

    def loss(model: nn.Module) -> Tensor:
        logits = model(images)
        return F.cross_entropy(logits["out"], labels) + 0.5 * F.cross_entropy(logits["aux"], labels)

    return [_compare(_Task("DeepLabV3", tasks.deeplab(), images, loss, lambda model, x: model(x)), scale)]


JOBS = {"first-step": first_steps, "sizes": changing_sizes, "detection": detection, "segmentation": segmentation}


def run(
    command: str, names: list[str], scale: Scale, save: Callable[[dict[str, Any]], None] = lambda report: None
) -> dict[str, Any]:
    report = results.report("jobs", command, [])
    for name in names:
        report["rows"] += JOBS[name](scale)
        save(report)
    return report


def table(report: dict[str, Any]) -> str:
    lines, last_job = [], None
    for row in report["rows"]:
        figures = (row["sides"].get(side, "") for side in _TITLES)
        cells = [f"{figure:.1f}" if isinstance(figure, float) else figure for figure in figures]
        lines.append([row["job"] if row["job"] != last_job else "", row["measure"], *cells])
        last_job = row["job"]
    return results.markdown(report, ["Job", "Measure", *_TITLES.values()], lines)
