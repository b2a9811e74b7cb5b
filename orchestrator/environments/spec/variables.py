"""The environment variables that builds read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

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
    r"|PKG_CONFIG_PATH|INCLUDE|LIB|SDKROOT|RUSTUP_TOOLCHAIN"
)
_READ_BY_A_SCRIPT = (
    r"""(?:environ(?:\.get)?|getenv)\s*[(\[]\s*["'](\w+)"""
    r"""|["'](\w+)["'] in (?:os\.)?environ|ENV\{(\w+)"""
)
# These differ from one start to the next, or change only how fast a build is.
_PASSING = (
    r"(PYTHON)?PATH|VIRTUAL_ENV|PWD|HOME|TE?MP(DIR)?|TERM|(ORCHESTRATOR|NOX|SLURM|GITHUB)_\w+"
    r"|\w*(PARALLEL|JOBS|VERBOSE)\w*"
)


def named_in(scripts: Iterable[str]) -> list[str]:
    """The variables that build scripts ask for by name."""
    found = (match for text in scripts for match in re.finditer(_READ_BY_A_SCRIPT, text))
    return sorted({match[match.lastindex or 0] for match in found})


def of_a_build(environ: Mapping[str, str], named: Iterable[str]) -> dict[str, str]:
    """A digest of each variable that is set and may change what a build makes."""
    return {
        name: digest(value)
        for name, value in environ.items()
        if (name in named or re.fullmatch(f"{_ONLY_FOR_BUILDS}|{_ALSO_FOR_TESTS}", name))
        and not re.fullmatch(_PASSING, name)
    }


def misplaced(cell: Cell) -> list[str]:
    """A sentence for each variable in `env` that looks as if it was meant for the build."""
    keys = {"UV_RESOLUTION": "resolution", "UV_PRERELEASE": "prerelease"}
    names = {name for env in (cell.env, *(group.env for group in cell.groups)) for name in env}
    return [
        f"env.{name} reaches only the tests; for what is built and installed, "
        f"set {keys.get(name, f'build-env.{name}')}"
        for name in sorted(names - cell.install.build_env.keys())
        if name.startswith("UV_") or re.fullmatch(_ONLY_FOR_BUILDS, name)
    ]
