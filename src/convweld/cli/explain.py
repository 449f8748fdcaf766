"""`convweld explain`."""

import copy
from typing import Annotated

import torch
import typer

from convweld.bench import sides, zoo
from convweld.bench.errors import running_stock
from convweld.cli.common import MODEL_HELP, Dtype, default_dtype
from convweld.fusion import api


def explain(
    model: Annotated[str, typer.Argument(help=MODEL_HELP, metavar="MODEL")],
    batch: Annotated[int, typer.Option(min=1, help="Images in the example input.")] = 2,
    size: Annotated[int, typer.Option(min=1, help="Their height and width.")] = 224,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: bfloat16 autocast on a GPU, else float32.")] = None,
) -> None:
    """Show what fuses in a model that is training, on which kernels, and why the rest does not."""
    device, shape = sides.default_device(), (batch, 3, size, size)
    network = zoo.create(model).to(device)
    with sides.autocast(device, getattr(torch, dtype or default_dtype(device))):
        with running_stock(model, shape), torch.no_grad():
            images = torch.randn(shape, device=device)
            copy.deepcopy(network)(images)
        typer.echo(str(api.explain(api.fuse(network), images)))
