"""Whether fused models learn as stock ones do: the same training runs on both sides, from several seeds."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from convweld.bench import results, sides, training, zoo
from convweld.bench.datasets import Dataset
from convweld.bench.errors import require, running_stock
from convweld.bench.sides import OURS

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
    seeds: Sequence[int] = (0, 1, 2),
    log: Callable[[str], None] = lambda line: None,
) -> dict[str, Any]:
    for name in models:
        zoo.check_name(name)
    rows: list[dict[str, Any]] = [{"model": name, "runs": {side: [] for side in _TITLES}} for name in models]
    for row, seed in itertools.product(rows, seeds):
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


def _spread(row: dict[str, Any]) -> float:
    """From the worst to the best of three stock seeds, averaged over every three: more seeds do not widen it."""
    return statistics.mean(max(three) - min(three) for three in itertools.combinations(_accuracies(row, "eager"), 3))


def _keeps_up(row: dict[str, Any]) -> bool:
    return statistics.mean(_accuracies(row, "eager")) - statistics.mean(_accuracies(row, OURS)) <= _spread(row)


def faults(report: dict[str, Any]) -> list[str]:
    behind = [row["model"] for row in report["rows"] if not _keeps_up(row)]
    return [f"{model}: the fused model's accuracy is below the spread of stock's" for model in behind]


def table(report: dict[str, Any]) -> str:
    header = ["Model", "Seeds", *(f"{title}: mean accuracy (range), %" for title in _TITLES.values())]
    header += ["Difference ± standard error", "Spread of three stock seeds", "Within it"]
    lines = []
    for row in report["rows"]:
        stock, fused = both = [[100 * accuracy for accuracy in _accuracies(row, side)] for side in _TITLES]
        cells = [f"{statistics.mean(found):.2f} ({min(found):.2f} to {max(found):.2f})" for found in both]
        error = math.sqrt(sum(statistics.variance(found) / len(found) for found in both))
        cells += [f"{statistics.mean(fused) - statistics.mean(stock):+.2f} ± {error:.2f}", f"{100 * _spread(row):.2f}"]
        lines.append([row["model"], len(stock), *cells, "yes" if _keeps_up(row) else "**no**"])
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
