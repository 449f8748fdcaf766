"""Frozen records as compile-time arguments."""

import dataclasses
from typing import Any

import triton.language as tl

from convweld.runtime import settings


@dataclasses.dataclass(frozen=True)
class _Constants:
    record: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.record, name):
            raise AttributeError(name)
        return tl.constexpr(getattr(self.record, name))


def constants(record: Any) -> Any:
    """The record with each attribute a `tl.constexpr`, which the compiler needs for shapes and unrolled loops."""
    return record if settings.interpreting() else _Constants(record)
