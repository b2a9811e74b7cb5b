"""Watch a build, and work out which files it read and which it wrote."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from orchestrator.environments.builds.trees import LIBRARY, OUTPUT_AT_THE_TOP, Tree, folders_of
from orchestrator.environments.builds.wheels import CLOCK_TICK_NS, Inputs, Survey
from orchestrator.environments.spec import sources, variables
from orchestrator.environments.uv.tools import Tools
from orchestrator.errors import CannotRun
from orchestrator.matrix.files import read_pyproject

_METADATA = ("pyproject.toml", "setup.py", "setup.cfg", "hatch.toml", "pdm_build.py")
_PLAIN_BACKENDS = ("setuptools.", "flit_core.", "hatchling.", "uv_build", "pdm.", "poetry.")
_ASKS_FOR_CODE = re.compile(r'"(hooks|ext-modules|cmdclass|custom-hook|script|setuptools-rust)":')
_BACKENDS_TABLES = ("setuptools", "hatch", "pdm", "poetry", "scikit-build", "maturin", "flit")
_SCRIPT = re.compile(r".*\.(py|cmake)|(.*/)?(CMakeLists\.txt|meson\.build|Makefile)")
_SAYS_GENERATED = re.compile(
    rb"generated (by|from|automatically)|(auto-?|automatically )generated|do not edit", re.I
)
_EDITED_MEANWHILE = "edited during the build"


def _backend_settings(tree: Path) -> str:
    tool = read_pyproject(tree / "pyproject.toml").get("tool", {})
    return json.dumps({name: tool[name] for name in _BACKENDS_TABLES if name in tool}, default=str)


def _only_reads_metadata(tree: Path) -> bool:
    """Whether an editable build is known to run no code of the project and no compiler."""
    pyproject = read_pyproject(tree / "pyproject.toml")
    system, tool = pyproject.get("build-system", {}), pyproject.get("tool", {})
    backend = system.get("build-backend", _PLAIN_BACKENDS[0])
    scripts = ("setup.py", "pdm_build.py", "hatch.toml", "hatch_build.py", "build.py")
    return (
        backend.startswith(_PLAIN_BACKENDS)
        and "backend-path" not in system
        and "setuptools-rust" not in tool
        and not any((tree / name).exists() for name in scripts)
        and not _ASKS_FOR_CODE.search(_backend_settings(tree))
    )


class Watch:
    """Made just before a build of one tree, and asked just after it."""

    def __init__(self, tree: Tree, editable: bool, survey: Survey, tools: Tools) -> None:
        self._before, self._editable, self._tools = tree, editable, tools
        self.runs_code = not (editable and _only_reads_metadata(tree.path))
        if self.runs_code:
            self._tracked = self._git("--cached")
            # A folder such as build/ is passed over, but what is committed there is no output.
            kept = {name for name in self._tracked if name.startswith(OUTPUT_AT_THE_TOP)}
            names = tree.names | kept
        else:
            needs = sources.dependency_files(tree.path)
            names = {*_METADATA, *(path.relative_to(tree.path).as_posix() for path in needs)}
            names |= tree.forced
        self._settled_before = time.time_ns() - CLOCK_TICK_NS
        self._written_at = {name: sources.written_at(tree.path / name) for name in names}
        self._stamps = {name: tree.stamp(name) for name in names}
        self._earlier_outputs = {name for name in names if survey.is_output(tree, name)}

    def _git(self, *which: str) -> set[str]:
        with contextlib.suppress(CannotRun):
            command = ["git", "-C", str(self._before.path), "ls-files", "-z", *which]
            return set(filter(None, self._tools.run(command, "list the files").split("\0")))
        return set()

    def _written(self, after: Tree) -> set[str]:
        names = after.names if self.runs_code else ()
        return {n for n in names if sources.written_at(after.path / n) != self._written_at.get(n)}

    def outputs(self, after: Tree) -> set[str]:
        """What the build wrote. People go on editing while it runs, so a change is not enough."""
        written = self._written(after)
        if not written:
            return written
        ignored = set()
        if self._tracked:
            ignored = written - self._tracked - self._git("--others", "--exclude-standard")
        new = written - self._stamps.keys()
        if new:
            new -= self._git("--cached")  # a switch of branches brought those
        made = new | ignored | (written & self._earlier_outputs)
        return made | {name for name in written - made if _looks_generated(after.path / name)}

    def inputs(self, after: Tree, outputs: set[str], wheel: Path, env: Mapping[str, str]) -> Inputs:
        if not self.runs_code:
            return Inputs(self._stamps, False, [], [], {}, [], {}, {})
        tree, stamps = self._before, dict(self._stamps)
        for name in self._written(after):
            if after.stamp(name) != stamps.get(name):
                stamps[name] = _EDITED_MEANWHILE  # nobody knows which version was built
        skipped = outputs | self._earlier_outputs
        names = {name for name in stamps.keys() - skipped if not tree.is_ignored(name)}
        counted = {name for name in names if tree.counts(name, self._editable)}
        scripts = [_text(tree.path / name) for name in counted if _is_script(tree, name)]
        if self._editable:
            counted |= _python_that_is_built(tree, names - counted, scripts, outputs)
        placed, others = _in_wheel(wheel, {name: stamps[name] for name in names})
        packed = {folder for name in placed if (folder := name.rpartition("/")[0])}
        copies = {
            name: member
            for name, (member, is_same) in placed.items()
            if is_same and name not in counted and name not in others
        }
        counted |= placed.keys() | others
        left_out = [name for name in names - counted if not packed.isdisjoint(folders_of(name))]
        named = variables.named_in(scripts)
        return Inputs(
            stamps={name: stamps[name] for name in sorted(counted)},
            runs_code=True,
            packed=sorted(packed),
            left_out=left_out,
            copies=copies,
            named_variables=named,
            variables=variables.of_a_build(env, named),
            times={
                name: list(written)
                for name in counted
                if (written := self._written_at.get(name))
                and max(written[1:]) < self._settled_before
            },
        )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _is_script(tree: Tree, name: str) -> bool:
    return bool(_SCRIPT.fullmatch(name)) and not tree.is_importable(name)


def _looks_generated(path: Path) -> bool:
    if LIBRARY.fullmatch(path.name) or path.suffix in (".o", ".obj", ".a", ".lib"):
        return True
    try:
        with path.open("rb") as file:
            return _SAYS_GENERATED.search(file.read(1000)) is not None
    except OSError:
        return False


def _python_that_is_built(
    tree: Tree, names: set[str], scripts: list[str], outputs: set[str]
) -> set[str]:
    """The modules that a build script names or imports, or that were compiled to a library."""
    text = "\n".join([*scripts, _backend_settings(tree.path)])
    imports = re.findall(r"^\s*(?:from|import)\s.*", text, re.MULTILINE)
    imported = set(re.findall(r"\w+", " ".join(imports)))
    mentioned = set(re.findall(r"[\w-]+\.py\b", text)) - {"__init__.py"}
    compiled = {name.partition(".")[0] for name in outputs if LIBRARY.fullmatch(name)}
    found = set()
    for name in filter(tree.is_importable, names):
        path = PurePosixPath(name)
        is_named = name in text or path.name in mentioned or path.stem in imported
        if (is_named and not tree.is_incidental(name)) or name.partition(".")[0] in compiled:
            found.add(name)
    return found


def _in_wheel(
    wheel: Path, stamps: dict[str, str | None]
) -> tuple[dict[str, tuple[str, bool]], set[str]]:
    """The files that the wheel holds under their own path, each with its name there and whether
    it is unchanged; and those whose bytes it holds under another name."""
    with zipfile.ZipFile(wheel) as archive:
        members = {
            info.filename: hashlib.sha256(archive.read(info)).hexdigest()[:16]
            for info in archive.infolist()
            if ".dist-info/" not in info.filename
        }
    placed = {}
    for name in sorted(stamps, key=len):
        endings = [name, *(name[len(folder) + 1 :] for folder in reversed([*folders_of(name)]))]
        if member := next((one for one in endings if one in members), None):
            placed[name] = (member, members[member] == stamps[name])
    # tests/util.py and src/util.py both end in util.py: the bytes tell which one was packed.
    same = {member for member, is_same in placed.values() if is_same}
    placed = {name: one for name, one in placed.items() if one[1] or one[0] not in same}
    empty = hashlib.sha256().hexdigest()[:16]
    rest = {stamp for member, stamp in members.items() if member not in same} - {empty}
    return placed, {name for name, stamp in stamps.items() if stamp in rest}
