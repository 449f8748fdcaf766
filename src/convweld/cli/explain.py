"""`convweld explain`."""

from typing import Annotated

import typer

from convweld.cli.common import DTYPE_HELP, MODEL_HELP, Dtype, example
from convweld.fusion import api


def explain(
    model: Annotated[str, typer.Argument(help=MODEL_HELP, metavar="MODEL")],
    batch: Annotated[int, typer.Option(min=1, help="Images in the example input.")] = 2,
    size: Annotated[int, typer.Option(min=1, help="Their height and width, and a volume's depth.")] = 224,
    dtype: Annotated[Dtype | None, typer.Option(help=DTYPE_HELP)] = None,
) -> None:
    """Show what fuses in a model that is training, on which kernels, and why the rest does not."""
    with example(model, batch, size, dtype) as (network, images):
        typer.echo(str(api.explain(api.fuse(network), images)))
