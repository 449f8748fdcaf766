import tempfile
import warnings

import pytest
import triton

from convweld.runtime.disk import place_triton_cache


def test_a_folder_that_cannot_be_written_gets_a_stand_in(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path / "file" / "cache")
        with pytest.warns(UserWarning, match="Set TRITON_CACHE_DIR"):
            place_triton_cache.__wrapped__()
        assert triton.knobs.cache.dir.startswith(str(tmp_path / "convweld-triton-"))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            place_triton_cache.__wrapped__()
