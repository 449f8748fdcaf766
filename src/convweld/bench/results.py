"""The JSON file that every benchmark writes, and the Markdown tables made from it."""

import datetime
import json
import math
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

FORMAT = 1


def environment() -> dict[str, Any]:
    try:
        triton = metadata.version("triton")
    except metadata.PackageNotFoundError:
        triton = None
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "torch": str(torch.__version__),
        "triton": triton,
        "cudnn": torch.backends.cudnn.version(),
        "date": datetime.date.today().isoformat(),
    }


def report(suite: str, command: str, rows: list[dict[str, Any]], **extra: Any) -> dict[str, Any]:
    return {"format": FORMAT, "suite": suite, "command": command, **environment(), **extra, "rows": rows}


def write(path: Path, found: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(found, indent=1) + "\n")


def markdown(found: dict[str, Any], header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table, followed by the command and hardware that its figures come from."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows)]
    source = f"`{found['command']}` on {found['device']}, torch {found['torch']}, Triton {found['triton']}."
    return "\n".join([*lines, "", source])


def geometric_mean(ratios: Sequence[float]) -> float:
    return math.exp(sum(map(math.log, ratios)) / len(ratios))


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    """‖found − exact‖ / ‖exact‖; infinite where `found` holds a NaN."""
    exact = exact.detach().double()
    error = float((found.detach().double() - exact).norm() / exact.norm().clamp_min(1e-300))
    return math.inf if math.isnan(error) else error
