"""Whether a training step computed what stock PyTorch computes, to within about twice eager's own error."""

import math
from typing import Any

import torch
from torch import Tensor

from convweld.bench.results import relative_error
from convweld.bench.step import Outcome

# A tensor that eager itself misses by more than this is rounding noise: the gradient of a bias before a norm, say.
# Leaving those out keeps every bound under 1, so that a missing or zero tensor fails.
_NOISE = 0.3


def compare(found: Outcome, eager: Outcome, exact: Outcome, dtype: torch.dtype) -> dict[str, Any]:
    """Relative errors against `exact`, each with its bound, and the names of those that exceed it."""
    # Eager's error in a single number can be zero by chance, so each bound allows some rounding besides. In float32 an
    # activation whose input rounds across zero moves a gradient by far more than one rounding.
    slack = max(torch.finfo(dtype).eps, 2e-3)
    pairs = {
        "loss": (relative_error(found.loss, exact.loss), relative_error(eager.loss, exact.loss)),
        "outputs": (relative_error(found.outputs, exact.outputs), relative_error(eager.outputs, exact.outputs)),
    }
    tensors, failed = {}, []
    for kind in ("gradients", "statistics"):
        ours, stock = (_errors(getattr(side, kind), getattr(exact, kind)) for side in (found, eager))
        names = [name for name, error in stock.items() if error < _NOISE]
        tensors[kind] = {
            "compared": len(names),
            "of": len(stock),
            "worst": max(names, key=ours.__getitem__, default=None),
        }
        if 2 * len(names) < len(stock):
            failed.append(f"{kind} (too noisy in eager PyTorch to be compared)")
        elif names:
            # Each tensor counts alike, however small: a fault in one layer must not hide behind the others.
            pairs[kind] = (_rms([ours[name] for name in names]), _rms([stock[name] for name in names]))
            pairs[f"worst of the {kind}"] = (max(ours[name] for name in names), max(stock[name] for name in names))
    errors = {}
    for name, (error, eager_error) in pairs.items():
        bound = 2 * eager_error + slack
        errors[name] = {"error": error if math.isfinite(error) else None, "bound": min(bound, 1)}
        if not error <= bound < 1:
            failed.append(name)
    return {"failed": failed, "errors": errors, "tensors": tensors}


def _errors(found: dict[str, Tensor], exact: dict[str, Tensor]) -> dict[str, float]:
    return {name: relative_error(found[name], exact[name]) if name in found else math.inf for name in exact}


def _rms(values: list[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
