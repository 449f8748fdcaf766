"""Importing this mends Triton's interpreter, and spares it work that changes no result."""

from dataclasses import replace

import numpy
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle, interpreter_builder, tl

_splat, _patch_lang, _launch = InterpreterBuilder.create_splat, interpreter._patch_lang, GridExecutor.__call__
_patched = {}


def splat(self, shape, scalar):
    """A comparison of scalars is typed as its operands, so a mask made from one holds integers. Triton 3.9 refuses."""
    return _splat(self, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == numpy.bool_ else scalar)


def patch_lang(function):
    """Once a launch for each module. Done at every call of a device function, it takes a third of the time."""
    if function.__module__ not in _patched:
        _patched[function.__module__] = _patch_lang(function)
    return _patched[function.__module__]


def launch(self, *args, **kwargs):
    _patched.clear()
    return _launch(self, *args, **kwargs)


InterpreterBuilder.create_splat, interpreter._patch_lang, GridExecutor.__call__ = splat, patch_lang, launch
# Each integer operation would be repeated in 64 bits, for an assertion that only debug mode makes.
interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=interpreter_builder.options.debug)
