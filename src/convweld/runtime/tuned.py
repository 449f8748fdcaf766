"""Tuned plans on disk: one JSON file each, so that no writer can spoil another's. A bad file is a miss."""

import contextlib
import functools
import hashlib
import json
import os
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from convweld.runtime import settings
from convweld.runtime.device import Device, triton_release

FORMAT = 1
SHIPPED = Path(__file__).parents[1] / "plans"
FAULTS = (OSError, ImportError, RuntimeError)  # the last two where no folder can be named
Key = dict[str, Any]  # plain JSON values
Settings = TypeVar("Settings")
FIRST_KERNELS = ("general", "streamed", "sliding")  # those that a plan was tuned among, if it does not name them


class Choice(NamedTuple):
    backend: str
    settings: dict[str, int]  # of the best Triton kernel, also where the vendor's is better still
    tried: tuple[str, ...] = FIRST_KERNELS

    def knows(self, kernels: Iterable[str]) -> bool:
        """Whether the tuning tried them all. If not, its verdict for the vendor says nothing about the new one."""
        return set(kernels) <= set(self.tried)

    def over(self, usual: Settings) -> Settings:
        """A named tuple of settings with these values in it. A field added since the tuning keeps its usual value."""
        found: Any = usual
        return found._replace(**self.settings) if self.settings.keys() <= set(found._fields) else usual


class Entry(NamedTuple):
    key: Key
    choice: Choice
    microseconds: float
    untuned_microseconds: float


def key(op: str, stage: str, device: Device, **problem: Any) -> Key:
    """A tile's speed, and whether it fits at all, depend on the GPU and on the compiler."""
    machine = {"device": device.name, "arch": device.arch, "processors": device.processors, "triton": triton_release()}
    return {"op": op, "stage": stage, **machine, "problem": problem}


def unless_usual(**facts: tuple[Any, Any]) -> dict[str, Any]:
    """Of these (value, usual value) pairs, the values that differ. A fact that joins a key is given so, with the value
    that it had in all earlier plans, whose keys then stay as they were."""
    return {name: value for name, (value, usual) in facts.items() if value != usual}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def name(key: Key) -> str:
    return f"{key['op']}-{key['stage']}-{_digest(key)}.json"


def folder() -> Path:
    return settings.cache_folder() / "plans" / f"v{FORMAT}"


def _parse(path: Path) -> Entry | None:
    try:
        found = json.loads(path.read_bytes())
        if found.pop("checksum") != _digest(found) or found["format"] != FORMAT or name(found["key"]) != path.name:
            return None
        choice = Choice(found["backend"], found["settings"], tuple(found.get("tried", FIRST_KERNELS)))
        return Entry(found["key"], choice, found["microseconds"], found["untuned_microseconds"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


@functools.cache
def _files(setting: str | None) -> dict[str, Path]:
    """The folder is listed once for each value of CONVWELD_CACHE_DIR, so that a miss costs nothing."""
    try:
        return {path.name: path for path in folder().glob("*.json")}
    except FAULTS:
        return {}


_read = functools.lru_cache(maxsize=4096)(_parse)
_unwritten: dict[str, Entry] = {}  # entries that could not be written serve this process all the same


def _portable(key: Key) -> str:
    """Cards of one architecture and size, such as the H100 SXM and the H200, share the plans that ship."""
    return json.dumps([key[part] for part in ("op", "stage", "processors", "triton", "problem")], sort_keys=True)


@functools.cache
def _shipped(arch: str) -> dict[str, Choice]:
    """From a file for each Triton release."""
    try:
        tables = [json.loads(path.read_bytes()) for path in SHIPPED.glob(f"{arch}-*.json")]
        plans = (table | plan for table in tables for plan in table["plans"])
        return {_portable(plan): Choice("triton", plan["settings"]) for plan in plans}
    except (OSError, ValueError):
        return {}


def forget() -> None:
    """Look at the disk again, where another process may have written."""
    _files.cache_clear()
    _read.cache_clear()


def choice(key: Key) -> Choice | None:
    """The user's plan, else one that ships."""
    shipped = _shipped(key["arch"])
    return stored(key) or (shipped.get(_portable(key)) if shipped else None)


def stored(key: Key) -> Choice | None:
    files = _files(settings.cache_setting())
    if not (files or _unwritten):
        return None
    wanted = name(key)
    entry = _unwritten.get(wanted) or (_read(files[wanted]) if wanted in files else None)
    return entry.choice if entry else None


def settings_for(key: Key, usual: Settings) -> Settings:
    return chosen.over(usual) if (chosen := choice(key)) else usual


def store(entry: Entry) -> None:
    """Write by atomic rename. Where that fails, the entry lasts as long as the process."""
    record = {"format": FORMAT, "key": entry.key, **entry.choice._asdict()}
    record |= {"microseconds": entry.microseconds, "untuned_microseconds": entry.untuned_microseconds}
    try:
        _write(folder() / name(entry.key), json.dumps({**record, "checksum": _digest(record)}, indent=1))
    except FAULTS as error:
        if not _unwritten:
            warnings.warn(
                f"Tuned plans cannot be written ({error}), so they last only as long as this process. "
                "Set CONVWELD_CACHE_DIR to a folder that can.",
                stacklevel=1,
            )
        _unwritten[name(entry.key)] = entry
    forget()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def entries() -> Iterator[Entry | None]:
    """Every stored plan, of any GPU; None for each damaged file."""
    return map(_parse, sorted(folder().glob("*.json")))


def clear() -> int:
    """Remove the plans, and the drafts that killed writers left. Returns how many plans there were."""
    plans = list(folder().glob("*.json"))
    for path in (*plans, *folder().glob("*.tmp")):
        path.unlink(missing_ok=True)
    _unwritten.clear()
    forget()
    return len(plans)
