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
