"""Mistakes in how a command was set up, which deserve one line and no traceback."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SetupError(Exception):
    """An unknown name, a missing package, or a file or size that cannot be used."""


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def require(module: str, package: str | None = None, extra: str = "demo") -> Any:
    """Import a module that one of our extras brings."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"this needs {package or module} ({error}): `pip install {package or module}`, "
            f"or install convweld with its `{extra}` extra"
        ) from error


@contextmanager
def running_stock(name: str, shape: tuple[int, ...]) -> Iterator[None]:
    """Around a run without convweld, where a failure means that the input does not suit the model or the device."""
    try:
        yield
    except (RuntimeError, ValueError, AssertionError) as error:
        raise SetupError(f"stock PyTorch cannot run {name} on an input of {shape}: {summary(error)}") from error
