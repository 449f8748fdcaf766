"""Kernels that are built side by side each get their own C launcher, and a failure keeps its cause."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from triton.runtime import build

from convweld.runtime import compiler
from convweld.runtime.errors import BuildError
from tests.support.targets import ROOT

# As Triton 3.6 makes one: every signature's module has the same name, and the old kind of initialization.
SOURCE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "__triton_launcher", NULL, -1, NULL};
PyMODINIT_FUNC PyInit___triton_launcher(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "signature", %d);
    return module;
}
"""
pytestmark = pytest.mark.skipif(
    not (shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()),
    reason="needs a C compiler and Python's headers",
)


def load(signature):
    return build.compile_module_from_src(SOURCE % signature, "__triton_launcher")


@pytest.fixture
def pool(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return compiler._pool(os.getpid())


def test_loading_a_launcher_again_leaves_the_others_as_they_are(pool):
    modules = [pool.submit(load, 0).result(), load(1), pool.submit(load, 0).result(), load(1)]
    assert [module.signature for module in modules] == [0, 1, 0, 1]


def test_threads_never_get_each_others_launchers(pool):
    signatures, interval = [0, 1, 2] * 300, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            modules = list(threads.map(load, signatures))
    finally:
        sys.setswitchinterval(interval)
    assert [module.signature for module in modules] == signatures


@pytest.mark.parametrize("compiler_name", ["no-such-compiler", "false"])
def test_a_failed_build_names_the_c_compiler_and_is_not_tried_again(pool, monkeypatch, compiler_name):
    monkeypatch.setenv("CC", compiler_name)
    if hasattr(build, "_find_compiler"):  # it remembers its answer
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    key, tries = object(), []

    def work():
        tries.append(key)
        load(7)

    compiler.start(key, work)
    for _ in range(2):
        with pytest.raises(BuildError, match=f"C compiler.*{compiler_name}"):
            compiler.finish(key, work)
    assert len(tries) == 1


def test_an_interrupted_build_is_tried_again():
    def interrupted():
        raise KeyboardInterrupt

    key, tries = object(), []
    with pytest.raises(KeyboardInterrupt):
        compiler.finish(key, interrupted)
    compiler.finish(key, lambda: tries.append(key))
    assert tries


A_FIRST_BUILD = """
import sys, torch
from convweld.runtime.launcher import Launch
from tests.runtime.test_launcher import fill
from tests.support.targets import DEVICES, compile_launch

before, device = set(sys.modules), DEVICES["sm_90"]
compile_launch(Launch(fill, device, (1,), value=1, BLOCK=32), (torch.empty(32, device="meta"),), device)
print([name for name in sys.modules.keys() - before if name.startswith("triton")])
"""


def test_a_build_imports_no_part_of_triton_since_threads_could_deadlock_there(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", A_FIRST_BUILD], env=environment, text=True).strip() == "[]"
