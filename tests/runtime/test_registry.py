from dataclasses import dataclass

import pytest
import torch

from convweld.runtime import device
from convweld.runtime.context import Call
from convweld.runtime.device import Device
from convweld.runtime.errors import BackendError
from convweld.runtime.registry import Deferred, Kernel, Registry

HOPPER = Device("cuda", "H100", "sm_90", 0)
TURING = Device("cuda", "T4", "sm_75", 0)
CPU = Device("cpu", "cpu")


@dataclass(frozen=True)
class Problem:
    device: Device = HOPPER
    dtype: torch.dtype = torch.float16
    layout: str = "nhwc"


@pytest.fixture(autouse=True)
def plain_settings(monkeypatch):
    monkeypatch.setattr(device, "has_triton", lambda: True)
    monkeypatch.delenv("CONVWELD_DISABLE_VENDOR", raising=False)


def kernel(backend, stage="forward", **options):
    options.setdefault("build", lambda problem: (backend, problem))
    return Kernel("blur", stage, backend, f"{backend}_blur", **options)


def three_backends(**triton_options):
    registry = Registry()
    for found in kernel("reference"), kernel("vendor"), kernel("triton", **triton_options):
        registry.register(found)
    return registry


def choose(registry, problem, requested=None, strict=True):
    found, reason = registry.choose("blur", "forward", problem, requested, strict=strict)
    return found.backend, reason


@pytest.mark.parametrize(
    ("options", "problem", "backend", "reason"),
    [
        ({}, Problem(), "triton", ""),
        ({"dtypes": (torch.float32,)}, Problem(), "vendor", "no kernel for torch.float16"),
        ({"layouts": ("nchw",)}, Problem(), "vendor", "no kernel for the nhwc layout"),
        ({"refuses": lambda problem: ["too wide", "too tall"]}, Problem(), "vendor", "too wide; too tall"),
        ({"yields": lambda problem: ["slower here"]}, Problem(), "vendor", "slower here"),
        ({}, Problem(TURING), "vendor", "T4 is older than compute capability 8.0"),
        ({}, Problem(CPU), "reference", "the tensors are on cpu, not on a GPU"),
    ],
)
def test_the_automatic_choice_falls_back_and_says_why(options, problem, backend, reason):
    assert choose(three_backends(**options), problem) == (backend, reason)


@pytest.mark.parametrize("requested", ["triton", "vendor", "reference"])
def test_a_name_beats_the_rules(requested, monkeypatch):
    monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", "all")
    assert choose(three_backends(yields=lambda problem: ["slower here"]), Problem(), requested) == (requested, "")


def test_a_named_back_end_that_cannot_serve_lists_every_reason_or_falls_back():
    registry = Registry()
    registry.register(kernel("triton", refuses=lambda problem: ["too wide"]))
    registry.register(kernel("reference"))
    with pytest.raises(BackendError) as raised:
        choose(registry, Problem(), "triton")
    assert [line.strip() for line in str(raised.value).splitlines()] == [
        "the triton back end cannot run blur forward:",
        "triton: too wide",
        "vendor: no blur forward kernel",
        "reference: can serve it",
    ]
    assert choose(registry, Problem(), "triton", strict=False) == ("reference", "too wide")


def test_an_unknown_pass_raises():
    with pytest.raises(BackendError, match="no back end can run blur backward"):
        three_backends().choose("blur", "backward", Problem(), None, strict=False)


def test_without_the_vendor_a_yielding_kernel_runs_and_a_refusing_one_does_not(monkeypatch):
    monkeypatch.setenv("CONVWELD_DISABLE_VENDOR", "blur")
    assert choose(three_backends(yields=lambda problem: ["slower here"]), Problem()) == ("triton", "")
    assert choose(three_backends(refuses=lambda problem: ["too wide"]), Problem()) == (
        "reference",
        "too wide; CONVWELD_DISABLE_VENDOR turns it off",
    )


def test_kernels_of_one_back_end_share_a_pass_by_dtype():
    registry, half, single = Registry(), *(kernel("triton", dtypes=(d,)) for d in (torch.float16, torch.float32))
    registry.register(half)
    registry.register(single)
    assert registry.choose("blur", "forward", Problem(), None, strict=True)[0] is half
    assert registry.choose("blur", "forward", Problem(dtype=torch.float32), None, strict=True)[0] is single


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (kernel("triton"), "already serves"),
        (kernel("triton", dtypes=(torch.float32, torch.float16), layouts=("nchw",)), "already serves"),
        (kernel("vendor", "data_gradient", build=Deferred("math:sqrt")), "one function is registered as triton and as"),
        (kernel("cuda"), "unknown back end"),
    ],
)
def test_a_mistaken_registration_raises_and_adds_nothing(new, message):
    registry, old = Registry(), kernel("triton", dtypes=(torch.float16,), build=Deferred("math:sqrt"))
    registry.register(old)
    with pytest.raises(ValueError, match=message):
        registry.register(new)
    assert registry.kernels == [old]


def test_a_plan_holds_what_was_built_and_how_it_is_recorded():
    class Variant:
        kernel = "blur_split"

    registry = three_backends(refuses=lambda problem: ["too wide"])
    registry.register(kernel("triton", "weight_gradient", build=lambda problem: Variant))
    forward = registry.plan("blur", "forward", Problem(), None, strict=True)
    assert forward[:2] == (("vendor", Problem()), Call("blur", "forward", "vendor", "vendor_blur", "too wide"))
    backward = registry.plan("blur", "weight_gradient", Problem(), None, strict=True)
    assert backward[:2] == (Variant, Call("blur", "backward", "triton", "blur_split"))


def test_a_deferred_builder_is_imported_at_its_first_call():
    assert Deferred("math:sqrt")(9) == 3
    missing = Deferred("convweld.no_such_module:build")
    with pytest.raises(ModuleNotFoundError):
        missing(Problem())
