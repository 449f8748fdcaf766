"""Every environment variable that convweld reads."""

import os
from pathlib import Path

# os.environ.get encodes its key at each call, which is too slow for a value that every plan key holds.
_raw_environment = getattr(os.environ, "_data", os.environ)
_DISABLE_VENDOR = os.environ.encodekey("CONVWELD_DISABLE_VENDOR")


def fingerprint() -> object:
    """A hashable value that changes with any setting that plans depend on."""
    return _raw_environment.get(_DISABLE_VENDOR)


def vendor_disabled(op: str) -> bool:
    """Whether CONVWELD_DISABLE_VENDOR (`all`, or op names with commas between) covers this op."""
    names = {name.strip().lower() for name in os.environ.get("CONVWELD_DISABLE_VENDOR", "").split(",")}
    return "all" in names or op in names


def cache_setting() -> str | None:
    return os.environ.get("CONVWELD_CACHE_DIR")


def cache_folder() -> Path:
    """CONVWELD_CACHE_DIR, or the platform's place for a user's caches."""
    if chosen := cache_setting():
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("convweld", appauthor=False)


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU. Triton reads this once, when it is imported."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
