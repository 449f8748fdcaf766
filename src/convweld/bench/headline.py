"""The README's figures, in sentences, from the committed results."""

import json
import textwrap
from pathlib import Path

from convweld.bench.sides import OURS


def text(folder: Path) -> str:
    resnets, jobs = (json.loads((folder / name).read_text(encoding="utf-8")) for name in ("resnets.json", "jobs.json"))
    row = next(row for row in resnets["rows"] if row["model"] == "resnet50")
    ours, eager, compiled = (row["sides"][side] for side in (OURS, "eager", "compile"))
    cold, warm = (row["sides"][OURS] for row in jobs["rows"] if row["measure"].startswith("First step"))
    paragraphs = (
        f"ResNet-50 trains at {1e3 * row['batch'] / ours['graph_ms']:,.0f} images a second on one {resnets['device']} "
        f"(batch {row['batch']}, {row['dtype']}, replayed as a CUDA graph, data loading aside). "
        f"That is {compiled['graph_ms'] / ours['graph_ms']:.2f}× the speed of `torch.compile` "
        f"in {ours['peak_bytes'] / compiled['peak_bytes']:.2f}× its memory, "
        f"and {eager['graph_ms'] / ours['graph_ms']:.2f}× the speed of eager PyTorch. "
        f"Without a graph the host's speed counts too, and the gain over `torch.compile` is "
        f"{compiled['wall_ms'] / ours['wall_ms']:.2f}×.",
        f"Its first step traces the model and compiles kernels, which takes {cold:.0f} s. "
        f"Triton keeps the kernels on disk, so the first step of a later run takes {warm:.0f} s.",
    )
    return "\n\n".join(textwrap.fill(paragraph, 130) for paragraph in paragraphs)
