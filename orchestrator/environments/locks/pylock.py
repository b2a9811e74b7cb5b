"""One standard pylock.toml for each environment. Local packages stay out: they are under test."""

from __future__ import annotations

import contextlib
import email
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

from orchestrator import files
from orchestrator.environments.spec import layout, sources, workspace
from orchestrator.environments.spec.fingerprints import spec_of
from orchestrator.environments.spec.recipe import Local, Recipe, locate
from orchestrator.environments.spec.requirement_files import expanded
from orchestrator.environments.spec.urls import path_of_url, without_credentials
from orchestrator.environments.spec.uv_settings import UvSettings, deciding_in
from orchestrator.environments.spec.workspace import name_of, uv_table, workspace_of
from orchestrator.environments.uv import interpreters
from orchestrator.environments.uv.installer import Installer
from orchestrator.environments.uv.outlines import Outlines
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun, UsageError
from orchestrator.matrix.files import read_pyproject, read_text, read_toml
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import Cell, bind, secrets_of
from orchestrator.matrix.project import FOLDER
from orchestrator.matrix.selection import Selected

if TYPE_CHECKING:
    from packaging.pylock import Package, Pylock

    from orchestrator.environments.builds.builder import Builder

LOCKS = f"{FOLDER}/locks"
_TOOL = "nox-orchestrator"
_DRAFT = "pylock.draft-"
# These are part of a lock's name. It repeats them for the people who read it.
_BUILD_KEYS = (
    *("resolution", "prerelease", "refresh", "interpreter"),
    *("build-env", "config-settings", "build-ignore"),
)
_TRIPLES = {
    "linux": "{}-manylinux_2_39",
    "macos": "{}-apple-darwin",
    "windows": "{}-pc-windows-msvc",
}


def lock_path(cell: Cell, root: Path) -> Path:
    """Return the path of a cell's lock. Cells that install the same share it, on any machine."""
    install = bind(cell, Path("."), None).install
    install = install._replace(lock=install.lock or None)
    declared = {
        key: value for key, value in install._asdict().items() if value not in ((), {}, None)
    }
    platform = [cell.axes[axis] for axis in ("os", "arch") if axis in cell.axes]
    cuda = [f"cu{install.cuda}"] if install.cuda else []
    name = "-".join([f"py{install.python}", *cuda, *platform, sources.digest(declared)[:6]])
    return root / LOCKS / f"pylock.{name.replace('.', '')}.toml"


def _declared_needs(local: Local) -> object:
    """Return a value that changes with a local package's dependencies, without building it."""
    if local.path.suffix == ".whl":
        metadata = email.message_from_string(layout.metadata_of_wheel(local.path))
        return metadata.get_all("Requires-Dist")
    if local.path.is_file():
        return sources.file_digest(local.path)
    project = read_pyproject(local.path / "pyproject.toml").get("project", {})
    needs = [project.get(key) for key in ("dependencies", "optional-dependencies")]
    return [needs, [read_text(path, str(path)) for path in sources.dependency_files(local.path)]]


def _inputs(recipe: Recipe, root: Path) -> str:
    """Return a digest of what a lock's name does not cover, such as requirement files."""
    groups = [
        read_pyproject(root / file)["dependency-groups"] for file, _ in recipe.dependency_groups
    ]
    needs = [_declared_needs(local) for local in recipe.all_local]
    # A value from {env:NAME} can change a version. `_variable_inputs` has those in URLs.
    wanted = [text for text in (*recipe.specifiers, *recipe.constraints) if "/" not in text]
    return sources.digest([sorted(wanted), recipe.file_texts, groups, needs])


def _variable_inputs(recipe: Recipe, root: Path) -> str:
    """Return a digest of the requirements in which a variable may pick a URL."""
    texts = [text for text in (*recipe.specifiers, *recipe.constraints) if "://" in text]
    texts += [expanded(line) for line in recipe.lines_in_files if "${" in line and line[0] != "-"]
    # A token may rotate, and each clone has another root.
    kept = (without_credentials(text).replace(root.as_uri(), "") for text in texts)
    at_start = rf"(?<![\w.~%-]){re.escape(root.as_posix())}(?![\w.-])"
    return sources.digest(sorted(re.sub(at_start, "", text) for text in kept))


def _project_inputs(recipe: Recipe, root: Path, lock: Table, path: Path) -> str:
    """Return a digest of the workspace, the trees in a lock, and the project's own lock."""
    locked = (_local_path(package, path) for package in lock.get("packages", []))
    trees = {*workspace_of(root), *filter(None, locked), *(local.path for local in recipe.local)}
    described = sorted(
        sources.digest([name_of(tree), _declared_needs(Local(tree)), deciding_in(uv_table(tree))])
        for tree in filter(Path.is_dir, trees)
    )
    theirs = recipe.project_lock and read_text(recipe.project_lock.path, recipe.project_lock.where)
    return sources.digest([described, theirs])


def _takes_a_member_from_an_index(recipe: Recipe, root: Path, lock: Table) -> bool:
    """Tell whether an older lock, with no digest of the project, ignored the project's sources."""
    limits = {"index", "marker", "extra", "group"}
    names = set(workspace.members_of(root))
    for name, source in workspace.uv_sources(root).items():
        if isinstance(source, dict) and limits.isdisjoint(source):
            names.add(name)
    from_index = (entry for entry in lock.get("packages", []) if {"wheels", "sdist"} & {*entry})
    names -= workspace.placed_by_hand(recipe)
    return any(entry.get("name") in names for entry in from_index)


def read_lock(path: Path) -> Table:
    try:
        return read_toml(path, str(path))
    except UsageError:
        raise UsageError(f"{path}: is damaged; run `orchestrator lock`") from None


def parse_lock(path: Path) -> Pylock:
    from packaging.pylock import Pylock, PylockValidationError

    table = read_lock(path)
    # The standard asks for a hash, and uv writes none where an index has none.
    with contextlib.suppress(TypeError, AttributeError):  # the check below names what is wrong
        for package in table.get("packages", []):
            single = (package.get(key) for key in ("sdist", "archive"))
            for file in filter(None, (*package.get("wheels", []), *single)):
                file["hashes"] = file.get("hashes") or {"unknown": ""}
    try:
        return Pylock.from_dict(table)
    except PylockValidationError as error:
        raise UsageError(f"{path}: is damaged ({error}); run `orchestrator lock`") from None


def cells_by_lock(selection: Iterable[Selected], tools: Tools) -> dict[Path, Cell]:
    """Return one cell for each lock. What a cell adds to an `environment` has none."""
    cells = {}
    for cell, *_ in selection:
        if cell.install.environment:
            tools.say(f"{cell.id} is left out: what it needs depends on its `environment`")
        else:
            cells[lock_path(cell, tools.root)] = cell
    return cells


def is_ours(path: Path) -> bool:
    """Tell whether we wrote this lock. A draft belongs to a command that may still run."""
    if path.name.startswith(_DRAFT):
        return False
    return f"[tool.{_TOOL}]" in path.read_text(encoding="utf-8", errors="replace")


def why_stale(cell: Cell, recipe: Recipe, root: Path) -> str | None:
    path = lock_path(cell, root)
    name = path.relative_to(root).as_posix()
    if not path.is_file():
        return f"{name} is missing: the cell is new or its install keys changed"
    lock = read_lock(path)
    digests = lock.get("tool", {}).get(_TOOL, {})
    if digests.get("inputs") != _inputs(recipe, root):
        return f"{name} is stale: a dependency, a requirement file or a pyproject.toml changed"
    if digests.get("variables") not in (None, _variable_inputs(recipe, root)):
        return f"{name} is stale: a variable gives a dependency another URL"
    if "project" not in digests:
        if _takes_a_member_from_an_index(recipe, root, lock):
            return f"{name} is stale: it takes a workspace member or a source from an index"
    elif digests["project"] != _project_inputs(recipe, root, lock, path):
        return f"{name} is stale: a workspace member, [tool.uv] or the project's lock changed"
    return None


def locked(cell: Cell, recipe: Recipe, root: Path) -> Recipe:
    """Return the recipe for `--locked`. Raise if the cell's lock is missing or stale."""
    if reason := why_stale(cell, recipe, root):
        raise UsageError(f"{cell.id}: {reason}; run `orchestrator lock`")
    return recipe._replace(lock=lock_path(cell, root))


@contextlib.contextmanager
def scratch_builder(recipe: Recipe, tools: Tools) -> Iterator[Builder]:
    """Yield a builder on a temporary, empty environment, for commands that install no cell."""
    import tempfile

    from orchestrator.environments.builds.builder import Builder
    from orchestrator.environments.builds.wheels import Attempts

    is_here = recipe.interpreter and locate(recipe.interpreter, tools.root)
    python = interpreters.obtain(recipe.python, tools, recipe.interpreter if is_here else None)
    uv = UvSettings.read(tools.root, recipe.build_environ(os.environ))
    with tempfile.TemporaryDirectory(dir=files.state_folder(tools.root)) as scratch:
        spec = spec_of(recipe._replace(lock=None), uv, Path(scratch))
        installer = Installer(spec, Path(scratch), tools)
        installer.create(python.executable)
        yield Builder(installer, python.executable, Attempts(set(), {}))


def _resolved(cell: Cell, recipe: Recipe, draft: Path, tools: Tools) -> Any:
    """Resolve into `draft`, and return its document with each source tree's real path."""
    import tomlkit

    from orchestrator.environments.uv import toolkit

    with scratch_builder(recipe, tools) as builder:
        installer = builder.installer
        failures: dict[Path, CannotRun] = {}

        def describe(local: Local, name: str) -> str | None:
            try:
                return builder.metadata(local, name)
            except CannotRun as error:
                failures[local.path] = error
                return None

        def resolve(held: Recipe) -> None:
            listings, args, constraints = outlines.resolving_input(held)
            args += ["--no-header", *_target(cell)]
            args += [f"--upgrade-package={name}" for name in recipe.refresh]
            installer.compile(draft, [*args, *listings], constraints, f"lock {cell.id}")

        outlines = Outlines(
            installer.folder / "outlines", installer.spec, str(installer.python), describe
        )
        toolkit.holding(recipe, tools, resolve)
    lock: Any = tomlkit.parse(draft.read_text(encoding="utf-8"))
    for package in lock.get("packages", []):
        if (path := _local_path(package, draft)) and (local := outlines.trees.get(path)):
            if local.path in failures and sources.dependency_files(local.path):
                raise failures[local.path]
            package["directory"]["path"] = files.relative(local.path, draft.parent)
            package["directory"]["editable"] = local.editable
    return lock


def write_lock(cell: Cell, recipe: Recipe, path: Path, tools: Tools, upgrade: bool = False) -> None:
    """Write a cell's lock. Its earlier pins stay where they fit, unless `upgrade` is set."""
    import tomlkit

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{_DRAFT}{os.urandom(4).hex()}.toml")
    try:
        if path.exists() and not upgrade and not _is_damaged(path):
            draft.write_bytes(path.read_bytes())
        lock = _resolved(cell, recipe, draft, tools)
    finally:
        draft.unlink(missing_ok=True)
    under_test = {local.path for local in recipe.all_local}
    for index, package in reversed(list(enumerate(lock["packages"]))):
        if _local_path(package, path) in under_test:
            del lock["packages"][index]
    with files.writing(path) as file:
        file.write(_fit_to_commit(tomlkit.dumps(lock), cell, path, tools.root).rstrip())
        file.write(f'\n\n[tool.{_TOOL}]\ninputs = "{_inputs(recipe, tools.root)}"\n')
        file.write(f'project = "{_project_inputs(recipe, tools.root, lock, path)}"\n')
        file.write(f'variables = "{_variable_inputs(recipe, tools.root)}"\n')
        settings = {key: cell.settings[key] for key in _BUILD_KEYS if cell.settings.get(key)}
        if settings:
            text = tomlkit.dumps({"tool": {_TOOL: {"settings": settings}}})
            file.write(f"\n{without_credentials(text)}")


def _fit_to_commit(text: str, cell: Cell, lock: Path, root: Path) -> str:
    """Return a lock's text with no secret, and no path that holds only in this clone."""

    def relative(found: re.Match[str]) -> str:
        path = files.relative(path_of_url(found[1]), lock.parent)
        return f"path = {json.dumps(path, ensure_ascii=False)}"

    text = re.sub(rf'url = "({re.escape(root.as_uri())}/[^"]*)"', relative, text)
    text = without_credentials(text)
    secrets = secrets_of(cell, os.environ)
    for url in (text for text in (*cell.install.deps, *cell.install.indexes) if "://" in text):
        for value, name in secrets.items():
            is_in_url = name in url and re.search(rf'://[^"]*{re.escape(value)}', text)
            if is_in_url and len(value) >= 8:
                raise UsageError(
                    f"{cell.id}: the lock would hold the value of {name}; "
                    "give the token as the URL's password, or in ~/.netrc"
                )
    return text


def _is_damaged(path: Path) -> bool:
    try:
        return "packages" not in read_lock(path)
    except UsageError:
        return True


def _target(cell: Cell) -> list[str]:
    """Return uv's arguments for the Python and the platform that a cell is locked for."""
    args = ["--python-version", cell.python.number]
    if "os" in cell.axes and "arch" in cell.axes:
        arch = cell.axes["arch"]
        return [*args, "--python-platform", _TRIPLES[cell.axes["os"]].format(arch)]
    return [*args, "--universal"]  # such a cell runs wherever it is started


def file_name(url: str) -> str:
    return Path(unquote(urlparse(url).path)).name


def _local_path(package: Table, lock: Path) -> Path | None:
    written = (package.get("directory") or package.get("archive") or {}).get("path")
    return Path(os.path.normpath(lock.parent / written)) if written is not None else None


def _as_requirement(package: Package, lock: Path) -> str:
    marker = f" ; {package.marker}" if package.marker else ""
    if package.directory:
        folder = Path(os.path.normpath(lock.parent / package.directory.path))
        return f"{package.name} @ {folder.as_uri()}{marker}"
    version = f"=={package.version}" if package.version else ""
    hashes = [wheel.hashes.get("sha256") for wheel in package.wheels or ()]
    # A wheel that `download` built from an sdist has a hash of its own.
    checked = hashes if all(hashes) and not package.sdist else []
    options = "".join(f" --hash=sha256:{value}" for value in checked)
    return re.sub(r"\s+", " ", f"{package.name}{version}{marker}{options}")


def as_requirements(path: Path) -> str:
    """Return a lock's pins and hashes without its URLs, for a host that has only a wheel folder."""
    return "\n".join(_as_requirement(package, path) for package in parse_lock(path).packages)
