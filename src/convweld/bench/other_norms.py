"""Counts the norms that `explain` does not: group and instance norms, and batch norms of one or three dimensions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

from convweld.bench.conditioning import SampleNorm
from convweld.fusion.recognize import is_norm
from convweld.runtime.context import Call

_GROUP, _BATCH, _BATCH_2D = "group or instance", "batch, 1-D or 3-D", "batch, 2-D"


def _kind(module: nn.Module) -> str | None:
    if isinstance(module, SampleNorm):
        return _GROUP
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm3d):
        return _BATCH
    return _BATCH_2D if is_norm(module) else None


@contextmanager
def counting(stock: nn.Module) -> Iterator[Counter[str | None]]:
    """Yields the calls of the model's norms inside the block, by kind."""
    called: Counter[str | None] = Counter()
    with ExitStack() as hooks:
        for norm in filter(_kind, stock.modules()):
            hooks.enter_context(norm.register_forward_hook(lambda module, *_: called.update([_kind(module)])))
        yield called


def figures(called: Counter[str | None], recorded: Sequence[Call]) -> dict[str, int]:
    """How many calls stock made, and how many of those the fused model's record shows.

    A record does not give a batch norm's rank, so only those beyond the model's 2-D calls count.
    """
    ran = Counter(call.op for call in recorded if call.direction == "forward")
    batch = max(ran["batch_norm"] - called[_BATCH_2D], 0)
    return {
        "other_norms": called[_GROUP] + called[_BATCH],
        "fused_other_norms": min(ran["group_norm"], called[_GROUP]) + min(batch, called[_BATCH]),
    }
