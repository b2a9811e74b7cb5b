"""Which files of a source tree a build may depend on. One counts unless it is known not to.

Names are paths from the tree, with forward slashes.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from orchestrator import files
from orchestrator.environments.spec import sources

SCRATCH_PREFIX = ".orchestrator-build-"
OUTPUT_AT_THE_TOP = ("build", "dist", "target")

# Never looked at: what version control, editors, test tools and Python itself write.
_TOOLS_OWN = re.compile(
    r"\.(git|hg|jj|svn|hypothesis|nox|tox|eggs|pixi|idea|vscode|benchmarks|ipynb_checkpoints)"
    r"|\.orchestrator.*|\.coverage.*|\..*cache.*|\.DS_Store|\.#.*|\..*\.sw[a-p]|.*~|\.nfs.*"
    r"|__pycache__|node_modules|htmlcov|.*\.egg-info"
)
_NO_SOURCE_BESIDE = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt", "meson-info")
# Tests, documents and other tools' settings. They count only if the wheel holds them.
_INCIDENTAL_FOLDER = re.compile(
    r"(.*/)?(unit_?)?tests?/|(docs?|examples?|bench(marks?)?|ci|\.(ci|github|gitlab|circleci))/"
)
_INCIDENTAL_FILE = re.compile(
    r"test_.*\.py|.*_test\.py|conftest\.py|noxfile\.py|(tox|\.?pytest|\.?mypy|\.?ruff)\.(ini|toml)"
    r"|.*\.(md|rst|ipynb|log|whl|prof)|(README|CHANGE|NEWS|HISTORY|AUTHORS|CONTRIBUT)[A-Z]*(\.txt)?"
    r"|(coverage|junit|report).*\.(xml|json|html)|slurm-.*\.out|nohup\.out|uv\.lock"
    r"|\.(gitlab-ci|pre-commit-config|readthedocs)\.ya?ml|\.(editorconfig|flake8|python-version)"
)
COMPILED_SOURCE = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inl|inc|ipp|tpp|cu|cuh|pyx|pxd|pxi|rs|f|f90|s)(\.in)?",
    re.IGNORECASE,
)
FOR_A_COMPILER = re.compile(
    rf"{COMPILED_SOURCE.pattern}|.*\.(in|cmake|o|obj)"
    r"|(.*/)?(CMakeLists\.txt|meson\.build|Makefile|Cargo\.toml)",
    re.IGNORECASE,
)
LIBRARY = re.compile(r".*\.(so(\.\d+)*|pyd|dll|dylib)")


def _holds_no_source(entries: set[str]) -> bool:
    """A virtual environment, a cache, a build folder, or the folder of a run or a merge."""
    if "journal.jsonl" in entries:
        return "workers" in entries or any(name.startswith(".in-use-") for name in entries)
    is_merge = entries.issuperset(("report.json", "junit.xml", "report.html"))
    return is_merge or not entries.isdisjoint(_NO_SOURCE_BESIDE)


def _walk(tree: Path) -> Iterator[str]:
    seen = {os.path.realpath(os.environ.get("ORCHESTRATOR_ENVS") or tree / files.STATE_FOLDER)}
    for folder, folders, names in os.walk(tree, followlinks=True):
        is_top, real = folder == str(tree), os.path.realpath(folder)
        if not is_top and (real in seen or _holds_no_source({*folders, *names})):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _TOOLS_OWN.fullmatch(name))
        if is_top:
            outputs = (*OUTPUT_AT_THE_TOP, "matrices")
            skipped = {name for name in outputs if not (tree / name / "__init__.py").exists()}
            folders[:] = [name for name in folders if name not in skipped]
        prefix = "" if is_top else f"{files.relative(folder, tree)}/"
        yield from (prefix + name for name in names if not _TOOLS_OWN.fullmatch(name))


def folders_of(name: str) -> Iterator[str]:
    """The folders that hold a file, from the inside out, without the tree itself."""
    while name := name.rpartition("/")[0]:
        yield name


class Tree:
    """One look at a source tree. Each file is read at most once.

    `ignore` is the key `build-ignore`: globs from `root`, of which those after a `!` always count.
    """

    def __init__(self, path: Path, root: Path, ignore: Sequence[str] = ()) -> None:
        self.path = path
        self._root = root
        self._ignored = [glob.removeprefix("./").rstrip("/") for glob in ignore if glob[0] != "!"]
        self._forced = [glob[1:] for glob in ignore if glob[0] == "!"]
        self.stamp = functools.cache(self._stamp)

    def _stamp(self, name: str) -> str | None:
        return sources.stamp(self.path / name)

    def has_times(self, name: str, times: Sequence[int] | None) -> bool:
        return times is not None and sources.written_at(f"{self.path}/{name}") == tuple(times)

    @functools.cached_property
    def forced(self) -> set[str]:
        if not self._forced:
            return set()
        import glob

        found = set()
        for pattern in self._forced:
            for match in glob.glob(pattern, root_dir=self._root, recursive=True):
                path = self._root / match
                paths = [path / name for name in _walk(path)] if path.is_dir() else [path]
                found |= {files.relative(one, self.path) for one in paths}
        return found

    @functools.cached_property
    def names(self) -> set[str]:
        return set(_walk(self.path)) | self.forced

    @functools.cached_property
    def _packages(self) -> set[str]:
        return {name.rpartition("/")[0] for name in self.names if name.endswith("/__init__.py")}

    def is_ignored(self, name: str) -> bool:
        if not self._ignored or name in self.forced:
            return False
        written = name if self.path == self._root else files.relative(self.path / name, self._root)
        paths = (written, *folders_of(written))
        return any(fnmatchcase(path, glob) for glob in self._ignored for path in paths)

    def is_incidental(self, name: str) -> bool:
        if name in self.forced or FOR_A_COMPILER.fullmatch(name):
            return False
        is_named_so = _INCIDENTAL_FILE.fullmatch(name.rpartition("/")[2])
        return bool(is_named_so or _INCIDENTAL_FOLDER.match(name))

    def is_importable(self, name: str) -> bool:
        """Whether it is Python that an editable install reads from the tree."""
        if name in self.forced or not name.endswith((".py", ".pyi")):
            return False
        is_at_the_top_of_src = name.rpartition("/")[0] == "src"
        return is_at_the_top_of_src or not self._packages.isdisjoint(folders_of(name))

    def counts(self, name: str, editable: bool) -> bool:
        """By its path alone. A build shows more files to count: see `inputs.py`."""
        return not (self.is_incidental(name) or (editable and self.is_importable(name)))
