"""`convweld demo`."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from convweld.bench import datasets, sides, training, zoo
from convweld.bench.errors import SetupError, running_stock
from convweld.cli.common import default_dtype, no_speed_up, note
from convweld.runtime.device import describe

_MAX_DATA_BYTES = 8 * 2**30


def demo(
    model: Annotated[
        str | None,
        typer.Option(help="A torchvision classifier, or timm/NAME. Default: resnet50; without a GPU, resnet18."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder with a sub-folder of images for each class. Default: digits.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 150; without a GPU, 60.")] = None,
    batch: Annotated[int | None, typer.Option(min=2, help="Default: 256; without a GPU, 32.")] = None,
    size: Annotated[int | None, typer.Option(min=1, help="Image side. Default: 224; without a GPU, 32.")] = None,
) -> None:
    """Train the same model stock and fused, and compare loss, accuracy, speed and memory."""
    device = sides.default_device()
    gpu, dtype = device.type == "cuda", default_dtype(device)
    model = model or ("resnet50" if gpu else "resnet18")
    steps = steps or (150 if gpu else 60)
    batch = batch or (256 if gpu else 32)
    size = size or (224 if gpu else 32)
    if (task := zoo.task_of(model)) is not zoo.Task.classification:
        raise SetupError(f"the demo trains classifiers, and {model} is for {task}")
    zoo.require_labelled_images(model)
    if data is None:
        images = datasets.digits(size)
    else:
        # No more than the run can use, with the held-out fifth, or than fits in memory.
        limit = max(min(steps * batch * 5 // 4, _MAX_DATA_BYTES // (3 * size**2)), 500)
        images = datasets.folder(data, size, limit, lambda line: note(f"warning: {line}"))
    initial, batches = training.initial_model(model, images.classes), training.Batches(images, batch, steps, device)
    typer.echo(f"{model} on {describe(device).name}: {steps} steps of {batches.batch} images, {size}×{size}, {dtype}")
    counts = f"{images.classes} classes, {images.training} images to train on, {images.held_out} held out"
    typer.echo(f"{data or 'Digits'}: {counts}")
    columns = TextColumn("{task.description:<20}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bars:

        def train(title: str, side: str) -> training.Result:
            bar = bars.add_task(title, total=steps)

            def progress(phase: str, done: int) -> None:
                bars.update(bar, description=f"{title}: {phase}", completed=done)

            return training.train(side, initial, batches, getattr(torch, dtype), progress)

        with running_stock(model, (batches.batch, 3, size, size)):
            stock = train("Stock", "eager")
        fused = train("Fused", sides.OURS)
    Console().print(_comparison(stock, fused))
    ratio = fused.images_per_second / stock.images_per_second
    typer.echo(no_speed_up(device) or f"The fused model trains at {ratio:.2f}× the speed of stock eager PyTorch.")


def _comparison(stock: training.Result, fused: training.Result) -> Table:
    def cells(result: training.Result) -> dict[str, str]:
        return {
            "First loss": f"{result.losses[0]:.4f}",
            "Final loss": f"{result.last_loss:.4f}",
            "Held-out accuracy": f"{result.accuracy:.1%}",
            "Images a second": f"{result.images_per_second:,.0f}",
            "Peak GPU memory": "no GPU" if result.peak_bytes is None else f"{result.peak_bytes / 2**30:.2f} GiB",
            "Warm-up and compilation": f"{result.warm_up_seconds:.1f} s",
        }

    table = Table("")
    table.add_column("Stock", justify="right")
    table.add_column("Fused", justify="right")
    for name, cell in cells(stock).items():
        table.add_row(name, cell, cells(fused)[name])
    return table
