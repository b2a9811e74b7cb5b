"""A cell's [ci] table, filled in and checked."""

from __future__ import annotations

import posixpath
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.files import STATE_FOLDER
from orchestrator.matrix import placeholders
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import MAX_SHARDS, Cell, Ci, written_in

OWN_FOLDER = f"{STATE_FOLDER}/ci"
GITLAB_CONTAINER_KEYS = ("entrypoint", "docker", "kubernetes", "pull_policy")
_CACHES_ALONE = 'name a folder of caches alone, such as ".orchestrator/kernels"'
# Not ${{NAME}} or ${{{{, which are our escapes for ${NAME} and ${{.
_EXPRESSION = re.compile(r"\$\{\{(?!\{|\w+[}:#%/])\s*(.*?)\s*(?:\}\}|$)", re.MULTILINE)
_IN_PLACE_OF = {
    r"github\.sha": "write {commit}",
    r"matrix\.": "write an axis or a var, as in {python}",
    r"secrets\.": "pass --secret NAME to `ci workflow`, and read $NAME in a shell line",
    r"env\.": 'read $NAME in a shell line, or give a container env.NAME = "{env:NAME}"',
    r"": "write an axis, a var or {commit}, or read one of GitHub's variables in a shell line",
}


def ci_settings(cell: Cell) -> Ci:
    """Return a cell's [ci] with its escapes undone. Raises for what no service could take."""
    _refuse_expressions(cell)
    if cell.ci.shards > MAX_SHARDS:
        raise UsageError(f"{written_in(cell, 'ci', 'shards')}: write at most {MAX_SHARDS}")
    runs_on = _filled(cell, "runs-on", cell.ci.runs_on)
    container = _filled(cell, "container", _container_with_passed_env(cell)) or None
    if runs_on is not None and not _is_runner(runs_on):
        raise UsageError(
            f"{written_in(cell, 'ci', 'runs-on')}: {runs_on!r} names no runner for {cell.id}; "
            "write a label, a list of labels, or a table with `group` or `labels`"
        )
    if container and not _is_text(image_of(container)):
        raise UsageError(
            f"{written_in(cell, 'ci', 'container')}: {container!r} names no image for {cell.id}; "
            "write its name, or a table with `image`"
        )
    return cell.ci._replace(
        runs_on=runs_on,
        container=container,
        download=tuple(_download(cell, download) for download in cell.ci.download),
        # Shell lines were filled when the matrix was read, and their braces are the shell's.
        before=tuple(
            {
                key: value if key == "run" else _filled(cell, "before", value)
                for key, value in step.items()
            }
            for step in cell.ci.before
        ),
        cache=tuple(dict.fromkeys(_cached(cell, folder) for folder in cell.ci.cache)),
    )


def _refuse_expressions(cell: Cell) -> None:
    """Refuse GitHub's `${{ }}`, which no service would evaluate in a job's settings."""
    values = placeholders.cell_values(cell.id, cell.axes, cell.settings.get("vars", {}))
    for place, table in cell.layers:
        for key, written in placeholders.strings_in(table.get("ci"), "ci"):
            for text in _with_its_vars(written, values):
                if found := _EXPRESSION.search(text):
                    sign = next(sign for sign in _IN_PLACE_OF if re.match(sign, found[1]))
                    raise UsageError(
                        f"{place.at(key)}: {found[0]} is not evaluated here; {_IN_PLACE_OF[sign]} "
                        "(for the text itself, write ${{{{)"
                    )


def _with_its_vars(text: str, values: Mapping[str, str]) -> Iterator[str]:
    yield text
    for name in sorted(values.keys() & map(placeholders.key_of, placeholders.names_in(text))):
        yield from _with_its_vars(values[name], {**values, name: ""})


def _container_with_passed_env(cell: Cell) -> Any:
    """Turn a container's `env.NAME = "{env:NAME}"` into Docker's option that hands it on."""
    container = cell.ci.container
    if not (isinstance(container, dict) and isinstance(container.get("env"), dict)):
        return container
    env, options = dict(container["env"]), container.get("options", "")
    for name, value in container["env"].items():
        if value == f"{{env:{name}}}" and placeholders.names_in(value) and isinstance(options, str):
            del env[name]
            options = f"{options} --env {name}".strip()
        elif any(late.startswith("env:") for late in placeholders.names_in(value)):
            raise UsageError(
                f"{written_in(cell, 'ci', 'container')}: a runner's variable can only be handed on "
                'whole and under its own name; write env.NAME = "{env:NAME}"'
            )
    changed = {"env": env, "options": options}
    return {key: value for key, value in {**container, **changed}.items() if value not in ({}, "")}


def _from_root(cell: Cell, key: str, path: str) -> str:
    return str(_filled(cell, key, re.sub(r"^\{root\}(?=/|$)", ".", path)))


def is_absolute(path: str) -> bool:
    return bool(re.match(r"[/~]|\w:", path))


def _download(cell: Cell, written: Table) -> Table:
    path = _from_root(cell, "download", written.get("path", "."))
    if is_absolute(path):
        where = written_in(cell, "ci", "download")
        raise UsageError(f"{where}: give the path {path!r} from the project's root")
    return {**_filled(cell, "download", {**written, "path": ""}), "path": path}


def _cached(cell: Cell, written: str) -> str:
    where = f"{written_in(cell, 'ci', 'cache')}: {written!r}"
    folder = posixpath.normpath(_from_root(cell, "cache", written))
    # Both services read it as a glob with variables, and share no escape.
    if not re.fullmatch(r"(~/|\w:)?[\w .+@=/-]+", folder) or ".." in folder.split("/"):
        raise UsageError(f"{where}: name a folder, without `..`, patterns or variables")
    # An earlier run's record would come back with it, and stand in for a job that left none.
    if folder in (".", "/", STATE_FOLDER) or f"{folder}/".startswith(f"{OWN_FOLDER}/"):
        raise UsageError(
            f"{where} would bring back an earlier run's results; {_CACHES_ALONE}. "
            "Timings are kept without this key"
        )
    for download in cell.ci.download:  # an old wheel would come back, and be tested
        if PurePosixPath(_download(cell, download)["path"]).is_relative_to(folder):
            raise UsageError(f"{where} holds what ci.download fetches; {_CACHES_ALONE}")
    return folder


def refuse_cached_sources(cells: Iterable[Cell], root: Path) -> None:
    """Refuse a cache with files of the checkout, since jobs would test their old copies."""
    folders = {_cached(cell, folder): cell for cell in cells for folder in cell.ci.cache}
    if not folders or not shutil.which("git"):
        return
    import subprocess  # slow to import, and most matrices have no cache

    for folder, cell in folders.items():
        command = ["git", "ls-files", "--", folder, ":!*.gitkeep", ":!*.gitignore"]
        if tracked := subprocess.run(command, cwd=root, capture_output=True).stdout.splitlines():
            raise UsageError(
                f"{written_in(cell, 'ci', 'cache')}: {folder!r} would put an old copy over "
                f"{tracked[0].decode(errors='replace')}, which git tracks; {_CACHES_ALONE}"
            )


def _filled(cell: Cell, key: str, value: Any) -> Any:
    if late := placeholders.names_in(value):
        raise UsageError(
            f"{written_in(cell, 'ci', key)}: {{{min(late)}}} has no value before a job starts; "
            "use an axis or a var"
        )
    return placeholders.map_strings(value, lambda text: placeholders.finish(text, "", None))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_runner(runs_on: Any) -> bool:
    labels = labels_of(runs_on)
    has_group = isinstance(runs_on, dict) and _is_text(runs_on.get("group"))
    return all(map(_is_text, labels)) and (bool(labels) or has_group)


def labels_of(runs_on: Any) -> list[Any]:
    labels = runs_on.get("labels", []) if isinstance(runs_on, dict) else runs_on
    return labels if isinstance(labels, list) else [labels]


def image_of(container: Any) -> Any:
    return container.get("image") if isinstance(container, dict) else container


def other_shell(step: Table) -> str:
    """Return a step's `shell`, or nothing if its lines run in the job's own bash."""
    return "" if step.get("shell") == "bash" else str(step.get("shell", ""))
