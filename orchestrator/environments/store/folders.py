"""Environments on disk, one folder for each fingerprint."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from orchestrator import files
from orchestrator.environments.spec import layout, sources
from orchestrator.environments.spec.fingerprints import EnvironmentSpec as EnvironmentSpec
from orchestrator.environments.spec.fingerprints import folder_name, spec_of
from orchestrator.environments.spec.recipe import Recipe
from orchestrator.environments.spec.uv_settings import UvSettings
from orchestrator.environments.store.manifest import Manifest
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun

if TYPE_CHECKING:
    from orchestrator.environments.builds.wheels import Survey
    from orchestrator.environments.spec.existing import Existing

_COPY = "+"  # between a folder's name and the number of a copy


class Environment(NamedTuple):
    """A virtual environment that is ready, with what the record says about it."""

    folder: Path
    packages: dict[str, str]
    sources: dict[str, str]
    builds: dict[str, str]  # a digest for each package that was built or came from a local wheel
    notices: tuple[str, ...] = ()
    below: Existing | None = None  # the user's own, above which `folder` is a layer
    is_needed: bool = True  # false for a layer with nothing in it, which need not even exist

    @property
    def python(self) -> Path:
        if self.below and not self.is_needed:
            return Path(self.below.executable)
        return layout.python_in(self.folder)

    def has_program(self, program: Path) -> bool:
        below = [Path(self.below.scripts), Path(self.below.executable).parent] if self.below else []
        return program.parent in (self.python.parent, *below)

    def activate(self, environ: Mapping[str, str]) -> dict[str, str]:
        active = self.below.activate(environ) if self.below else dict(environ)
        return layout.activated(self.folder, active, bool(self.below)) if self.is_needed else active


def original_of(folder: Path) -> Path:
    """Return the environment that `folder` is a copy of. A run builds a copy of one in use."""
    return folder.with_name(folder.name.partition(_COPY)[0])


def remove(folder: Path) -> bool:
    """Delete an environment, if it is ours and nobody is building or using it."""
    from filelock import FileLock, Timeout

    if not (folder / layout.OWNER).is_file():
        return False
    with contextlib.suppress(Timeout), FileLock(f"{original_of(folder)}.lock", blocking=False):
        if _claim(folder):
            (folder / layout.MANIFEST).unlink(missing_ok=True)
            files.remove_tree(folder)
            return True
    return False


def _claim(folder: Path) -> bool:
    """Keep new users off an environment, unless it has one already. The caller holds its lock."""
    if files.is_in_use(folder):
        return False
    if manifest := Manifest.read(folder):
        # A user marks the folder and then reads the manifest, so one of us sees the other.
        manifest._replace(is_updating=True).write(folder)
        if files.is_in_use(folder):
            manifest.write(folder)
            return False
    return True


def _use(
    folder: Path, manifest: Manifest, spec: EnvironmentSpec, *notices: str
) -> Environment | None:
    """Mark an environment as in use and return it, unless another run has just claimed it."""
    try:
        files.mark_in_use(folder)
    except FileNotFoundError:
        return None
    if Manifest.read(folder) != manifest:
        files.release(folder)
        return None
    said, below = (*manifest.notices, *notices), spec.recipe.below
    is_needed = bool(not below or manifest.packages or spec.recipe.setup_of)
    return Environment(
        folder, manifest.packages, manifest.sources, manifest.builds, said, below, is_needed
    )


class Store:
    """A project's environments, for one run: it finds the one for a recipe, or builds it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        shared = os.environ.get("ORCHESTRATOR_ENVS")
        self.folder = Path(shared).resolve() if shared else root / files.STATE_FOLDER / "envs"
        self._survey: Survey | None = None  # reads each tree once, however many cells install it
        self._uv_settings: dict[str, UvSettings] = {}
        self._made: set[Path] = set()  # the environments and wheels that this run has built
        self._failed: dict[Path, CannotRun] = {}

    def spec(self, recipe: Recipe) -> EnvironmentSpec:
        key = repr((recipe.build_env, recipe.below and recipe.below.changes))
        if key not in self._uv_settings:
            self._uv_settings[key] = UvSettings.read(self.root, recipe.build_environ(os.environ))
        return spec_of(recipe, self._uv_settings[key], self.folder)

    def _is_another_projects(self, folder: Path) -> bool:
        """Whether it has local packages of another checkout, for which the same words stood."""
        manifest = Manifest.read(folder)
        if not (manifest and (manifest.trees or manifest.archives)) or manifest.damage(folder):
            return False
        with contextlib.suppress(FileNotFoundError):
            return (folder / layout.OWNER).read_bytes() != os.fsencode(self.root)
        return False

    def _with_copies(self, folder: Path) -> Iterator[Path]:
        copies = sorted(folder.parent.glob(f"{folder.name}{_COPY}*"))
        return itertools.filterfalse(self._is_another_projects, [folder, *copies])

    def _last_built(self, cell_id: str) -> Path:
        return files.state_folder(self.root, "built") / f"{cell_id}.json"

    def note_use(self, spec: EnvironmentSpec, cell_id: str) -> None:
        """Record the spec as the cell's last build, except for a replay or `--no-build`."""
        if spec.recipe.exact or spec.recipe.no_build:
            return
        if self.last_inputs(cell_id) != spec.inputs:
            files.write_json(self._last_built(cell_id), {"parts": spec.inputs})

    def last_inputs(self, cell_id: str) -> dict[str, str]:
        """Return the parts of the fingerprint of the cell's last build."""
        inputs: dict[str, str] = files.read_json_table(self._last_built(cell_id)).get("parts", {})
        return inputs

    def _trees(self) -> Survey:
        from orchestrator.environments.builds.wheels import Survey

        if not (survey := self._survey):
            survey = self._survey = Survey(self.root)
        return survey

    def _stale(self, manifest: Manifest, spec: EnvironmentSpec) -> dict[str, str]:
        """Return the local packages that differ from their sources, each with the reason."""
        stale = {}
        for name, path in manifest.changed_archives().items():
            stale[name] = f"the contents of {files.relative(path, self.root)} changed"
        for name, (path, folder) in manifest.trees.items():
            if reason := self._trees().why_stale(Path(path), Path(folder), spec):
                stale[name] = reason
        if manifest.is_updating:
            names = (*manifest.archives, *manifest.trees)
            return dict.fromkeys(names, "the last build did not finish") | stale
        return stale

    def _reasons(self, spec: EnvironmentSpec, folder: Path) -> Iterator[str]:
        """Yield why the environment in `folder` needs a build, the most basic reason first."""
        if not (manifest := Manifest.read(folder)):
            yield "the last build did not finish" if folder.exists() else "it is new"
            return
        yield from filter(None, [manifest.damage(folder)])
        yield from self._stale(manifest, spec).values()
        if manifest.is_updating:
            yield "the last build did not finish"

    def _why_refresh(self, spec: EnvironmentSpec, folder: Path) -> str | None:
        if folder in self._made:
            return None
        if spec.recipe.refresh_all:
            return "--refresh"
        if spec.recipe.refresh and not (spec.recipe.lock or spec.is_offline):
            return f"`refresh` names {sources.some(spec.recipe.refresh)}"
        return None

    def why_unusable(self, spec: EnvironmentSpec) -> str | None:
        return next(self._reasons(spec, spec.folder), None)

    def ready(self, spec: EnvironmentSpec) -> Environment | None:
        """Return the environment if it needs no build. The caller releases it after use."""
        if spec.recipe.below and spec.recipe.below.meets(spec.recipe, self.root):
            return Environment(spec.folder, {}, {}, {}, (), spec.recipe.below, is_needed=False)
        for folder in self._with_copies(spec.folder):
            manifest = Manifest.read(folder)
            if not manifest or self._why_refresh(spec, folder):
                continue
            if not any(self._reasons(spec, folder)):
                return _use(folder, manifest, spec, *_refresh_notices(spec))
        return None

    def provide(self, spec: EnvironmentSpec, cell_id: str, tools: Tools) -> Environment:
        """Return the environment, after a build if it needs one. Concurrent runs build once."""
        if environment := self.ready(spec):
            return environment
        if spec.recipe.no_build:
            return self._as_it_is(spec, cell_id)
        from filelock import FileLock

        files.state_folder(self.root)  # which hides what is below it from git
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{spec.folder}.lock"):
            self._survey = None  # another build may have changed the trees meanwhile
            environment = self.ready(spec) or self._build(spec, cell_id, tools)
        self.note_use(spec, cell_id)
        return environment

    def _changed_inputs(self, spec: EnvironmentSpec, cell_id: str) -> tuple[list[str], Path]:
        """Return what differs from the cell's last build, and that build's folder."""
        last = {} if spec.recipe.exact else self.last_inputs(cell_id)
        names = [n for n in {**spec.inputs, **last} if last and last.get(n) != spec.inputs.get(n)]
        return names, self.folder / folder_name(spec.recipe.python, last)

    def _build(self, spec: EnvironmentSpec, cell_id: str, tools: Tools) -> Environment:
        """Create or update the environment, or the first copy of it that no run is using."""
        from orchestrator.environments.builds.wheels import Attempts
        from orchestrator.environments.store.filling import Filler
        from orchestrator.environments.uv.installer import Installer

        copies = (Path(f"{spec.folder}{_COPY}{number}") for number in itertools.count(2))
        folders = itertools.chain([spec.folder], copies)
        for folder in itertools.filterfalse(self._is_another_projects, folders):
            old, reason = Manifest.read(folder), self._explain(spec, folder, cell_id)
            if _claim(folder):
                break
        tools.say(f"{cell_id}: building its environment: {reason}")
        filler = Filler(Installer(spec, folder, tools), Attempts(self._made, self._failed))
        try:
            if old and not old.damage(folder) and self._can_update(old, spec):
                files.mark_in_use(folder)
                filler.update(old, self._stale(old, spec))
            else:
                filler.create()
        except BaseException:
            files.release(folder)
            raise
        self._made.add(folder)
        names, last = self._changed_inputs(spec, cell_id)
        # Otherwise each new wheel in a folder of wheels would leave an environment behind.
        if names and spec.listings.issuperset(names):
            remove(last)
        manifest = Manifest.read(folder)
        if environment := manifest and _use(folder, manifest, spec, *_refresh_notices(spec)):
            return environment
        raise CannotRun(f"{folder} changed while it was being built; run again")

    def _can_update(self, old: Manifest, spec: EnvironmentSpec) -> bool:
        paths = (path for path, _ in (*old.trees.values(), *old.archives.values()))
        return not spec.recipe.refresh_all and all(map(os.path.exists, paths))

    def _explain(self, spec: EnvironmentSpec, folder: Path, cell_id: str) -> str:
        """Return the reason for a build, as a run prints it."""
        if spec.recipe.exact:
            return "with the recorded packages"
        names, last = self._changed_inputs(spec, cell_id)
        was_built_before = original_of(folder) == spec.folder and Manifest.read(spec.folder)
        if names and not was_built_before:
            if manifest := Manifest.read(last):
                paths = manifest.changed_archives().values()
                names += [f"the contents of {files.relative(path, self.root)}" for path in paths]
            return f"{' and '.join(names[:3])} changed"
        if folder != spec.folder and not folder.exists():
            if self._is_another_projects(spec.folder):
                return "it is new"
            return f"{self._explain(spec, spec.folder, cell_id)}, and another run uses it"
        reason = next(self._reasons(spec, folder), None)
        return reason or self._why_refresh(spec, folder) or "it changed"

    def _as_it_is(self, spec: EnvironmentSpec, cell_id: str) -> Environment:
        """Return the cell's environment or else its last, however stale, for `--no-build`."""
        _, last = self._changed_inputs(spec, cell_id)
        for original in (spec.folder, last):
            copies = self._with_copies(original)
            written = {copy: sources.written_at(copy / layout.MANIFEST) for copy in copies}
            for folder in sorted(written, key=lambda copy: (written[copy] or ())[1:], reverse=True):
                manifest = Manifest.read(folder)
                if manifest and not manifest.damage(folder):
                    reason = self._explain(spec, folder, cell_id)
                    notice = f"--no-build: this ran on a stale build: {reason}"
                    if environment := _use(folder, manifest, spec, notice):
                        return environment
        raise CannotRun("--no-build: this cell has no finished build; run it once without the flag")


def _refresh_notices(spec: EnvironmentSpec) -> list[str]:
    recipe = spec.recipe
    if recipe.refresh and recipe.lock:
        return [f"{sources.some(recipe.refresh)} came from the lock, which outweighs `refresh`"]
    if spec.is_offline and (recipe.refresh or recipe.refresh_all):
        return ["nothing was fetched anew, since this run is offline"]
    return []
