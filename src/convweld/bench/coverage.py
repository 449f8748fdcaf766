"""Which share of real models' norms fuses, and whether the fused models still compute what stock does.

It runs on the CPU in float64, where any difference beyond rounding is a fault in tracing or matching.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convweld.bench import inputs, other_norms, results, subjects
from convweld.bench.errors import SetupError, summary
from convweld.bench.subject import Subject
from convweld.fusion.api import explain, fuse
from convweld.runtime.context import record
from convweld.runtime.torch_compat import tree_leaves

_TOLERANCE = 1e-6


def _step(subject: Subject, model: nn.Module, images: Tensor) -> dict[str, list[Tensor]]:
    torch.manual_seed(1)
    outputs = tree_leaves(subject.outputs(model, images))
    torch.stack([output.sin().sum() for output in outputs]).sum().backward()
    gradients = [found.grad if found.grad is not None else torch.zeros_like(found) for found in model.parameters()]
    return {"outputs": outputs, "gradients": gradients, "buffers": list(model.buffers())}


@torch.no_grad()
def _error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst tensor's. One that is all rounding noise, as a bias's gradient before a norm is, counts as small."""
    sizes = [float(tensor.double().norm()) for tensor in expected]
    floor = 1e-6 * max(sizes, default=0) + 1e-300
    gaps = [float((ours.double() - stock.double()).norm()) for ours, stock in zip(found, expected, strict=True)]
    return float(torch.tensor([0.0, *(gap / max(size, floor) for gap, size in zip(gaps, sizes, strict=True))]).max())


def measure(subject: Subject) -> dict[str, Any]:
    stock = subject.build().double()
    images = torch.randn(subject.shape, dtype=torch.float64)
    fused = fuse(copy.deepcopy(stock))
    with record() as recorded:
        found = _step(subject, fused, images)
    with other_norms.counting(stock) as called:
        expected = _step(subject, stock, images)
    errors = {kind: _error(found[kind], expected[kind]) for kind in expected}
    bounds = dict.fromkeys(errors, _TOLERANCE)
    if max(errors.values()) > _TOLERANCE:
        # A model that amplifies rounding, or computes a part in float32, differs from itself between the two layouts.
        twin = inputs.with_channels_last_weights(subject.build().double())
        control = _step(subject, twin, inputs.channels_last(images))
        bounds = {kind: max(_TOLERANCE, 2 * _error(control[kind], expected[kind])) for kind in errors}
    wrong = [f"{kind} differ by {error:.1g}" for kind, error in errors.items() if not error <= bounds[kind] < 1e-3]
    report = explain(fused)
    counts = {"norms": report.norms, "fused_norms": report.fused_norms, **other_norms.figures(called, recorded)}
    return {"model": subject.name, **counts, "faults": wrong}


def run(command: str, names: Sequence[str] = (), log: Callable[[str], None] = lambda line: None) -> dict[str, Any]:
    rows = []
    for subject in subjects.named(names):
        try:
            row = measure(subject)
        except SetupError:
            raise
        except Exception as error:  # one model's failure must not cost the rest
            row = {"model": subject.name, "norms": 0, "fused_norms": 0, "faults": [summary(error)]}
        shares = _share(row) + (f"; other norms: {_other_share(row).lower()}" if row.get("other_norms") else "")
        log(f"{subject.name}: {'; '.join(row['faults']) or shares}")
        rows.append(row)
    return results.report("coverage", command, rows, device="cpu")


def faults(report: dict[str, Any]) -> list[str]:
    return [f"{row['model']}: {fault}" for row in report["rows"] for fault in row["faults"]]


def _share(row: dict[str, Any]) -> str:
    return f"{row['fused_norms']} of {row['norms']}" if row["norms"] else "no batch norms"


def _other_share(row: dict[str, Any]) -> str:
    if not row.get("other_norms"):
        return ""
    fused, calls = row["fused_other_norms"], row["other_norms"]
    return "All" if fused == calls else f"{fused} of {calls}"


def table(report: dict[str, Any]) -> str:
    """Models with the same result share a line."""
    groups: dict[tuple[str, ...], list[str]] = {}
    has_others = any(row.get("other_norms") for row in report["rows"])
    for row in report["rows"]:
        source, _, name = row["model"].rpartition("/")
        share = "All" if 0 < row["fused_norms"] == row["norms"] else _share(row).capitalize()
        key = source or "torchvision", share, *[_other_share(row)] * has_others, "**no**" if row["faults"] else "yes"
        counts = [row[kind] for kind, text in (("norms", share), ("other_norms", _other_share(row))) if text == "All"]
        groups.setdefault(key, []).append(f"{name} ({' + '.join(map(str, counts))})" if counts else name)
    lines = [[*key, ", ".join(names)] for key, names in sorted(groups.items())]
    header = ["Source", "Norms fused", *["Other norms fused"] * has_others, "Equals stock", "Models (norms)"]
    return results.markdown(report, header, lines)
