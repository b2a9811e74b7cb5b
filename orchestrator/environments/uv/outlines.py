"""Write a recipe for uv's resolver, with an outline in place of each source tree.

An outline is a folder whose pyproject.toml holds a tree's name, version, requirements and uv
sources, and nothing to build. So uv never runs a backend in the user's tree. It installs each
outline that is needed as an empty package, which the tree's wheel replaces later.
"""

from __future__ import annotations

import email
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator import files
from orchestrator.environments.spec import sources, workspace
from orchestrator.environments.spec.fingerprints import EnvironmentSpec
from orchestrator.environments.spec.recipe import Local, Recipe, as_local, normal_name
from orchestrator.environments.spec.requirement_files import (
    expanded,
    included_file,
    lines_of,
    requirement_name,
)
from orchestrator.environments.spec.urls import is_url, path_of_url
from orchestrator.environments.spec.uv_settings import with_whole_paths
from orchestrator.environments.spec.workspace import name_of
from orchestrator.matrix.files import read_pyproject
from orchestrator.matrix.kinds import Table

_AT_PATH = re.compile(
    r"(?P<editable>(?:-e|--editable)[\s=]+)?(?:(?P<name>[\w.-]+)\s*(?P<extras>\[.*?\])?\s*@\s*)?"
    r"(?P<path>(?(name)(?:file:|\.|/|[A-Za-z]:[/\\])|file:)[^#\[]*)(?P<after>\[.*\])?(?:#egg=.*)?"
)
_RESOLVED = ("version", "dependencies", "optional-dependencies", "requires-python")
_LISTS = ("extra", "group")
_EMPTY_PACKAGE = {"module-name": [], "module-root": "", "namespace": True}


def _uv_table(folder: Path) -> Table:
    return with_whole_paths(workspace.uv_table(folder), folder)


def _sources_and_indexes(
    tree: Path,
    requirements: Iterable[str],
    lists: Mapping[str, Collection[str]],
    recipe: Recipe,
    locate: Callable[[Local, str], Path],
    by_name_alone: Collection[str] = (),
) -> Table:
    """Return the tree's `[tool.uv]` for these requirements. `locate` replaces each local path.

    `lists` holds the "extra" and "group" names that there are. uv refuses a source for another.
    `by_name_alone` holds the packages that the matrix names outside any such list. If one has a
    single source, it takes that source whichever list that is for.
    """
    members, wanted = workspace.workspace_of(tree), set(map(requirement_name, requirements))
    found: dict[str, list[Table]] = {}
    name_of_member = functools.cache(name_of)
    for folder in (members[0], tree):
        for name, written in _uv_table(folder).get("sources", {}).items():
            if (name := normal_name(name)) not in wanted:
                continue
            found[name] = []
            choices = written if isinstance(written, list) else [written]
            if name in by_name_alone and len(choices) == 1 and "index" not in choices[0]:
                choices = [{key: value for key, value in choices[0].items() if key not in _LISTS}]
            for source in choices:
                if any(key in source and source[key] not in lists.get(key, ()) for key in _LISTS):
                    continue
                is_editable = source.get("editable", "workspace" in source)
                paths = [folder / source["path"]] if "path" in source else []
                if source.get("workspace"):
                    paths = [member for member in members if name_of_member(member) == name]
                if paths:
                    local = Local(Path(os.path.normpath(paths[0])), editable=is_editable)
                    limits = {key: source[key] for key in source.keys() & {"marker", *_LISTS}}
                    found[name].append({"path": str(locate(local, name)), **limits})
                elif not recipe.wheel_folder:  # which stands for every index and URL
                    found[name].append(source)
    folders = () if recipe.wheel_folder else dict.fromkeys((tree, members[0]))
    indexes = [index for folder in folders for index in _uv_table(folder).get("index", [])]
    by_name = {
        index.get("name", number): index for number, index in reversed([*enumerate(indexes)])
    }
    return {
        "sources": {name: choices for name, choices in found.items() if choices},
        "index": [*reversed(by_name.values())],
        "workspace": {},
    }


def write_toml(path: Path, table: Table) -> Path:
    import tomlkit

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(tomlkit.dumps(table), encoding="utf-8")
    return path


def of_requirements(
    requirements: Sequence[str], tree: Path, folder: Path, recipe: Recipe
) -> tuple[Path, set[str]]:
    """Write a pyproject.toml that asks for a tree's build requirements, from the tree's sources.

    Returns it, and the names of those that come from this machine.
    """
    uv = _sources_and_indexes(tree, requirements, {}, recipe, lambda local, _: local.path)
    project = {"name": "build-requirements", "version": "0", "dependencies": list(requirements)}
    local = {name for name, found in uv["sources"].items() if any("path" in s for s in found)}
    local.update(requirement_name(text) for text in requirements if _AT_PATH.match(text))
    return write_toml(folder / "pyproject.toml", {"project": project, "tool": {"uv": uv}}), local


def _is_static(pyproject: Table) -> bool:
    """Tell whether `[project]` declares all that a resolver needs, so no backend must be asked."""
    project = pyproject.get("project", {})
    is_poetrys = "poetry" in pyproject.get("tool", {}) and "dependencies" not in project
    is_declared = "version" in project and set(project.get("dynamic", [])).isdisjoint(_RESOLVED)
    return is_declared and not is_poetrys and "{root:" not in str(project)


def _project_of(metadata: str) -> Table:
    message = email.message_from_string(metadata)
    return {
        "name": message["Name"],
        "version": message["Version"],
        "requires-python": message.get("Requires-Python", ">=3"),
        "dependencies": message.get_all("Requires-Dist", []),
        "optional-dependencies": {extra: [] for extra in message.get_all("Provides-Extra", [])},
    }


class Outlines:
    """The outlines of one resolution, in `folder`.

    `describe` returns the METADATA of a tree that does not declare it all, or None if that cannot
    be had yet. Such a tree is `guessed`: its outline has what pyproject.toml does declare.
    """

    def __init__(
        self,
        folder: Path,
        spec: EnvironmentSpec,
        python: str,
        describe: Callable[[Local, str], str | None],
    ) -> None:
        self.folder, self._describe = folder, describe
        self._recipe, self._uv, self._root = spec.recipe, spec.uv, spec.uv.root
        self.trees: dict[Path, Local] = {}  # by outline, each before those that it requires
        self._names: dict[Path, str] = {}  # by tree
        self.guessed: set[Path] = set()
        self.required: list[str] = []  # by any outline
        self._named = {local.path: local for local in reversed(spec.recipe.local)}
        folder.mkdir(parents=True, exist_ok=True)
        lock, refreshed = spec.recipe.project_lock, spec.recipe.refreshed
        pins = lock.pins(self._root, python) if lock else []
        self._pins = [pin for pin in pins if requirement_name(pin) not in refreshed]
        self._locked_urls = {requirement_name(pin) for pin in self._pins if " @ " in pin}
        if spec.recipe.wheel_folder:  # which stands for URLs, and has wheels built from sdists
            self._pins = [pin.partition(" --hash")[0] for pin in self._pins if " @ " not in pin]

    def _outline(self, local: Local, name: str = "", is_package: bool = True) -> Path:
        """Write a tree's outline, once, and return its folder. An archive stays as it is.

        Unless `is_package`, the outline holds only the tree's dependency groups.
        """
        if local.path in self.trees or not local.path.is_dir():
            return local.path
        outline = self.folder / sources.digest([str(local.path), is_package])
        if outline in self.trees:
            return outline
        local = self.trees[outline] = self._named.get(local.path, local).source
        pyproject = read_pyproject(local.path / "pyproject.toml")
        if is_package:
            project, groups = self._project(local, name, pyproject, f"unnamed-{outline.name}"), {}
        else:
            project = {"name": "dependency-groups", "version": "0"}
            groups = pyproject.get("dependency-groups", {})
        write_toml(outline / "pyproject.toml", self._completed(local.path, project, groups))
        return outline

    def _project(self, local: Local, name: str, pyproject: Table, fallback_name: str) -> Table:
        """Return an outline's `[project]`: what the tree declares, or what its backend says."""
        declared = pyproject.get("project", {})
        name = name_of(local.path) or normal_name(name) or self._expected_name(local.path)
        project = {"name": name or fallback_name, "version": "9999"}
        project |= {key: declared[key] for key in _RESOLVED if key in declared}
        if not _is_static(pyproject):
            if metadata := self._describe(local, name):
                project = _project_of(metadata)
            else:
                self.guessed.add(local.path)
        self._names[local.path] = normal_name(project["name"])
        return project

    def _expected_name(self, tree: Path) -> str:
        """Find the name in a setup.py that can only run among the cell's packages.

        It serves until the first wheel of the tree shows the real one.
        """
        paths = filter(Path.is_file, (tree / "setup.py", tree / "setup.cfg"))
        text = "".join(path.read_text("utf-8", "replace") for path in paths)
        names = map(normal_name, re.findall(r"""(?i)name\s*=\s*["']?([\w.-]+)""", text))
        uv = self._uv
        return next(
            (n for n in names if n in uv.not_isolated or uv.extra_build_requirements(n)), ""
        )

    def _completed(
        self, tree: Path, project: Table, groups: Table, bare: Collection[str] = ()
    ) -> Table:
        """Return an outline's whole pyproject.toml, and write the outlines that it leads to."""
        seen: list[str] = []

        def redirected(value: Any) -> Any:
            if isinstance(value, dict) and "include-group" not in value:
                return {key: redirected(item) for key, item in value.items()}
            if isinstance(value, list):
                seen.extend(entry for entry in value if isinstance(entry, str))
                return [self._requirement(e) if isinstance(e, str) else e for e in value]
            return value

        table = redirected({"project": project, "dependency-groups": groups})
        self.required += seen
        lists = {"extra": project.get("optional-dependencies", {}), "group": groups}
        unlocked = (text for text in seen if requirement_name(text) not in self._locked_urls)
        uv = _sources_and_indexes(tree, unlocked, lists, self._recipe, self._outline, bare)
        if groups and name_of(tree) in map(requirement_name, seen):  # a group needs the project
            uv["sources"][name_of(tree)] = {"path": str(self._outline(Local(tree)))}
        uv["build-backend"] = _EMPTY_PACKAGE
        system = {"requires": ["uv_build"], "build-backend": "uv_build"}  # uv has it built in
        return {**table, "build-system": system, "tool": {"uv": uv}}

    def _line(self, local: Local, name: str = "") -> str:
        outline = self._outline(local, name)
        if outline not in self.trees:
            return f"{outline.as_uri()}{local.extras}"
        return f"{self._names.get(local.path) or name}{local.extras} @ {outline.as_uri()}"

    def _requirement(self, text: str) -> str:
        """Return the requirement, with an outline in place of a folder that it names."""
        written, _, marker = (part.strip() for part in text.partition(";"))
        local, name = None, ""
        if found := _AT_PATH.fullmatch(written):
            path = found["path"].replace("${PROJECT_ROOT}", self._root.as_posix().lstrip("/"))
            whole = os.path.normpath(path_of_url(path) if "file:" in path else self._root / path)
            extras, name = found["extras"] or found["after"] or "", found["name"] or ""
            local = Local(Path(whole), extras, bool(found["editable"]))
        local = local or as_local(written, self._root)
        if not local and "@" in written and requirement_name(text) in self._locked_urls:
            return re.sub(r"\s*@\s*\S+", " ", text, count=1)
        if not (local and os.path.isdir(local.path)):
            return text
        return self._line(local, name) + (f" ; {marker}" if marker else "")

    def _requirement_file(self, name: str) -> Path:
        """Return a requirement file, or a copy with outlines if it or another names a folder."""
        recipe = self._recipe
        if all(self._requirement(line) == line for line in recipe.lines_in_files):
            return Path(name)
        for file, text in recipe.file_texts:
            lines, folder = [], (self._root / file).parent
            for line in lines_of(text):
                links = re.fullmatch(r"(?:-f|--find-links)[\s=]*(.+)", line)
                if include := included_file(line):
                    other = files.relative(folder / include[1], self._root)
                    line = f"-{include[0]} {sources.digest(other)}.txt"
                elif links and not is_url(links[1]) and (folder / expanded(links[1])).is_dir():
                    line = f"-f {(folder / expanded(links[1])).as_uri()}"
                lines.append(self._requirement(line))
            copy = self.folder / f"{sources.digest(file)}.txt"
            copy.write_text("\n".join(lines), encoding="utf-8")
        return self.folder / f"{sources.digest(files.relative(self._root / name, self._root))}.txt"

    def resolving_input(self, recipe: Recipe) -> tuple[list[Path], list[str], str]:
        """Return uv's requirement files, its other arguments, and constraints for its input."""
        lines = [*map(self._line, recipe.local), *map(self._requirement, recipe.specifiers)]
        listing = self.folder / "requirements.in"
        listing.write_text("\n".join(lines), encoding="utf-8")
        args = [f"--resolution={recipe.resolution}"] if recipe.resolution else []
        args += [f"--prerelease={recipe.prerelease}"] if recipe.prerelease else []
        for file, group in recipe.dependency_groups:
            outline = self._outline(Local((self._root / file).parent), is_package=False)
            args.append(f"--group={outline / 'pyproject.toml'}:{group}")
        listings = [listing, *map(self._requirement_file, recipe.requirement_files)]
        listings += self._sources_of_names(recipe)
        constraints = [*map(self._requirement, recipe.constraints), *self._members(recipe)]
        constraints += self._pins
        # uv splits a constraint file's path at spaces, so these go by standard input.
        if recipe.exact and self._uv.get("override-dependencies"):  # which the pins then narrow
            return listings, [*args, "--overrides=-"], "\n".join([*constraints, *recipe.specifiers])
        return listings, args + ["--constraint=-"] * bool(constraints), "\n".join(constraints)

    def _sources_of_names(self, recipe: Recipe) -> list[Path]:
        """Repeat the requirements that have a uv source in a pyproject.toml, where it applies."""
        names = workspace.uv_sources(self._root).keys() - workspace.placed_by_hand(recipe)
        texts = (*recipe.specifiers, *recipe.required_lines)
        if not (wanted := [text for text in texts if requirement_name(text) in names]):
            return []
        project = {"name": "cell-requirements", "version": "0", "dependencies": wanted}
        table = self._completed(self._root, project, {}, names)
        return [write_toml(self.folder / "cell" / "pyproject.toml", table)]

    def _members(self, recipe: Recipe) -> list[str]:
        """Return constraints by which a member comes from its folder, whoever asks for it."""
        below, placed, constraints = recipe.below, workspace.placed_by_hand(recipe), []
        for name, tree in workspace.members_of(self._root).items():
            if name in placed:
                continue
            is_outlined = any(tree == local.path for local in self.trees.values())
            if below and below.has_from(name, tree) and not is_outlined:
                constraints.append(f"{name}=={below.versions[name]}")
            else:
                outline = self._outline(Local(tree, editable=True), name)
                constraints.append(f"{name} @ {outline.as_uri()}")
        return constraints

    def lock(self, lock: Table, beside: Path) -> Table:
        """Make the paths in a pylock.toml absolute, and put outlines in place of its folders."""
        packages = lock.get("packages", [])
        for package in packages:
            parts = (package.get(key) for key in ("sdist", "archive", "directory", "vcs"))
            for part in filter(None, (*package.get("wheels", []), *parts)):
                if "path" in part:
                    part["path"] = os.path.normpath(beside / part["path"])
            if tree := package.get("directory"):
                local = Local(Path(tree["path"]), editable=tree.get("editable", False))
                package["directory"] = {"path": str(self._outline(local, package["name"]))}
        return lock

    def under_test(self) -> list[str]:
        """Return a requirement for each local package that a lock leaves out."""
        recipe = self._recipe
        in_files = (
            line  # which may have a marker
            for line in recipe.lines_in_files
            if as_local(line.partition(";")[0].strip(), self._root) in recipe.local_in_files
        )
        return [*map(self._line, recipe.local), *map(self._requirement, in_files)]

    def in_real_terms(self, text: str) -> str:
        """Return a message of uv's with each tree in place of its outline."""
        for outline, local in self.trees.items():
            text = text.replace(outline.as_uri(), local.path.as_uri())
        return text
