"""The environment variables that builds read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePosixPath

from orchestrator.environments.spec.sources import digest
from orchestrator.matrix.model import Cell

# These stay text until they are needed, since most runs build nothing.
_ONLY_FOR_BUILDS = (
    r"CC|CXX|FC|AR|LDSHARED|LDCXXSHARED|CL|_CL_|_?LINK_?|(C|CPP|CXX|F|LD|ARCH|RUST|CUDA|NVCC)FLAGS"
    r"|(CMAKE|SKBUILD|MESON|MATURIN|PYO3|CYTHON|HATCH_BUILD|SETUPTOOLS|CARGO_PROFILE)_\w+"
    r"|MACOSX_DEPLOYMENT_TARGET|DIST_EXTRA_CONFIG|NVCC_\w+_FLAGS|CUDACXX|CUDAHOSTCXX|CUDAARCHS"
)
_ALSO_FOR_TESTS = (
    r"CUDA_(HOME|PATH)|TORCH_CUDA_ARCH_LIST|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH"
    r"|PKG_CONFIG_PATH|INCLUDE|LIB|SDKROOT|RUSTUP_TOOLCHAIN|(NIX|SPACK)_\w*FLAGS\w*"
)
_ONLY_FOR_SPEED = r"CMAKE_(BUILD_PARALLEL_LEVEL|VERBOSE_MAKEFILE)|SKBUILD_(BUILD|CMAKE)_VERBOSE"
_SCRIPT = (
    r".*\.(py|cmake|sh|mk)|(.*/)?(CMakeLists\.txt|meson\.build|Makefile|build\.rs|pyproject\.toml)"
)
_NAMED = (
    r"""(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)|["'](\w+)["'] in (?:os\.)?environ"""
    r"""|(?:ENV\{|\$[{(]?|env\s*=\s*["'])([A-Za-z]\w+)|["']([A-Z][A-Z\d_]+)["']"""
)


def _scripts(tree: Path, names: Iterable[str]) -> str:
    paths = (tree / name for name in names if re.fullmatch(_SCRIPT, name))
    return "".join(path.read_text("utf-8", "replace") for path in paths if path.is_file())


def named_in(tree: Path, names: Iterable[str]) -> list[str]:
    """Return each word that may be the name of a variable, in the scripts among these files."""
    found = re.finditer(_NAMED, _scripts(tree, names))
    return sorted({match[match.lastindex or 0] for match in found})


def named_by_a_build(tree: Path, names: Collection[str]) -> list[str]:
    """Like `named_in`, but a module in a package counts only if a script imports or names it."""
    packages = {name.rpartition("/")[0] for name in names if name.endswith("/__init__.py")}
    package_of = {}
    for name in filter(re.compile(_SCRIPT).fullmatch, names):
        folders = reversed(PurePosixPath(name).parents if name.endswith(".py") else ())
        package_of[name] = next((folder.name for folder in folders if str(folder) in packages), "")
    text = _scripts(tree, (name for name, package in package_of.items() if not package))
    imported = {"", *re.findall(r"""(?:from|import|build-backend\s*=)\s+["']?(\w+)""", text)}
    paths = tuple(re.findall(r"\w+/\w+\.py\b", text))
    return named_in(
        tree, (name for name in package_of if package_of[name] in imported or name.endswith(paths))
    )


def of_a_build(environ: Mapping[str, str], named: Collection[str]) -> dict[str, str]:
    """Return a digest of each variable that is set and may change what a build makes."""
    known = f"(?!{_ONLY_FOR_SPEED})({_ONLY_FOR_BUILDS}|{_ALSO_FOR_TESTS})"
    names = (name for name in environ if name in named or re.fullmatch(known, name))
    return {name: digest(environ[name]) for name in names}


def misplaced(cell: Cell) -> list[str]:
    """Return a sentence for each variable in `env` that seems to be meant for the build."""
    keys = {"UV_RESOLUTION": "resolution", "UV_PRERELEASE": "prerelease"}
    names = {name for env in (cell.env, *(group.env for group in cell.groups)) for name in env}
    return [
        f"env.{name} reaches only the tests; for what is built and installed, "
        f"set {keys.get(name, f'build-env.{name}')}"
        for name in sorted(names - cell.install.build_env.keys())
        if name.startswith("UV_") or re.fullmatch(_ONLY_FOR_BUILDS, name)
    ]
