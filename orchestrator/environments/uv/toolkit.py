"""Hold NVIDIA's libraries to the CUDA minor that a cell names.

Few packages ask for them through cuda-toolkit, and it leaves some unbounded itself. Its metadata
does say which versions make up a release, and most libraries have version numbers of their own.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import re
import sys
import tempfile
from collections.abc import Callable, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from orchestrator import files
from orchestrator.environments.spec.recipe import RUN_PARALLEL, Recipe, index_arguments
from orchestrator.environments.spec.requirement_files import normal_name, requirement_name
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun

# Where cuda-toolkit cannot be fetched, at least these are known to carry its number.
_NUMBERED_ALIKE = ("cuda-nvrtc", "cuda-runtime", "cuda-nvcc", "nvjitlink", "nvfatbin", "nvvm")


def _series_in(release: str, resolution: str, recipe: Recipe, tools: Tools) -> dict[str, Version]:
    """Return each library's major and minor in the "lowest" or "highest" patch of a release."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
        command = ["pip", "install", "--no-deps", f"--python={sys.executable}"]
        command += [f"--target={scratch}", f"--resolution={resolution}", *index_arguments(recipe)]
        tools.uv([*command, f"cuda-toolkit=={release}.*"], "read cuda-toolkit")
        found = importlib.metadata.distributions(path=[scratch])
        requirements = [Requirement(text) for dist in found for text in dist.requires or ()]
    return {
        normal_name(needed.name): Version(".".join(bound.version.split(".")[:2]))
        for needed in requirements
        for bound in needed.specifier
        if bound.operator in ("==", ">=")
    }


def library_ranges(recipe: Recipe, tools: Tools) -> dict[str, str]:
    """Return each library's versions in the patch releases of the cell's toolkit."""
    if not (minor := recipe.cuda_minor):
        return {}
    kept = files.state_folder(tools.root, "built") / f"cuda-toolkit-{minor}.table"
    if not recipe.refresh_all and (ranges := files.read_json_table(kept)):
        return ranges
    with contextlib.suppress(CannotRun):
        first, last = (_series_in(minor, end, recipe, tools) for end in ("lowest", "highest"))
        ranges = {
            name: f">={first.get(name, newest)},<{newest.major}.{newest.minor + 1}"
            for name, newest in last.items()
        }
        files.write_json(kept, ranges)
        return ranges
    suffix = "-cu12" if minor.startswith("12.") else ""
    return {f"nvidia-{name}{suffix}": f"=={minor}.*" for name in _NUMBERED_ALIKE}


def holding(recipe: Recipe, tools: Tools, resolve: Callable[[Recipe], object]) -> None:
    """Call `resolve` with our own bounds, and again without each that a conflict names.

    The bounds are on NVIDIA's libraries, and on pytest-run-parallel, which only copies depend on.
    """
    ranges = {} if recipe.lock or recipe.exact else library_ranges(recipe, tools)
    while True:
        held = (name + allowed for name, allowed in ranges.items())
        try:
            resolve(recipe._replace(constraints=(*recipe.constraints, *held)))
            return
        except CannotRun as error:
            named = set(re.findall(r"\w+(?:-\w+)+", str(error)))
            plugin = requirement_name(RUN_PARALLEL)
            if "No solution found" not in str(error):
                raise
            if ranges.keys() & named:
                ranges = {name: allowed for name, allowed in ranges.items() if name not in named}
            elif plugin in named and RUN_PARALLEL in recipe.specifiers:
                others = (text for text in recipe.specifiers if text != RUN_PARALLEL)
                recipe = recipe._replace(specifiers=(*others, plugin))
            else:
                raise


def differences(recipe: Recipe, tools: Tools, packages: Mapping[str, str]) -> list[str]:
    """Return a notice for each installed library that is not from the cell's CUDA minor."""
    if not any(name.startswith("nvidia-") for name in packages):
        return []
    return [
        f"{name} is {packages[name]}, which is not from CUDA {recipe.cuda_minor}: that has "
        f"{allowed}, but the cell's packages or its lock ask for another"
        for name, allowed in library_ranges(recipe, tools).items()
        if name in packages and not SpecifierSet(allowed).contains(packages[name], prereleases=True)
    ]
