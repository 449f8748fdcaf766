"""The README's chart: our speed-up over torch.compile as a CUDA graph, drawn from the committed results."""

import hashlib
import json
from pathlib import Path
from typing import Any

from convweld.bench import models
from convweld.bench.errors import SetupError, require
from convweld.bench.sides import OURS

PICTURE = Path("docs/speed.svg")
_CHARTED = ("resnets", "mobile", "convnext", "others")


def _bars(root: Path) -> tuple[list[tuple[str, float, float]], list[str]]:
    """Each model's label with both sides' milliseconds, and the cards and versions that they were measured on."""
    bars, sources = [], []
    for path in filter(Path.exists, (root / "benchmarks" / f"{name}.json" for name in _CHARTED)):
        report = json.loads(path.read_text(encoding="utf-8"))
        if faults := models.faults(report):
            raise SetupError(f"{path} cannot be charted: {faults[0]}")
        sources.append(f"{report['device']}, torch {report['torch']}, Triton {report['triton']}")
        for row in report["rows"]:
            label = ", ".join([row["model"], f"batch {row['batch']}", *models.remarks(row)])
            bars.append((label, row["sides"][OURS]["graph_ms"], row["sides"]["compile"]["graph_ms"]))
    return bars, list(dict.fromkeys(sources))


def _digest(drawn: Any) -> str:
    return hashlib.sha256(json.dumps(drawn).encode()).hexdigest()[:16]


def is_stale(root: Path) -> bool:
    """The picture holds a digest of its figures, since its bytes vary with matplotlib's release."""
    drawn, picture = _bars(root), root / PICTURE
    return bool(drawn[0]) and not (picture.exists() and _digest(drawn) in picture.read_text(encoding="utf-8"))


def draw(root: Path) -> None:
    bars, sources = drawn = _bars(root)
    figure = require("matplotlib.figure", "matplotlib").Figure((8, 1 + 0.26 * len(bars)), layout="constrained")
    panel, speedups = figure.subplots(), [theirs / ours for _, ours, theirs in bars]
    notes = [f"{theirs / ours:.2f}×  ({theirs:.1f} → {ours:.1f} ms)" for _, ours, theirs in bars]
    panel.bar_label(panel.barh([label for label, _, _ in bars], speedups, height=0.7), notes, padding=4, fontsize=9)
    panel.axvline(1, color="black", linewidth=1)
    panel.set(xlim=(0, 1.6 * max(speedups)), ylim=(len(bars) - 0.5, -0.5), xticks=[0, 1, 2])
    panel.set_xticklabels(["", "torch.compile", "2×"])
    panel.tick_params(labelsize=9)
    panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Speed of a training step over torch.compile's, both as CUDA graphs", fontsize=11)
    figure.supxlabel("; ".join(sources), fontsize=8)
    figure.savefig(root / PICTURE, metadata={"Date": None, "Identifier": _digest(drawn)})
