"""The facts that a trace relied on, compiled into one function that checks them and fetches the live objects."""

from collections.abc import Callable
from typing import Any

from convweld.nn._layers import is_watched

# Takes the traced module. Returns the objects that the program uses, or None if a fact no longer holds.
Bind = Callable[[Any], tuple[Any, ...] | None]


class Guards:
    """Facts are Python expressions over variables. Modules are reached by name from `root`, never by identity, so a
    copy or a replica of a module binds its own children."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._constants: dict[str, Any] = {"is_watched": is_watched}
        self._names: dict[object, str] = {}
        self._slots: dict[str, int] = {}

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def variable(self, expression: str) -> str:
        name = self._names.setdefault(expression, f"v{len(self._names)}")
        self._lines[f"{name} = {expression}"] = None
        return name

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def slot(self, name: str) -> int:
        """Where a variable or a constant stands in what `Bind` returns."""
        return self._slots.setdefault(name, len(self._slots))

    def compile(self) -> Bind:
        body = [*self._lines, f"return ({''.join(name + ', ' for name in self._slots)})"]
        lines = ["def bind(root):", "    try:", *(" " * 8 + line for line in body)]
        lines += ["    except (AttributeError, KeyError): return None"]
        namespace = dict(self._constants)
        exec(compile("\n".join(lines), "<convweld guards>", "exec"), namespace)
        return namespace["bind"]
