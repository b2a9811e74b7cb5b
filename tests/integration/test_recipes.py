"""The guide's recipes, taken from its pages and run."""

import re

import pytest
from harness import PYTHON, REPOSITORY, posix_only
from packages import pyproject, serving, wheel

EXTENSION = """
#include <Python.h>
static PyObject *peek(PyObject *self, PyObject *index) {
    volatile char *cells = calloc(4, 1);
    long value = cells[PyLong_AsLong(index)];
    free((void *)cells);
    return PyLong_FromLong(value);
}
static PyMethodDef methods[] = {{"peek", peek, METH_O}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_fast", NULL, 0, methods};
PyMODINIT_FUNC PyInit__fast(void) { return PyModuleDef_Init(&module); }
"""


def follow(project, page, heading):
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    recipe = re.search(rf"(?s)# {heading}\n.*?```toml\n(.*?)```", text)[1]
    project.write("matrices/m.toml", re.sub(r"python = \[.*\]", f'python = "{PYTHON}"', recipe))


def extension(project, folder):
    modules = '[tool.setuptools]\npackages = ["demo"]\n'
    modules += f'package-dir = {{ demo = "{folder}" }}\n'
    modules += 'ext-modules = [{ name = "demo._fast", sources = ["fast.c"] }]'
    project.write("pyproject.toml", pyproject("demo", "setuptools", modules))
    project.write("fast.c", EXTENSION)
    project.write(f"{folder}/__init__.py", "from ._fast import peek")
    project.write("tests/test_a.py", "import demo\ndef test_inside(): assert demo.peek(3) == 0")


def test_lowest_bounds(project):
    follow(project, "environments.md", "Lowest bounds")
    project.write("pyproject.toml", pyproject("demo", more='dependencies = ["idna>=3.7"]'))
    project.write("demo.py")
    project.write("test_a.py", "import idna\ndef test_a(): assert idna.__version__ != '3.7'")
    newest, lowest = project.run().expect(1).record["cells"]
    assert (newest["verdict"], lowest["verdict"]) == ("passed", "failed")


def test_nightlies(project, tmp_path):
    follow(project, "environments.md", "Nightlies")
    project.write("test_a.py", "import numpy\ndef test_a(): assert numpy.VERSION == '9.dev1'")
    with serving(tmp_path / "index") as url:
        for code, version in enumerate(("9.dev1", "9.dev2")):
            wheel(tmp_path / "index/numpy", "numpy", version)
            result = project.run(env={"NIGHTLY_INDEX": url}).expect(code)
            assert result.cell["packages"]["numpy"] == version


@posix_only
@pytest.mark.exhaustive
def test_a_sanitizer_build(project):
    follow(project, "builds.md", "Builds")
    extension(project, "src/demo")
    project.write("tests/test_b.py", "import demo\ndef test_beyond(): demo.peek(4)")
    plain, sanitized = project.run().expect(1).record["cells"]
    assert plain["verdict"] == "passed"
    [red] = [test for test in sanitized["tests"] if test["outcome"] != "passed"]
    assert red["id"] == "tests/test_b.py::test_beyond"
    assert "heap-buffer-overflow" in str(red)


@posix_only
def test_a_wheel_cell_is_red_on_the_library_of_an_editable_one(project):
    extension(project, "demo")
    project.write("conftest.py")
    project.matrix('package = "{kind}"', axes='kind = ["editable", "wheel"]')
    project.run("*editable").expect(0)
    result = project.run("*wheel").expect(1)
    assert "imported demo._fast from" in result.problems
