"""Importing this mends Triton's interpreter.

It types a comparison of scalars as its operands, so a mask made from one holds integers. Triton 3.9 refuses those.
"""

import numpy
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, tl

_splat = InterpreterBuilder.create_splat


def splat(self, shape, scalar):
    return _splat(self, shape, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == numpy.bool_ else scalar)


InterpreterBuilder.create_splat = splat
