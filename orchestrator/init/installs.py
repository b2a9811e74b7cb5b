"""Choose how the project is installed, and what the cells install with it."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from orchestrator import files
from orchestrator.environments.spec.recipe import IMPLIED, as_local
from orchestrator.environments.spec.workspace import lock_beside
from orchestrator.init import axes
from orchestrator.init.project import Project, can_meet, name_of, names_of, parsed
from orchestrator.init.sources import (
    Source,
    all_sources,
    for_some_tests,
    sources_for_tests,
    with_requirements,
)
from orchestrator.init.suite import PytestSettings
from orchestrator.matrix.placeholders import escaped

# The common names among those that setuptools passes over when it looks for packages.
_NOT_SHIPPED = re.compile(
    r"_.*|(unit_?)?tests?|docs?|examples?|scripts|tools|utils?|bench(marks?)?|bin|ci|build|dist"
    r"|tasks|setup|conftest|noxfile|manage"
)
_NO_PACKAGE_BELOW = re.compile(
    r"[._].*|tests?|testing|docs?|examples?|bench(marks?)?|build|dist|node_modules|templates?"
    r"|vendor(ed)?|third.?party|extern(al)?|subprojects"
)
_COMPILERS = {  # as they stand among a build's requirements
    *("cffi", "cmake", "cython", "maturin", "meson-python", "nanobind", "numpy", "pybind11"),
    *("pythran", "scikit-build", "scikit-build-core", "setuptools-rust", "torch"),
}
_NEEDED = {name_of(text): Requirement(text).specifier for text in IMPLIED}
_PINNED_WITH_PYTEST = ("pluggy", "iniconfig")


class Layout(NamedTuple):
    """The value of `package`, its reason, and a warning for the terminal."""

    package: str
    reason: str = ""
    warning: str = ""


def read_layout(project: Project) -> Layout:
    pyproject = project.pyproject
    tool, build = pyproject.at("tool"), pyproject.at("build-system")
    is_declared = project.pep621.values or build.values or tool.at("poetry").values
    switches = (tool.at("uv").values.get("package"), tool.at("poetry").values.get("package-mode"))
    if False in switches or not (is_declared or (project.root / "setup.py").is_file()):
        return Layout("none", "The project is not a package, so it is imported from its folder.")
    warning = _discovery_warning(project) if _relies_on_flat_discovery(project) else ""
    if _is_compiled(project):
        return Layout("wheel", "Compiled code is built outside the tree, for each Python.", warning)
    if warning:
        reason = 'setuptools takes matrices/ for a package. List yours, then use "editable".'
        return Layout("none", reason, warning)
    return Layout("editable")


def _is_compiled(project: Project) -> bool:
    build = project.pyproject.at("build-system")
    script = project.root / "setup.py"
    return bool(
        names_of(build.texts("requires")) & _COMPILERS
        or build.text("build-backend") == "mesonpy"
        or "ext-modules" in project.pyproject.at("tool", "setuptools").values
        or (script.is_file() and re.search(rb"\b(ext|cffi)_modules\b", script.read_bytes()))
    )


def packages_below(root: Path) -> list[str]:
    """List the folders, one or two levels down, that are packages of their own."""
    patterns = (
        f"{depth}{name}" for depth in ("*/", "*/*/") for name in ("pyproject.toml", "setup.py")
    )
    folders = {path.parent for pattern in patterns for path in root.glob(pattern)}
    # A setup.py inside an importable package is one of its modules.
    below = (path.relative_to(root) for path in folders if not (path / "__init__.py").exists())
    return sorted(
        folder.as_posix()
        for folder in below
        if not any(map(_NO_PACKAGE_BELOW.fullmatch, folder.parts))
    )


def _relies_on_flat_discovery(project: Project) -> bool:
    pyproject = project.pyproject
    backend = pyproject.at("build-system").text("build-backend") or "setuptools"
    if not backend.startswith("setuptools") or (project.root / "src").is_dir():
        return False
    tables = (
        pyproject.at("tool", "setuptools"),
        project.setup_cfg.at("options"),
        project.setup_py,
    )
    keys = {key.replace("-", "_") for table in tables for key in table.values}
    explicit = {"packages", "py_modules", "package_dir", "pbr", "**"}
    if not project.pep621.values:
        explicit.add("ext_modules")
        if not keys:  # nothing could be read, so nothing is known
            return False
    return not keys & explicit


def _discovery_warning(project: Project) -> str:
    def shipped(names: list[str]) -> list[str]:
        return sorted(
            name for name in names if name.isidentifier() and not _NOT_SHIPPED.fullmatch(name)
        )

    packages = shipped([path.parent.name for path in project.root.glob("*/__init__.py")])
    modules = shipped([path.stem for path in project.root.glob("*.py")])
    globs = [pattern for name in packages for pattern in (name, f"{name}.*")]
    if not project.pep621.values:
        fix = "name them with `packages` or `py_modules` in setup.py or setup.cfg"
    elif packages:
        fix = "add to pyproject.toml:\n\n    [tool.setuptools.packages.find]\n"
        fix += f"    include = {json.dumps(globs, ensure_ascii=False)}\n"
    else:
        fix = "add to pyproject.toml:\n\n    [tool.setuptools]\n"
        fix += f"    py-modules = {json.dumps(modules, ensure_ascii=False)}\n"
    return (
        "setuptools finds this project's packages by itself, and will take matrices/ for one, "
        f"which breaks the build. Before you next build or install the project, {fix}"
    )


class Installs(NamedTuple):
    """What the proposed cells install."""

    layout: Layout
    sources: list[Source]
    cuda: dict[str, list[Source]]  # each major, and what only its cells install
    names: set[str]  # of every requirement


def choose_installs(project: Project, settings: PytestSettings) -> Installs:
    layout, known, notes = read_layout(project), all_sources(project), project.notes
    if not (chosen := sources_for_tests(known, project)):
        notes.append("found no list of test dependencies; add any to `deps`")
    taken = {source.origin for source in chosen}
    for_some = (source.origin for source in [*for_some_tests(known), *axes.optional_cuda(known)])
    if others := [origin for origin in for_some if origin not in taken]:
        notes.append(f"some tests may also need {', '.join(others)}")
    if layout.package == "none":
        chosen[:0] = [found for found in run_time_sources(known, project) if found not in chosen]
    requirements = [text for source in chosen for text in source.requirements]
    requirements += project.dependencies
    names = names_of(requirements)
    missing = {name_of(text) or text: text for text in reversed(settings.plugins)}
    if plugins := sorted(text for name, text in missing.items() if name not in names):
        chosen.append(Source("", f"pytest's settings in {settings.section.file}", plugins))
    cuda = axes.choose_cuda(requirements, known)
    for major, of_major in cuda.items():
        cuda[major] = [usable(source, project, layout.package) for source in of_major]
    chosen = [usable(source, project, layout.package) for source in chosen]
    return Installs(layout, chosen, cuda, names | names_of(plugins))


def choose_lock(root: Path) -> tuple[str | bool | None, str]:
    """Return the value of `lock`, which is None where the project has none, and its reason."""
    if not (path := lock_beside(root)):
        return None, ""
    name, text = files.relative(path, root), path.read_text("utf-8", "replace")
    locked = re.findall(r'(?m)^name = "pytest"\nversion = "(.+)"', text)
    if locked and all(shuts_out_the_worker(f"pytest=={version}") for version in locked):
        return False, f"{name} has pytest {locked[-1]}, and cells need {IMPLIED[0]}."
    return escaped(name), ""


def run_time_sources(known: list[Source], project: Project) -> list[Source]:
    if project.dependencies:
        return [Source("", "the project's dependencies", project.dependencies)]
    listed = (source for source in known if source.value == "requirements.txt")
    return [with_requirements(source, project) for source in listed]


def usable(source: Source, project: Project, package: str) -> Source:
    """Return the source if a matrix can name it, or else its installable lines as `deps`."""
    source, notes = with_requirements(source, project), project.notes
    requirements = source.requirements
    if package == "none":
        requirements = _without_itself(requirements, project)
    pins = [text for text in requirements if shuts_out_the_worker(text)]
    needs_package = source.key == "extras" or requirements != source.requirements
    if source.key != "deps" and not pins and not (needs_package and package == "none"):
        return source
    kept = []
    for text in requirements:
        name, left_out = name_of(text), f"left out {text} of {source.origin}"
        if text in pins:
            notes.append(f"{left_out}: cells need {name}{_NEEDED[name]}")
        elif not _is_installable(text, project):
            notes.append(f"{left_out}: not a plain requirement or path")
        elif text not in _NEEDED and not (pins and name in _PINNED_WITH_PYTEST):
            kept.append(text)
    return source._replace(key="deps", value="", requirements=kept)


def _without_itself(requirements: list[str], project: Project) -> list[str]:
    """Expand `project[extra]` into its requirements, or an index would supply the project."""
    project_name = name_of(project.pep621.text("name"))
    found, kept = list(requirements), []
    for text in found:  # grows as it goes
        local = as_local(text, project.root)
        if local and local.path == project.root:
            extras = re.findall(r"[\w.-]+", local.extras)
        elif project_name and name_of(text) == project_name:
            extras = sorted(Requirement(text).extras)
        else:
            kept.append(text)
            continue
        more = [needed for extra in extras for needed in project.extras.get(extra, [])]
        found += [needed for needed in more if needed not in found]
    return kept


def shuts_out_the_worker(text: str) -> bool:
    """Whether a requirement rules out the pytest, or the plugin, that every cell needs."""
    requirement = parsed(text)
    # With a marker it is most often a pin for an old Python, which no cell has.
    if not requirement or requirement.marker or name_of(text) not in _NEEDED:
        return False
    return not can_meet(text, _NEEDED[name_of(text)])


def _is_installable(text: str, project: Project) -> bool:
    if local := as_local(text, project.root):
        return os.path.exists(local.path)
    return bool(parsed(text)) or (text.startswith(("git+", "https://")) and "{" not in text)
