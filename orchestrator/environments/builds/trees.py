"""List the files that count for a build. Only these are in its digest, and in its copy.

A name is a path from the tree that is built, with forward slashes. It may start with `../`.
"""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds import git
from orchestrator.matrix.project import FOLDER

# What version control, editors, test tools, Python and we write, wherever it lies.
_NEVER = re.compile(
    r"\.(git|hg|jj|svn|hypothesis|nox|tox|eggs|pixi|idea|vscode|benchmarks|ipynb_checkpoints)"
    r"|\.orchestrator.*|\.coverage(\..*)?|\.\w*cache|\.DS_Store|\.#.*|\..*\.sw[a-p]|.*~|\.nfs.*"
    r"|__pycache__|node_modules|htmlcov|.*\.egg-info|CMakeCache\.txt|CMakeFiles|\.mesonpy-.*"
)
# The next two hold only beside a pyproject.toml or a setup.py, in the root, and at a
# repository's top. Deeper down, such a name may be part of a package.
_TESTS_AND_DOCS = re.compile(
    r"(unit_?)?tests?|docs?|test_.*\.py|.*_test\.py|conftest\.py|noxfile\.py|tox\.ini"
    r"|\.(github|gitlab-ci\.yml)|(coverage|junit|report).*\.(xml|json|html)|.*\.log|.*\.out"
)
_OUTPUT = ("build", "dist", "target")
_FOR_A_COMPILER = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inl|inc|cu|cuh|pyx|pxd|pxi|rs|f|f90|cmake)(\.in)?"
    r"|CMakeLists\.txt|meson\.build|Cargo\.toml"
)
_SETTINGS = ("pyproject.toml", "setup.py", "setup.cfg", "CMakeLists.txt", "meson.build")


def _holds_no_source(entries: set[str]) -> bool:
    """Recognise an environment, a cache, a build folder, and the folder of a run or a merge."""
    if "journal.jsonl" in entries:
        return "workers" in entries or any(name.startswith(".in-use-") for name in entries)
    return (
        entries.issuperset(("report.json", "junit.xml", "report.html"))
        or not entries.isdisjoint(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "meson-info"))
        or ("CMakeCache.txt" in entries and "CMakeLists.txt" not in entries)
    )


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


class Tree:
    """One listing of a source tree, and of the repository or the project around it.

    `ignore` is the key `build-ignore`. With `whole`, tests and documents count too.
    """

    def __init__(self, path: Path, root: Path, ignore: Sequence[str], whole: bool = False) -> None:
        self.path, self._root, self._whole = path, root, whole
        self._ignore = [text.removeprefix("./").rstrip("/") for text in ignore if text[0] != "!"]
        self.files: set[str] = set()
        self.empty_folders: set[str] = set()
        self.links: dict[str, str] = {}  # those that stay links in a copy, with their targets
        self.repositories: dict[str, git.Repository] = {}  # by the name of the top folder
        self.left_out: set[str] = set()  # the tests and documents
        self._known_to_git: set[str] = set()  # tracked or not ignored, and the folders above those
        self._tracked: set[str] = set()
        self._forced: set[str] = set()
        self._environments = os.path.realpath(os.environ.get("ORCHESTRATOR_ENVS") or path)
        around = [path, *([root] if path.is_relative_to(root) else [])]
        self._top = min(filter(None, (*around, git.top_of(path))), key=lambda top: len(top.parts))
        self._add_folder(files.relative(self._top, path), ())
        named = (root / match for text in ignore if text[0] == "!" for match in self._glob(text))
        for name in (files.relative(forced, path) for forced in named):
            self._force(name)
        for name in self._named_in_settings():
            if not self._is_ignored(name):
                self._force(name)

    def _glob(self, text: str) -> list[str]:
        return glob.glob(text[1:], root_dir=self._root, recursive=True)

    def _named_in_settings(self) -> set[str]:
        """Find what the build's settings name among that which is left out, or lies outside."""
        found = set()
        for settings in self.files.intersection(_SETTINGS):
            text = (self.path / settings).read_text(encoding="utf-8", errors="replace")
            for name in map(posixpath.normpath, re.findall(r"[\w.-]+(?:/[\w.-]+)+", text)):
                path = self.absolute(name)
                is_outside = not (path.is_relative_to(self._top) or self._top.is_relative_to(path))
                if is_outside or (os.path.isfile(path) and not name.endswith(".py")):
                    found.add(files.relative(path, self.path))
        return found

    def absolute(self, name: str) -> Path:
        return Path(os.path.normpath(self.path / name))

    def is_ignored_by_git(self, name: str) -> bool:
        return bool(self._known_to_git) and name not in self._known_to_git

    def _is_ignored(self, name: str) -> bool:
        written = files.relative(self.absolute(name), self._root) if self._ignore else ""
        return any(fnmatchcase(written, pattern) for pattern in self._ignore)

    def _force(self, name: str) -> None:
        if name not in self._forced:
            self._forced.add(name)
            self._add(name, (), forced=True)

    def _add(
        self, name: str, followed: tuple[str, ...], forced: bool = False, sources_only: bool = False
    ) -> None:
        """Add a file, a link or a folder. `followed` holds the linked folders that lead to it."""
        path = os.path.normpath(f"{self.path}/{name}")
        is_wanted = not sources_only or _FOR_A_COMPILER.fullmatch(posixpath.basename(name))
        if os.path.islink(path):
            if not is_wanted:
                return
            real, folder = os.path.realpath(path), os.path.dirname(path)
            is_above = Path(path).is_relative_to(real)
            if real in followed or (is_above and not Path(real).is_relative_to(self._top)):
                return
            # Backends treat links in ways of their own, so a link stays one, to a copy of its
            # target. Only below a folder that is itself reached by a link does it become a file.
            if os.path.realpath(folder) == folder:
                self.links[name] = os.path.relpath(real, folder)
                if not is_above:
                    self._force(files.relative(real, self.path))
                return
            followed = (*followed, real)
        if os.path.isdir(path):
            self._add_folder(name, followed, forced, sources_only)
        elif is_wanted and os.path.isfile(path) and os.access(path, os.R_OK):
            self.files.add(name)

    def _add_folder(
        self, name: str, followed: tuple[str, ...], forced: bool = False, sources_only: bool = False
    ) -> None:
        path, entries = self.absolute(name), set()
        with contextlib.suppress(OSError):
            entries = set(os.listdir(path))
        leads_to_tree = self.path.is_relative_to(path)
        if not leads_to_tree and (_holds_no_source(entries) or str(path) == self._environments):
            return
        if not (entries or sources_only):
            self.empty_folders.add(name)
        if ".git" in entries and name not in self.repositories:
            self._add_repository(name)
        is_project = path in (self._root, self._top) or not entries.isdisjoint(_SETTINGS[:2])
        is_project = is_project and ("__init__.py" not in entries or leads_to_tree)
        for entry in entries:
            child = entry if name == "." else f"{name}/{entry}"
            if leads_to_tree and self.path.is_relative_to(path / entry):
                self._add_folder(files.relative(path / entry, self.path), followed)
            elif (
                _NEVER.fullmatch(entry)
                or (not forced and self._is_left_out(child))
                or (path == self._root and entry == FOLDER and not _is_package(path / entry))
            ):
                continue
            elif forced or not is_project:
                self._add(child, followed, forced, sources_only)
            elif entry in _OUTPUT and not _is_package(path / entry):
                for tracked in self._tracked:
                    if tracked.startswith(f"{child}/") and not self._is_ignored(child):
                        self._add(tracked, followed)
            elif _TESTS_AND_DOCS.fullmatch(entry) and not self._whole:
                self.left_out.add(child)
                self._add(child, followed, sources_only=True)
            else:
                self._add(child, followed, sources_only=sources_only)

    def _is_left_out(self, name: str) -> bool:
        is_beside = name.startswith("../") and not self.absolute(name).is_relative_to(self._root)
        return self._is_ignored(name) or (is_beside and self.is_ignored_by_git(name))

    def _add_repository(self, name: str) -> None:
        top = self.absolute(name)
        if not (repository := git.read(top)):
            return
        self.repositories[name] = repository
        self._tracked.update(self.name_of(top, listed) for listed in repository.tracked)
        for listed in (*repository.tracked, *repository.untracked):
            while listed and (known := self.name_of(top, listed)) not in self._known_to_git:
                self._known_to_git.add(known)
                listed = listed.rpartition("/")[0]

    def name_of(self, folder: Path, below: str) -> str:
        return below if folder == self.path else files.relative(folder / below, self.path)

    def history(self) -> list[object]:
        """Return what a build can learn from git: commit, branch, tags, and what is tracked."""
        counted = self._tracked & (self.files | self.links.keys())
        refs = {name: repository.refs for name, repository in self.repositories.items()}
        return [refs, sorted(counted)]
