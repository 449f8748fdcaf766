"""Cross-entropy, forward plus backward, beside eager PyTorch and torch.compile."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convweld.bench import results, timing
from convweld.bench.softmax import speed_up
from convweld.ops.softmax.cross_entropy.api import cross_entropy
from convweld.runtime.context import record

_SIDES = ("eager", "compiled", "convweld")


class Case(NamedTuple):
    shape: tuple[int, ...]
    channels_last: bool = True
    smoothing: float = 0.0

    @property
    def name(self) -> str:
        layout = ["channels-last" if self.channels_last else "NCHW"] * (len(self.shape) > 2)
        return ", ".join([str(list(self.shape)), *layout, *[f"smoothing {self.smoothing}"] * bool(self.smoothing)])

    def sample(self) -> tuple[Tensor, Tensor]:
        batch, classes, *sides = self.shape
        logits = torch.empty(batch, *sides, classes, dtype=torch.bfloat16, device="cuda").normal_(0, 3).movedim(-1, 1)
        labels = torch.randint(classes, (batch, *sides), device="cuda")
        return (logits if self.channels_last else logits.contiguous()).requires_grad_(), labels


LARGE = (
    Case((4096, 50257)),
    Case((2048, 131072)),
    Case((32, 21, 512, 512)),
    Case((16, 150, 128, 128)),
    Case((2, 14, 128, 128, 128)),
)
OTHERS = (Case((32, 21, 512, 512), channels_last=False), Case((4096, 50257), smoothing=0.1), Case((256, 1000)))


def _stock(logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    return F.cross_entropy(logits, labels, label_smoothing=label_smoothing)


def _step(function: Callable[..., Tensor], case: Case, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    with torch.autocast("cuda", torch.bfloat16):
        loss = function(logits, labels, label_smoothing=case.smoothing)
    return loss, *torch.autograd.grad(loss, logits)


def measure(case: Case) -> dict[str, Any]:
    torch.compiler.reset()  # past its limit of traces, the compiled side would run eagerly
    # Inductor picks launch shapes by timing them. Picks that another process made on a busy GPU would slow this side.
    compiled = torch.compile(_stock, fullgraph=True, dynamic=False, options={"autotune_local_cache": False})
    logits, labels = case.sample()
    functions: dict[str, Callable[..., Tensor]] = {"eager": _stock, "compiled": compiled, "convweld": cross_entropy}
    steps = {side: functools.partial(_step, function, case, logits, labels) for side, function in functions.items()}
    exact = _step(_stock, case, logits.detach().float().requires_grad_(), labels)
    with record() as calls:
        errors = {side: max(map(results.relative_error, step(), exact)) for side, step in steps.items()}
    if not errors["convweld"] <= 2 * errors["eager"]:
        raise RuntimeError(f"cross-entropy of {case.name} is wrong: relative errors {errors}")
    return {
        "case": case.name,
        "large": case in LARGE,
        "kernels": [f"{call.backend}:{call.kernel}" for call in calls],
        "bytes": 3 * logits.nbytes + 2 * labels.nbytes,
        "us": {side: round(timing.autograd_time(step, 11), 2) for side, step in steps.items()},
        "error": {side: float(f"{error:.2g}") for side, error in errors.items()},
    }


def run(command: str, quick: bool = False) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError("the cross-entropy benchmark needs a GPU, and PyTorch finds none")
    rows = [measure(case) for case in (LARGE[3:4] if quick else LARGE + OTHERS)]
    return results.report("cross_entropy", command, rows, copy_bytes_per_us=round(timing.copy_bandwidth()))


def table(report: dict[str, Any]) -> str:
    def line(row: dict[str, Any]) -> list[str]:
        times = (row["bytes"] / report["copy_bytes_per_us"], *(row["us"][side] for side in _SIDES))
        return [row["case"], *(f"{time:.0f}" for time in times), f"{speed_up(row):.2f}×"]

    large, others = ([row for row in report["rows"] if row["large"] is kind] for kind in (True, False))
    mean = ["Geometric mean of those", *[""] * 4, f"**{results.geometric_mean([*map(speed_up, large)]):.2f}×**"]
    header = ["Logits", "Floor, µs", "Eager", "torch.compile", "convweld", "Speed-up"]
    return results.markdown(report, header, [*map(line, large), mean, *map(line, others)])
