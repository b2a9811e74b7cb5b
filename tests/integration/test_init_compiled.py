"""`init` on compiled packages in a flat layout, where the tree would hide the wheel."""

import pytest
from harness import posix_only

SETUP = """
from setuptools import Extension, setup

setup(
    name="wav",
    packages=["wav"],
    package_data={"wav": ["tests/*.py"]},
    ext_modules=[Extension("wav._fast", ["wav/fast.c"])],
)
"""
EXTENSION = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast"};
PyMODINIT_FUNC PyInit__fast(void) { return PyModuleDef_Init(&module); }
"""
FIXTURE = "import pytest, wav\n\n@pytest.fixture\ndef fast():\n    return wav._fast\n"


@posix_only
@pytest.mark.parametrize(
    ("conftest", "tests"), [("wav/conftest.py", "wav/tests"), ("conftest.py", "tests")]
)
def test_the_tests_get_the_wheel(project, conftest, tests):
    project.write("setup.py", SETUP)
    project.write("wav/fast.c", EXTENSION)
    project.write("wav/__init__.py", "from . import _fast")
    project.write(conftest, FIXTURE)
    project.write(f"{tests}/test_a.py", "def test_a(fast): assert 'site-packages' in fast.__file__")
    project.cli("init").expect(0)
    assert project.run().expect(0).outcomes == {"test_a": "passed"}
