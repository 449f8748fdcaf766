"""Whether fused models learn as stock ones do: the same training runs on both sides, from three seeds."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from convweld.bench import results, sides, training, zoo
from convweld.bench.datasets import Dataset
from convweld.bench.errors import require, running_stock
from convweld.bench.sides import OURS

_SEEDS = (0, 1, 2)
_POINTS = 50  # on a curve
_TITLES = {"eager": "Stock", OURS: "Fused"}


def run(
    command: str,
    models: Sequence[str],
    data: Dataset,
    *,
    steps: int,
    batch: int,
    size: int,
    dtype: torch.dtype,
    log: Callable[[str], None] = lambda line: None,
) -> dict[str, Any]:
    for name in models:
        zoo.check_name(name)
    rows: list[dict[str, Any]] = [{"model": name, "runs": {side: [] for side in _TITLES}} for name in models]
    for row, seed in itertools.product(rows, _SEEDS):
        initial = training.initial_model(row["model"], data.classes, seed)
        batches = training.Batches(data, batch, steps, sides.default_device(), seed, size)
        with running_stock(row["model"], (batches.batch, 3, size, size)):
            found = {"eager": training.train("eager", initial, batches, dtype, lambda phase, done: None)}
        found[OURS] = training.train(OURS, initial, batches, dtype, lambda phase, done: None)
        for side, result in found.items():
            parts = torch.tensor(result.losses).tensor_split(min(_POINTS, steps))
            curve = [round(float(part.mean()), 4) for part in parts]
            row["runs"][side].append({"seed": seed, "accuracy": round(result.accuracy, 4), "losses": curve})
            log(f"{row['model']}, seed {seed}, {_TITLES[side].lower()}: {result.accuracy:.2%}")
    return results.report("convergence", command, rows, steps=steps)


def _accuracies(row: dict[str, Any], side: str) -> list[float]:
    return [found["accuracy"] for found in row["runs"][side]]


def _keeps_up(row: dict[str, Any]) -> bool:
    """The fused mean is below stock's by no more than the distance between stock's best and worst seed."""
    stock, fused = _accuracies(row, "eager"), _accuracies(row, OURS)
    return statistics.mean(stock) - statistics.mean(fused) <= max(stock) - min(stock)


def faults(report: dict[str, Any]) -> list[str]:
    behind = [row["model"] for row in report["rows"] if not _keeps_up(row)]
    return [f"{model}: the fused model's accuracy is below the spread of stock's" for model in behind]


def table(report: dict[str, Any]) -> str:
    header = ["Model", *(f"{title}: test accuracy by seed" for title in _TITLES.values()), "Within stock's spread"]
    lines = []
    for row in report["rows"]:
        cells = [", ".join(f"{accuracy:.2%}" for accuracy in _accuracies(row, side)) for side in _TITLES]
        lines.append([row["model"], *cells, "yes" if _keeps_up(row) else "**no**"])
    return results.markdown(report, header, lines)


def plot(report: dict[str, Any], path: Path) -> None:
    """The training loss of every run, a panel for each model."""
    figure = require("matplotlib.figure", "matplotlib").Figure((4.5 * len(report["rows"]), 3.2), layout="constrained")
    for panel, row in zip(figure.subplots(1, len(report["rows"]), squeeze=False)[0], report["rows"], strict=True):
        for (side, title), style in zip(_TITLES.items(), ("C0-", "C1--"), strict=True):
            for index, found in enumerate(row["runs"][side]):
                count = len(found["losses"])
                steps = [(point + 0.5) * report["steps"] / count for point in range(count)]
                panel.semilogy(steps, found["losses"], style, linewidth=1, label=None if index else title)
        panel.set(title=row["model"], xlabel="Step", ylabel="Training loss")
        panel.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
