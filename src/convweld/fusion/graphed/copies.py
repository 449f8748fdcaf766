"""Copies into and out of a graph's own buffers. Nothing that the user holds ever lies in a pool."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, repeat, starmap

import torch
from torch import Tensor

from convweld.runtime.memory import allocator, form_of, rounded_up
from convweld.runtime.torch_compat import copy_many, reinterpret

_MOST_PACKED_BYTES = 2**20  # a larger gradient's second copy would cost the GPU more than its allocation costs the host


def repeats_elements(tensor: Tensor) -> bool:
    """Whether it is broadcast, so that nothing can be copied into its like."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class CopiesOut:
    """Gives fresh copies of the same tensors again and again, with their strides, in a few launches."""

    def __init__(self, sources: Sequence[Tensor], device: torch.device) -> None:
        self._forms, self._allocate = list(map(form_of, sources)), allocator(device)
        places = defaultdict(list)
        for index, source in enumerate(sources):
            places[source.dtype].append(index)
        self._groups = [(group, [sources[index].detach() for index in group]) for group in places.values()]

    def __call__(self) -> list[Tensor]:
        """Their GPU must be the current one."""
        made = list(starmap(self._allocate, self._forms))
        for group, sources in self._groups:
            if len(group) == 1:
                made[group[0]].copy_(sources[0])
            else:
                copy_many([made[index] for index in group], sources)
        return made


class _Packed:
    """Tensors of one dtype, copied side by side."""

    def __init__(self, sources: Sequence[Tensor]) -> None:
        forms = list(map(form_of, sources))
        self._shapes, self._strides = [form.shape for form in forms], [form.strides for form in forms]
        sizes = (rounded_up(form.nbytes) // form.dtype.itemsize for form in forms)
        *self._offsets, elements = accumulate(sizes, initial=0)
        self.whole = sources[0].new_empty(elements)
        copy_many(self.parts_of(self.whole), sources)

    def parts_of(self, whole: Tensor) -> list[Tensor]:
        return list(map(reinterpret, repeat(whole), self._shapes, self._strides, self._offsets))


class GradientCopies:
    """As `CopiesOut`, but most gradients are small, and those share one allocation for each dtype.

    It is made during the capture, so that the graph itself packs them.
    """

    def __init__(self, gradients: Sequence[Tensor | None], device: torch.device) -> None:
        present = {place: each for place, each in enumerate(gradients) if each is not None}
        dense = {place: each.contiguous() if repeats_elements(each) else each for place, each in present.items()}
        large, small = list[int](), defaultdict[torch.dtype, list[int]](list)
        for place, gradient in dense.items():
            is_small = gradient.numel() and form_of(gradient).nbytes <= _MOST_PACKED_BYTES
            (small[gradient.dtype] if is_small else large).append(place)
        self._packs = [_Packed([dense[place] for place in places]) for places in small.values()]
        self._copies = CopiesOut([*(dense[place] for place in large), *(pack.whole for pack in self._packs)], device)
        self._large = len(large)
        made = {place: index for index, place in enumerate(chain(large, *small.values()))}
        self._order = [made.get(place, -1) for place in range(len(gradients))]

    def __call__(self) -> list[Tensor | None]:
        copies = self._copies()
        made: list[Tensor | None] = [*copies[: self._large]]
        for pack, whole in zip(self._packs, copies[self._large :], strict=True):
            made += pack.parts_of(whole)
        made.append(None)
        return list(map(made.__getitem__, self._order))
