"""Run as a module: turns the plans that `convweld tune` stored for one GPU into the table that ships for its kind."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from convweld.bench.errors import SetupError
from convweld.runtime import tuned

_LEAST_GAIN = 0.95
_MACHINE = ("device", "arch", "processors", "triton")


def write(entries: Iterable[tuned.Entry | None], folder: Path) -> Path:
    """Only tiles that clearly beat the rules' are kept. Whether the vendor is better depends on the host too."""
    kept = [
        entry
        for entry in entries
        if entry and entry.choice.backend == "triton" and entry.microseconds <= _LEAST_GAIN * entry.untuned_microseconds
    ]
    machines = {tuple(entry.key[part] for part in _MACHINE) for entry in kept}
    if len(machines) != 1:
        raise SetupError(f"expected plans that beat the rules for one GPU and Triton release, found {len(machines)}")
    plans = [
        {part: entry.key[part] for part in ("op", "stage", "problem")}
        | {"settings": entry.choice.settings, "microseconds": [entry.untuned_microseconds, entry.microseconds]}
        for entry in kept
    ]
    head = json.dumps(dict(zip(_MACHINE, machines.pop(), strict=True))).removesuffix("}")
    path = folder / "{arch}-triton{triton}.json".format(**kept[0].key)
    folder.mkdir(exist_ok=True)
    path.write_text(f'{head}, "plans": [\n' + ",\n".join(sorted(map(json.dumps, plans))) + "\n]}\n", encoding="utf-8")
    return path


if __name__ == "__main__":
    try:
        print(f"Wrote {write(tuned.entries(), tuned.SHIPPED)}")
    except SetupError as error:
        sys.exit(f"error: {error}")
