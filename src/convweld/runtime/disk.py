"""Making sure that Triton has somewhere to keep what it compiles."""

import atexit
import functools
import os
import shutil
import tempfile
import warnings

import triton


@functools.cache
def place_triton_cache() -> None:
    """Triton raises if it cannot write its cache, as in a read-only home. A private temporary folder then stands in."""
    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        triton.knobs.cache.dir = stand_in = tempfile.mkdtemp(prefix="convweld-triton-")
        owner = os.getpid()
        atexit.register(lambda: shutil.rmtree(stand_in, ignore_errors=True) if os.getpid() == owner else None)
        warnings.warn(
            f"Triton's cache folder cannot be written ({error}), so kernels compile again in every process. "
            "Set TRITON_CACHE_DIR to a folder that can.",
            stacklevel=1,
        )
