"""Fewer and cheaper guards. Dynamo's own would cost a small model's replay more than its GPU work does."""

import weakref
from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import call, itemgetter
from typing import Any

from torch import nn

from convweld.nn._layers import StandIn
from convweld.runtime.torch_compat import HOOKS, Guard, add_guard, has_hooks, read_guard

_hooks_in = itemgetter(*HOOKS)


def _is_inside_an_entry(guard: Guard, entries: set[str]) -> bool:
    """Which entry stands in a place is guarded. What it holds changes only with something else that is guarded."""
    if guard.same_as:  # that a module's own entry leads back to it
        entry = guard.path.removesuffix(".reference()")
        return entry in entries and entry.rpartition(".")[0] == guard.same_as
    if guard.path in entries:
        return not guard.fixes_identity
    owner, _, attribute = guard.path.rpartition(".")
    return guard.class_of in entries or (owner in entries and attribute.isidentifier())


def _have_no_hooks(modules: Sequence[weakref.ref[nn.Module]], _: object) -> bool:
    """It raises if one of them is gone, which Dynamo takes for a no."""
    return not any(chain.from_iterable(map(_hooks_in, map(vars, map(call, modules)))))


class Sieve:
    """Dynamo's `guard_filter_fn`. It drops the guards that others imply, and `finish` adds one in place of many.

    What is asked of a class is asked once, and not through each of its instances. An entry belongs to one module, so
    where an entry is guarded the module is known, and one pass over all such modules can look for hooks.
    """

    def __init__(self) -> None:
        self._unhooked: list[weakref.ref[nn.Module]] = []

    def __call__(self, candidates: Sequence[Any]) -> list[bool]:
        guards = list(map(read_guard, candidates))
        entries = {each.path for each in guards if each.fixes_identity and isinstance(each.value, StandIn)}
        values = {each.path: each.value for each in guards if each.fixes_class}
        constants = {each.path for each in guards if each.fixes_value}
        known = ((path, value) for path, value in values.items() if f"{path}.forward" in entries)
        unhooked = {
            path: module for path, module in known if module.forward.__self__ is module and not has_hooks(module)
        }
        self._unhooked = list(map(weakref.ref, unhooked.values()))
        hooks = {f"{path}.{name}" for path in unhooked for name in HOOKS}
        asked = set[Any]()

        def is_needed(guard: Guard) -> bool:
            if _is_inside_an_entry(guard, entries) or guard.path in hooks:
                return False
            if guard.fixes_length and guard.path in constants:
                return False
            if guard.class_of not in values:
                return True
            kind = type(values[guard.class_of])
            question = kind, guard.path.replace(f"type({guard.class_of})", "type"), guard.check
            is_new = question not in asked
            asked.add(question)
            return is_new

        return list(map(is_needed, guards))

    def finish(self, converted: Any) -> None:
        """For the trace whose guards it saw last, before that is first used."""
        if converted.guarded_code is not None and self._unhooked:
            add_guard(converted, partial(_have_no_hooks, self._unhooked), "no fused module has a hook")
