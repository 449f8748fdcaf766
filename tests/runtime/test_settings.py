import pytest

from convweld.runtime import settings


@pytest.mark.parametrize(
    ("value", "disabled"),
    [("", []), ("all", ["conv", "depthwise"]), ("conv", ["conv"]), ("softmax, Depthwise ", ["depthwise"]), ("con", [])],
)
def test_the_vendor_is_turned_off_by_op(monkeypatch, value, disabled):
    monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", value)
    assert [op for op in ("conv", "depthwise") if settings.vendor_disabled(op)] == disabled


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("True", True), ("0", False), ("", False)])
def test_the_interpreter_switch(monkeypatch, value, expected):
    with monkeypatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", value)
        assert settings.interpreting() is expected


def test_the_cache_folder_is_the_users_choice_and_is_not_created(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVWELD_CACHE_DIR", str(tmp_path / "plans"))
    assert settings.cache_folder() == tmp_path / "plans"
    assert not settings.cache_folder().exists()


def test_the_default_cache_folder_is_the_platforms(monkeypatch):
    platformdirs = pytest.importorskip("platformdirs")
    monkeypatch.setenv("CONVWELD_CACHE_DIR", "")
    assert settings.cache_folder() == platformdirs.user_cache_path("convweld")
