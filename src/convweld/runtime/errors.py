"""The errors that convweld raises before it launches anything."""

import warnings
from typing import NamedTuple


class InputError(ValueError, TypeError, RuntimeError):
    """A wrong shape, dtype, device or argument.

    PyTorch raises any of the three bases for such mistakes, so handlers written for stock modules keep working.
    """


class BackendError(RuntimeError):
    """The back end named by `convweld.backend` cannot serve the call."""


class Fault(NamedTuple):
    """Why a kernel could not be built."""

    kind: str  # the name of the error's class
    cause: str


_warned: set[str] = set()


class BuildError(BackendError):
    """Triton could not compile or load a kernel. It reaches only a user who has named the Triton back end."""

    def __str__(self) -> str:
        return f"a kernel cannot be built: {self.args[0].cause}"

    def reported(self) -> str:
        """The reason, for those who fall back. The first fault of each kind gives a warning."""
        if (kind := self.args[0].kind) not in _warned:
            _warned.add(kind)
            warnings.warn(f"convweld falls back to PyTorch's operators where {self}", stacklevel=1)
        return str(self)
