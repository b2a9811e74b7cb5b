"""`nox -s upstream` proves nothing unless the cells of the other tests get its versions."""

import os
from pathlib import Path

import pytest


@pytest.mark.skipif("UPSTREAM_PINS" not in os.environ, reason="only under `nox -s upstream`")
def test_cells_get_the_newest_versions(project):
    pins = dict(pin.split("==") for pin in Path(os.environ["UPSTREAM_PINS"]).read_text().split())
    project.matrix('deps = ["pytest-xdist"]\nthreads = 1')
    project.write(
        "test_a.py",
        f"""
        from importlib.metadata import version
        def test_versions():
            for name in ("pytest", "pytest-run-parallel", "pytest-xdist"):
                assert version(name) == {pins}[name]
        """,
    )
    assert project.run().expect(0).outcomes == {"test_versions": "passed"}
