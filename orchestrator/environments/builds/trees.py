"""List, digest and copy the files that count for a build. A file is in all three, or in none.

A name is a path from the tree that is built, with forward slashes. It may start with `../`.
"""

from __future__ import annotations

import contextlib
import glob
import os
import posixpath
import re
import shutil
import time
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds import git
from orchestrator.environments.spec import sources
from orchestrator.matrix.project import FOLDER

# What version control, editors, test tools, Python and we write, wherever it lies.
_NEVER = re.compile(
    r"\.(git|hg|jj|svn|hypothesis|nox|tox|eggs|pixi|benchmarks|ipynb_checkpoints|mesonpy-.*)"
    r"|\.orchestrator.*|\.coverage(\..*)?|\.\w*cache|\.DS_Store|\.#.*|\..*\.sw[a-p]|.*~|\.nfs.*"
    r"|__pycache__|.*\.egg-info|CMakeCache\.txt|CMakeFiles"
)
_NOT_OUTSIDE_A_PACKAGE = re.compile(r"\.idea|\.vscode|node_modules|htmlcov")
# The next three hold only at the top of a project. Deeper down, such a name may be packaged.
_TESTS_AND_REPORTS = re.compile(
    r"(unit_?)?tests?|\.(github|gitlab-ci\.yml)|(coverage|junit|report).*\.(xml|json|html)"
    r"|.*\.log|.*\.out"
)
_UNLESS_NAMED = re.compile(r"docs?|test_.*\.py|.*_test\.py|conftest\.py|noxfile\.py|tox\.ini")
_OUTPUT = ("build", "dist", "target")
# setuptools would pack whatever an older build left in these.
_OF_SETUPTOOLS = re.compile(r"build/(lib|(lib|temp|bdist|scripts|__editable__)[.-][^/]*)")
FOR_A_COMPILER = re.compile(
    r".*\.(c|cc|cpp|cxx|h|hh|hpp|hxx|inl|inc|cu|cuh|pyx|pxd|pxi|rs|f|f90|cmake)(\.in)?"
    r"|CMakeLists\.txt|meson\.build|Cargo\.toml"
)
_SETTINGS = ("pyproject.toml", "setup.py", "setup.cfg", "CMakeLists.txt", "meson.build")
_PATH = re.compile(r"[\w.-]+(?:/[\w.-]+)+")
_NAME = re.compile(r"""(?m)(?<=["'/])[\w.-]+|[\w.-]+(?=/|$)""")  # of a file, folder or module
Stamps = dict[str, str]  # by name: a file's digest and mode, or a link's target

_CLOCK_TICK_NS = 2 * 10**9  # of the coarsest file systems: within it, a second write may not show
_TOO_LARGE_TO_READ = 64 << 20
_TWENTY_YEARS = 20 * 365 * 86400
_OLDEST_FOR_A_ZIP = 11 * 365 * 86400


def _holds_no_source(entries: set[str]) -> bool:
    """Recognise an environment, a cache, and the folder of a run or a merge."""
    if "journal.jsonl" in entries:
        return "workers" in entries or any(name.startswith(".in-use-") for name in entries)
    is_a_merge = entries.issuperset(("report.json", "junit.xml", "report.html"))
    return is_a_merge or not entries.isdisjoint(("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))


def _is_build_folder(entries: set[str]) -> bool:
    is_cmakes = "CMakeCache.txt" in entries and "CMakeLists.txt" not in entries
    return is_cmakes or "meson-info" in entries


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


class Tree:
    """One listing of a source tree, and of the repository or the project around it.

    `ignore` is the key `build-ignore`. With `whole`, all that a build might need counts too.
    """

    def __init__(self, path: Path, root: Path, ignore: Sequence[str], whole: bool = False) -> None:
        self.path, self._root, self._whole = path, root, whole
        self._ignore = [text.removeprefix("./").rstrip("/") for text in ignore if text[0] != "!"]
        self.files: set[str] = set()
        self._empty_folders: set[str] = set()
        self._links: dict[str, str] = {}  # those that stay links in a copy, with their targets
        self._repositories: dict[str, git.Repository] = {}  # by the name of the top folder
        self._known_to_git: set[str] = set()  # tracked or not ignored, and the folders above those
        self._tracked: set[str] = set()
        self._forced: set[str] = set()
        self._environments = os.path.realpath(os.environ.get("ORCHESTRATOR_ENVS") or path)
        scripts = (path / name for name in _SETTINGS if os.path.isfile(path / name))
        settings = "\n".join(script.read_text("utf-8", "replace") for script in scripts)
        # A path that leads to a file names only that, and not the folders on the way.
        rest = _PATH.sub(lambda found: "" if self._is_data(found[0]) else found[0], settings)
        self._named = set(_NAME.findall(rest))
        around = [path, *([root] if path.is_relative_to(root) else [])]
        self._top = min(filter(None, (*around, git.top_of(path))), key=lambda top: len(top.parts))
        self._add_folder(files.relative(self._top, path), ())
        for pattern in (text[1:] for text in ignore if text[0] == "!"):
            for match in glob.glob(pattern, root_dir=root, recursive=True):
                self._force(files.relative(root / match, path))
        for name in {files.relative(self.absolute(text), path) for text in _PATH.findall(settings)}:
            if (self._is_data(name) or self._is_apart(name)) and not self._is_ignored(name):
                self._force(name)

    def _is_data(self, name: str) -> bool:
        return os.path.isfile(self.absolute(name)) and not name.endswith(".py")

    def _is_apart(self, name: str) -> bool:
        """Tell whether a path lies where nothing counts unless it is named."""
        path = self.absolute(name)
        is_outside = not (path.is_relative_to(self._top) or self._top.is_relative_to(path))
        return is_outside or self._is_ignored_beside(name)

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
        """Add a file, a link or a folder. `followed` holds the linked folders that lead to it.

        Below a `forced` path, only clutter is left out. With `sources_only`, all is left out but
        the sources for a compiler.
        """
        path = os.path.normpath(f"{self.path}/{name}")
        is_wanted = not sources_only or FOR_A_COMPILER.fullmatch(posixpath.basename(name))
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
                self._links[name] = os.path.relpath(real, folder)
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
        is_asked_for = forced or (self._whole and path.name in self._named)
        if not leads_to_tree and (
            _holds_no_source(entries)
            or str(path) == self._environments
            or (_is_build_folder(entries) and not is_asked_for)
        ):
            return
        if not (entries or sources_only):
            self._empty_folders.add(name)
        if ".git" in entries and name not in self._repositories:
            self._add_repository(name)
        is_beside = not path.is_relative_to(self.path) and "__init__.py" not in entries
        is_project = path in (self._root, self._top, self.path)
        is_project = is_project or (is_beside and not entries.isdisjoint(_SETTINGS[:2]))
        for entry in entries:
            child = entry if name == "." else f"{name}/{entry}"
            is_named = entry.removesuffix(".py") in self._named
            if leads_to_tree and self.path.is_relative_to(path / entry):
                self._add_folder(files.relative(path / entry, self.path), followed)
            elif self._is_clutter(path, entry) or (not forced and self._is_left_out(name, child)):
                continue
            elif forced or not is_project:
                self._add(child, followed, forced, sources_only)
            elif entry in _OUTPUT and not _is_package(path / entry):
                if is_named:
                    self._add(child, followed)
                for tracked in self._tracked:
                    if tracked.startswith(f"{child}/"):
                        self._add(tracked, followed)
            else:
                is_unnamed = _UNLESS_NAMED.fullmatch(entry) and not is_named
                is_spare = not self._whole and (is_unnamed or _TESTS_AND_REPORTS.fullmatch(entry))
                self._add(child, followed, sources_only=sources_only or bool(is_spare))

    def _is_clutter(self, folder: Path, entry: str) -> bool:
        if _NOT_OUTSIDE_A_PACKAGE.fullmatch(entry):
            below = (path for path in (folder, *folder.parents) if self.path in path.parents)
            return not (any(map(_is_package, below)) or (self._whole and entry == "node_modules"))
        is_ours = entry == FOLDER and folder == self._root and not _is_package(folder / entry)
        return is_ours or bool(_NEVER.fullmatch(entry))

    def _is_left_out(self, folder: str, name: str) -> bool:
        if self._is_ignored(name) or _OF_SETUPTOOLS.fullmatch(name):
            return True
        is_unnamed = posixpath.basename(name) not in self._named
        return self._is_ignored_beside(name) and is_unnamed and not self._is_ignored_beside(folder)

    def _is_ignored_beside(self, name: str) -> bool:
        """Tell whether git ignores a path that lies outside both the tree and the project."""
        if not (name.startswith("../") and self.is_ignored_by_git(name)):
            return False
        path = self.absolute(name)
        return not (path.is_relative_to(self._root) or self.path.is_relative_to(path))

    def _add_repository(self, name: str) -> None:
        top = self.absolute(name)
        if not (repository := git.read(top)):
            return
        self._repositories[name] = repository
        self._tracked.update(self._name_of(top, listed) for listed in repository.tracked)
        for listed in (*repository.tracked, *repository.untracked):
            while listed and (known := self._name_of(top, listed)) not in self._known_to_git:
                self._known_to_git.add(known)
                listed = listed.rpartition("/")[0]

    def _name_of(self, folder: Path, below: str) -> str:
        return below if folder == self.path else files.relative(folder / below, self.path)

    def history(self) -> list[object]:
        """Return what a build can learn from git: commit, branch, tags, and what is tracked."""
        counted = self._tracked & (self.files | self._links.keys())
        refs = {name: repository.refs for name, repository in self._repositories.items()}
        return [refs, sorted(counted)]

    def _stamps_of_links_and_folders(self) -> Stamps:
        links = {name: f"{sources.digest(target)} link" for name, target in self._links.items()}
        return links | dict.fromkeys(self._empty_folders, "folder")

    def stamps(self) -> Stamps:
        """Stamp the files where they lie. A file is read again only once it has been written."""
        cache = file_about(self.path, self._root, "stamps")
        known, settled = files.read_json_table(cache), {}
        stamps = self._stamps_of_links_and_folders()
        settled_before = time.time_ns() - _CLOCK_TICK_NS
        for name in self.files:
            path = os.path.normpath(f"{self.path}/{name}")
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path)
                times, stamp = known.get(name, (None, ""))
                stamps[name] = stamp if times == _times(status) else _stamp(Path(path), status)
                if max(status.st_mtime_ns, status.st_ctime_ns) < settled_before:
                    settled[name] = [_times(status), stamps[name]]
        if settled != known:
            with contextlib.suppress(OSError):  # the project may be read-only on this host
                files.write_json(cache, settled)
        return stamps

    def copy(self, folder: Path, generated: Collection[str] = ()) -> tuple[Path, Stamps]:
        """Copy the files into a fresh `folder`. Return the tree's place there, and its stamps.

        `generated` files and those that git ignores get older, so that a build makes them again.
        They keep their order, since one may be made from another.
        """
        if folder.exists():
            files.remove_tree(folder)
        names = (*self.files, *self._links, *self._empty_folders, *self._repositories, ".")
        depth = max(name.split("/").count("..") for name in names)
        place = folder.joinpath(*self.path.parts[1:][-depth - 1 :])
        place.mkdir(parents=True)
        stamps = self._stamps_of_links_and_folders()
        for name in self.files:
            source, target = self.absolute(name), Path(os.path.normpath(place / name))
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                status = source.stat()
                shutil.copy2(source, target)
                stamps[name] = _stamp(target, status)
                if name in generated or self.is_ignored_by_git(name):
                    date = max(status.st_mtime - _TWENTY_YEARS, _OLDEST_FOR_A_ZIP)
                    os.utime(target, (date, date))
        for name in self._empty_folders:
            os.makedirs(os.path.normpath(place / name), exist_ok=True)
        for name, written in self._links.items():
            target = Path(os.path.normpath(place / name))
            target.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(target):
                target.symlink_to(written, self.absolute(name).is_dir())
        for name, repository in self._repositories.items():
            top, target = self.absolute(name), Path(os.path.normpath(place / name))
            tracked = repository.tracked
            absent = (path for path in tracked if _kind(top / path) != _kind(target / path))
            git.copy(top, target, absent)
        return place, stamps


def builds_folder(root: Path) -> Path:
    return root / files.STATE_FOLDER / "builds"


def file_about(tree: Path, root: Path, kind: str) -> Path:
    """Return the path of our own file about a tree, such as its "lock" or its "stamps"."""
    return builds_folder(root) / f"{sources.digest(str(tree))}.{kind}"


def _times(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def _stamp(path: Path, original: os.stat_result) -> str:
    is_large = original.st_size >= _TOO_LARGE_TO_READ
    contents = sources.digest(_times(original)) if is_large else sources.file_digest(path)[:16]
    return f"{contents} {original.st_mode & 0o777:o}"


def _kind(path: Path) -> bool | str:
    """Return a link's target, or else whether the path exists."""
    return os.readlink(path) if os.path.islink(path) else os.path.exists(path)


def differences(then: Stamps, now: Stamps) -> list[str]:
    return sorted({name for name, _ in then.items() ^ now.items()})
