"""One small package for each real build backend. All have the same sources, and the same PROBE."""

import textwrap

PROBE = """
import importlib.metadata, importlib.resources, pkg
found = {"version": importlib.metadata.version("pkg").partition("+")[0], "fast": pkg.fast()}
for file in importlib.resources.files("pkg").iterdir():
    if file.name.startswith("part_") and file.is_file():
        with importlib.resources.as_file(file) as path:
            found[file.name] = path.read_text(), bool(path.stat().st_mode & 0o100)
print(sorted(found.items()))
"""
_C = """
#include <Python.h>
#include "number.h"
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast"};
PyMODINIT_FUNC PyInit__fast(void) {
    PyObject *made = PyModule_Create(&module);
    PyModule_AddIntConstant(made, "NUMBER", NUMBER + FLAG);
    return made;
}
"""
_COMPILED = {
    "native/number.h": "#define NUMBER 0\n",
    "src/pkg/__init__.py": "from ._fast import NUMBER\nfast = lambda: NUMBER\n",
}
_SCM = 'dynamic = ["version"]\n[tool.setuptools_scm]'


def _pyproject(requires, backend, more='version = "1"'):
    return (
        f'[build-system]\nrequires = {requires}\nbuild-backend = "{backend}"\n'
        f'[project]\nname = "pkg"\ndescription = ""\n{more}\n'
    )


BACKENDS = {
    "setuptools": {
        **_COMPILED,
        "pyproject.toml": _pyproject(
            ["setuptools", "setuptools-scm"], "setuptools.build_meta", _SCM
        ),
        "setup.py": """
            from setuptools import Extension, setup
            setup(ext_modules=[Extension("pkg._fast", ["native/fast.c"])])
        """,
        "native/fast.c": _C,
    },
    "cython": {
        **_COMPILED,
        "pyproject.toml": _pyproject(["setuptools", "cython"], "setuptools.build_meta"),
        "setup.py": """
            import os
            from Cython.Build import cythonize
            from setuptools import Extension, setup
            modules = [Extension("pkg._fast", ["native/fast.pyx"])]
            flag = {"CHOSEN": int(os.environ["CFLAGS"].rpartition("=")[2])}
            setup(ext_modules=cythonize(modules, compile_time_env=flag), package_data={"pkg": ["part_*"]})
        """,
        "native/fast.pyx": 'cdef extern from "number.h":\n    int number "NUMBER"\nNUMBER = number + CHOSEN\n',
    },
    "meson-python": {
        **_COMPILED,
        "pyproject.toml": _pyproject(["meson-python"], "mesonpy"),
        "meson.build": """
            project('pkg', 'c')
            py = import('python').find_installation(pure: false)
            py.extension_module('_fast', 'native/fast.c', install: true, subdir: 'pkg')
            code = 'import glob, os; print(*filter(os.path.isfile, glob.glob("src/pkg/part_*")))'
            parts = run_command(py, '-c', code, check: true).stdout().split()
            py.install_sources('src/pkg/__init__.py', parts, subdir: 'pkg')
        """,
        "native/fast.c": _C,
    },
    "scikit-build-core": {
        **_COMPILED,
        "pyproject.toml": _pyproject(["scikit-build-core"], "scikit_build_core.build"),
        "CMakeLists.txt": """
            cmake_minimum_required(VERSION 3.18)
            project(pkg C)
            find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
            python_add_library(_fast MODULE native/fast.c WITH_SOABI)
            install(TARGETS _fast DESTINATION pkg)
        """,
        "native/fast.c": _C,
    },
    "hatchling": {
        "pyproject.toml": _pyproject(
            ["hatchling", "hatch-vcs"],
            "hatchling.build",
            'dynamic = ["version"]\n[tool.hatch]\nversion.source = "vcs"\n'
            'build.targets.wheel = { packages = ["src/pkg"], force-include = { "native/number.h" = "copied.h" } }',
        ),
        "native/number.h": "0",
        "src/pkg/__init__.py": "import sysconfig\nfast = open(sysconfig.get_path('purelib') + '/copied.h').read\n",
    },
    "flit": {
        "pyproject.toml": _pyproject(["flit_core"], "flit_core.buildapi", 'dynamic = ["version"]'),
        "src/pkg/__init__.py": '__version__ = "0"\nfast = lambda: 0\n',
    },
}


def write(project, backend):
    for name, text in BACKENDS[backend].items():
        project.write(name, textwrap.dedent(text).lstrip())
