"""`convweld bench`."""

import importlib
import os
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from convweld.bench import convergence, coverage, jobs, results, sides, tables
from convweld.bench import models as suite
from convweld.bench.errors import SetupError, require, summary
from convweld.bench.step import Case
from convweld.cli.common import DTYPE_HELP, MODEL_HELP, Dtype, default_dtype, no_speed_up, note

app = typer.Typer(help="Time convweld beside eager PyTorch and torch.compile. With no command, runs models.")

_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # where Debian's package puts it
Out = Annotated[Path | None, typer.Option(help="Write the results to this JSON file.")]
Quick = Annotated[bool, typer.Option("--quick", help="Run only a few cases.")]


class Mode(StrEnum):
    training = "training"
    frozen = "frozen"
    inference = "inference"


@app.command()
def models(
    model: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{MODEL_HELP} NAME:64x640 gives it a batch and size of its own. May be repeated. "
            "Default: resnet50; without a GPU, resnet18."
        ),
    ] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Default: 256; without a GPU, 8.")] = None,
    size: Annotated[int | None, typer.Option(min=1, help="Image side. Default: 224; without a GPU, 64.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help=DTYPE_HELP)] = None,
    peers: Annotated[
        str | None,
        typer.Option(
            help="eager, compile and reduce-overhead, with commas between, or none. "
            "Default: eager,compile; without a GPU, eager."
        ),
    ] = None,
    graph: Annotated[bool, typer.Option("--graph", help="Also replay each side as a CUDA graph.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="About how long to time each side.")] = 5.0,
    out: Out = None,
    mode: Annotated[
        Mode, typer.Option(help="frozen trains with every norm fixed; inference runs forward.")
    ] = Mode.training,
    compiled: Annotated[bool, typer.Option("--compiled", help="Apply torch.compile to our side too.")] = False,
    default_layout: Annotated[
        bool, typer.Option("--default-layout", help="Give our side a contiguous input. The peers stay channels-last.")
    ] = False,
    cuda_graphs: Annotated[bool, typer.Option("--cuda-graphs", help="Fuse our side with cuda_graphs=True.")] = False,
) -> None:
    """Check, then time, a whole training step."""
    device = sides.default_device()
    gpu = device.type == "cuda"
    names = list(dict.fromkeys(model or ["resnet50" if gpu else "resnet18"]))
    batch = batch or (256 if gpu else 8)
    size = size or (224 if gpu else 64)
    dtype = dtype or default_dtype(device)
    chosen = _peers(peers if peers is not None else "eager,compile" if gpu else "eager")
    if (graph or cuda_graphs) and not gpu:
        raise SetupError(f"{'--graph' if graph else '--cuda-graphs'} needs a GPU, and PyTorch finds none")
    _check_writable(out)
    command = " ".join(["convweld bench models", *(f"--model {name}" for name in names)])
    command += f" --batch {batch} --size {size} --dtype {dtype} --peers {','.join(chosen) or 'none'}"
    command += " --graph" * graph + f" --seconds {seconds:g}" * (seconds != 5)
    command += f" --mode {mode}" * (mode != Mode.training) + " --compiled" * compiled
    command += " --default-layout" * default_layout + " --cuda-graphs" * cuda_graphs
    cases = [
        Case(*_sized(name, batch, size), dtype.value, mode.value, compiled, default_layout, cuda_graphs)
        for name in names
    ]
    report = suite.run(command, cases, chosen, graph=graph, seconds=seconds, log=note, save=lambda r: _save(out, r))
    typer.echo(suite.table(report))
    if sentence := no_speed_up(device):
        note(sentence)
    _exit_on(suite.faults(report))


@app.command()
def softmax(quick: Quick = False, out: Out = None) -> None:
    """Time softmax, log_softmax and logsumexp. Needs a GPU."""
    _run_op_suite("softmax", quick, out)


@app.command()
def cross_entropy(quick: Quick = False, out: Out = None) -> None:
    """Time cross-entropy. Needs a GPU."""
    _run_op_suite("cross-entropy", quick, out)


@app.command()
def group_norm(quick: Quick = False, out: Out = None) -> None:
    """Time GroupNorm with SiLU. Needs a GPU."""
    _run_op_suite("group-norm", quick, out)


@app.command()
def convolution(quick: Quick = False, out: Out = None) -> None:
    """Time narrow, dilated and grouped convolutions beside cuDNN. Needs a GPU."""
    _run_op_suite("convolution", quick, out)


@app.command()
def depthwise(quick: Quick = False, out: Out = None) -> None:
    """Time depthwise convolution. Needs a GPU."""
    _run_op_suite("depthwise", quick, out)


@app.command()
def depthwise_3d(quick: Quick = False, out: Out = None) -> None:
    """Time 3-D depthwise convolution. Needs a GPU."""
    _run_op_suite("depthwise-3d", quick, out)


@app.command()
def depthwise_sweep(quick: Quick = False, out: Out = None) -> None:
    """Look for a depthwise convolution on which PyTorch is faster. Needs a GPU."""
    _run_op_suite("depthwise-sweep", quick, out)


@app.command()
def profile(quick: Quick = False, out: Out = None) -> None:
    """Add up the GPU time of a fused ResNet-50's step by kind of kernel. Needs a GPU."""
    _run_op_suite("profile", quick, out)


@app.command("jobs")
def run_jobs(
    job: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(jobs.JOBS)}. May be repeated. Default: all.")
    ] = None,
    out: Out = None,
) -> None:
    """Time the first step, changing image sizes, detection and segmentation. Without a GPU, at toy sizes."""
    if unknown := set(job or ()) - set(jobs.JOBS):
        raise SetupError(f"--job: expected one of {', '.join(jobs.JOBS)}; got {min(unknown)!r}")
    _check_writable(out)
    device = sides.default_device()
    command = " ".join(["convweld bench jobs", *(f"--job {name}" for name in job or ())])
    scale = jobs.FULL if device.type == "cuda" else jobs.QUICK
    typer.echo(jobs.table(jobs.run(command, job or list(jobs.JOBS), scale, lambda report: _save(out, report))))
    if sentence := no_speed_up(device):
        note(sentence)


@app.command("convergence")
def run_convergence(
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="A classifier, segmenter or YOLO for 2-D images, named as for `bench models`. May be repeated. "
            "Default: resnet18 and mobilenet_v2."
        ),
    ] = None,
    data: Annotated[Path, typer.Option(help="The folder of Fashion-MNIST's four .gz files.")] = _FASHION_MNIST,
    steps: Annotated[int, typer.Option(min=1)] = 700,
    batch: Annotated[int, typer.Option(min=2)] = 256,
    size: Annotated[int, typer.Option(min=1, help="The side that images are enlarged to, or drawn at.")] = 96,
    plot: Annotated[Path | None, typer.Option(help="Draw the loss curves in this .svg or .png file.")] = None,
    out: Out = None,
    seeds: Annotated[int, typer.Option(min=3, help="How many runs each side makes.")] = 3,
) -> None:
    """Train stock and fused from several seeds, on Fashion-MNIST or drawn shapes, and compare held-out scores."""
    _check_writable(out)
    _check_writable(plot, "--plot")
    if plot is not None:
        if plot.suffix not in (".svg", ".png"):
            raise SetupError(f"--plot: expected a .svg or .png file; got {plot}")
        require("matplotlib")
    names = list(dict.fromkeys(model or ["resnet18", "mobilenet_v2"]))
    command = " ".join(["convweld bench convergence", *(f"--model {name}" for name in names)])
    command += f" --steps {steps} --batch {batch} --size {size}" + f" --seeds {seeds}" * (seeds != 3)
    dtype = getattr(torch, default_dtype(sides.default_device()))
    report = convergence.run(
        command, names, data, steps=steps, batch=batch, size=size, dtype=dtype, seeds=range(seeds), log=note
    )
    _save(out, report)
    typer.echo(convergence.table(report))
    if plot is not None:
        convergence.plot(report, plot)
    _exit_on(convergence.faults(report))


@app.command("coverage")
def run_coverage(
    model: Annotated[list[str] | None, typer.Option(help="May be repeated. Default: the whole sweep.")] = None,
    out: Out = None,
) -> None:
    """Count the norms that fuse in real models, and compare each model with stock. Runs on the CPU."""
    _check_writable(out)
    command = " ".join(["convweld bench coverage", *(f"--model {name}" for name in model or ())])
    report = coverage.run(command, model or (), note)
    _save(out, report)
    typer.echo(coverage.table(report))
    _exit_on(coverage.faults(report))


@app.command()
def table(file: Annotated[Path, typer.Argument(help="A file that --out wrote.", metavar="FILE")]) -> None:
    """Print a results file as a Markdown table."""
    typer.echo(tables.table(file))


def _run_op_suite(name: str, quick: bool, out: Path | None) -> None:
    _check_writable(out)
    module = importlib.import_module(f"convweld.bench.{name.replace('-', '_')}")
    try:
        report = module.run(f"convweld bench {name}" + " --quick" * quick, quick=quick)
    except RuntimeError as error:
        if torch.cuda.is_available():
            raise
        raise SetupError(f"bench {name} needs a GPU, and PyTorch finds none") from error
    _save(out, report)
    typer.echo(module.table(report))


def _exit_on(faults: list[str]) -> None:
    if faults:
        note("\n".join(f"error: {fault}" for fault in faults))
        raise typer.Exit(1)


def _sized(model: str, batch: int, size: int) -> tuple[str, int, int]:
    name, colon, sizes = model.partition(":")
    if not colon:
        return name, batch, size
    if not (own := re.fullmatch(r"(?P<batch>[1-9]\d*)x(?P<size>[1-9]\d*)", sizes)):
        raise SetupError(f"--model: expected NAME or NAME:BATCHxSIZE, such as resnet50:64x224; got {model!r}")
    return name, int(own["batch"]), int(own["size"])


def _peers(text: str) -> list[str]:
    names = [] if text == "none" else [name.strip() for name in text.split(",")]
    if not set(names) <= {*sides.PEERS, sides.REDUCE_OVERHEAD}:
        raise SetupError(
            f"--peers: expected eager, compile or reduce-overhead, with commas between, or none; got {text!r}"
        )
    return list(dict.fromkeys(names))


def _check_writable(out: Path | None, option: str = "--out") -> None:
    """Before minutes of timing, and without touching the results that the file may hold."""
    if out is not None:
        nearest = next(path for path in (out, *out.absolute().parents) if os.path.exists(path))
        if nearest.is_dir() == (nearest == out) or not os.access(nearest, os.W_OK):
            raise SetupError(f"{option}: cannot write a file at {out}")


def _save(out: Path | None, report: dict[str, Any]) -> None:
    if out is not None:
        try:
            results.write(out, report)
        except OSError as error:
            raise SetupError(f"--out: cannot write {out}: {summary(error)}") from error
