"""Kernels that are loaded side by side each get their own C launcher."""

import os
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from triton.runtime.build import compile_module_from_src

from convweld.runtime import launcher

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
    return compile_module_from_src(SOURCE % signature, "__triton_launcher")


@pytest.fixture
def pool(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return launcher._compilers(os.getpid())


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
