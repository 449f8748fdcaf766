"""The errors that convweld raises before it launches anything."""


class InputError(ValueError, TypeError, RuntimeError):
    """A wrong shape, dtype, device or argument.

    PyTorch raises any of the three bases for such mistakes, so handlers written for stock modules keep working.
    """


class BackendError(RuntimeError):
    """The back end named by `convweld.backend` cannot serve the call."""
