"""Small values that forward keeps for backward share one tensor of each dtype.

Allocating one, saving it and taking it out again costs the host as much as a launch does.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from convweld.runtime.memory import Form, rounded_up, table_form
from convweld.runtime.torch_compat import reinterpret

_MOST_BYTES = 512 * 1024  # of one value, which now lives until its whole bundle has been read


class Member(NamedTuple):
    """As a step, it takes a value out of its bundle, with no copy."""

    bundle: str
    form: Form
    offset: int  # in elements

    def __call__(self, whole: Tensor) -> Tensor:
        return reinterpret(whole, self.form.shape, self.form.strides, self.offset)


class Bundles(NamedTuple):
    forms: Mapping[str, Form]
    members: Mapping[str, Member]

    def in_place_of(self, values: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.members[value].bundle if value in self.members else value for value in values))


def gather(forms: Mapping[str, Form]) -> Bundles:
    sizes, members = defaultdict[torch.dtype, int](int), {}
    for value, form in forms.items():
        if form.nbytes <= _MOST_BYTES:
            members[value] = Member(f"kept in {form.dtype}", form, sizes[form.dtype])
            sizes[form.dtype] += rounded_up(form.nbytes) // form.dtype.itemsize
    dtypes = {member.bundle: member.form.dtype for member in members.values()}
    return Bundles({name: table_form(sizes[dtype], dtype=dtype) for name, dtype in dtypes.items()}, members)
