"""One run of a `command` group: its `{out}` folder, and the JUnit files that it writes."""

from __future__ import annotations

import contextlib
import glob
import html
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator import files
from orchestrator.matrix.model import Cell
from orchestrator.matrix.placeholders import OUT
from orchestrator.protocol.ids import TestId
from orchestrator.protocol.masking import masked
from orchestrator.protocol.messages import bounded
from orchestrator.protocol.outcomes import FAILING, OUTCOMES, Result
from orchestrator.record.causes import grouped
from orchestrator.record.junit_reader import Names, NotJunit, finished_cases, names_of, result_of
from orchestrator.runner.core.actions import StartWorker
from orchestrator.runner.core.events import Reported
from orchestrator.runner.shell.logs import Logs


class Command:
    """Fills in `{out}` in `group`, and reads what the command writes after this is made."""

    def __init__(self, start: StartWorker, cell: Cell, root: Path, logs: Logs) -> None:
        group, self._cell, self._root, self._secrets = start.group, cell, root, logs.secrets
        self._cwd = root / cell.cwd
        self._out = logs.folder / f"{start.worker}.files"
        self._out.mkdir(exist_ok=True)
        out = self._out.as_posix()
        self.group = group._replace(
            command=tuple(word.replace(OUT, out) for word in group.command),
            env={name: text.replace(OUT, out) for name, text in group.env.items()},
        )
        self._before = {path: _stamp(path) for text in group.junit for path in self._matches(text)}
        self._modules: dict[tuple[str, str], tuple[str, list[str]] | None] = {}

    def _matches(self, pattern: str) -> list[Path]:
        root = self._root.as_posix()
        pattern = pattern.replace(root, glob.escape(root))
        pattern = pattern.replace(OUT, glob.escape(self._out.as_posix()))
        found = (
            self._cwd / name for name in glob.iglob(pattern, root_dir=self._cwd, recursive=True)
        )
        return sorted(filter(Path.is_file, found))

    def _name(self, path: Path) -> str:
        return files.relative(path, self._out if path.is_relative_to(self._out) else self._root)

    def conclude(self) -> Reported | None:
        """Read the files, once the command and all that it started have ended."""
        flaws: list[str] = []
        reports = grouped(self._reports(flaws))
        with contextlib.suppress(OSError):
            self._out.rmdir()  # if it is empty
        if not (reports or flaws):
            flaws.append("its JUnit files hold no test")
        tests = {test_id: _worst(results) for test_id, results in reports.items()}
        return Reported(tests, flaws) if self.group.junit else None

    def _reports(self, flaws: list[str]) -> Iterator[tuple[str, Result]]:
        """Yield each test case with its id, and add to `flaws` what is wrong with the files."""
        found = {pattern: self._matches(pattern) for pattern in self.group.junit}
        for pattern in (pattern for pattern, paths in found.items() if not paths):
            flaws.append(f"it wrote no JUnit file {pattern.replace(OUT, '{out}')}")
        for path in dict.fromkeys(path for paths in found.values() for path in paths):
            name = self._name(path)
            if self._before.get(path) == _stamp(path):
                flaws.append(f"{name} is stale: it did not write that file; write into {{out}}")
                continue
            try:
                for case in finished_cases(path):
                    result, names = result_of(case), names_of(case)
                    kept = {key: case.attrib[key] for key in ("file", "line") if case.get(key)}
                    result["junit"] = {"classname": names[0], "name": names[1], **kept}
                    result["threads"], result["reported_in"] = 1, [name]
                    yield self._id(names, kept.get("file", "")), result
            except (NotJunit, OSError) as error:
                flaws.append(f"{name} is cut off or damaged: {error}")
            if self._secrets and path.parent.resolve().is_relative_to(self._out.resolve()):
                with contextlib.suppress(OSError):
                    self._mask(path)

    def _mask(self, path: Path) -> None:
        """Mask a file in `{out}`, which is part of the artifact, also where XML has escapes."""
        secrets = dict(self._secrets)
        for value, name in self._secrets.items():
            in_text = html.escape(value, quote=False)
            in_attribute = in_text.replace('"', "&quot;").replace("\n", "&#10;")
            secrets[in_text] = secrets[in_attribute] = name
        text = masked(path.read_bytes().decode(errors="surrogateescape"), secrets)
        path.unlink()  # it may be a link to a file of the user's
        path.write_bytes(text.encode(errors="surrogateescape"))

    def _id(self, names: Names, file: str) -> str:
        """The id that pytest would give, where the test's module is found. Else JUnit's names."""
        classname, name = names
        key = classname or name, file
        if key not in self._modules:
            self._modules[key] = self._module(*key)
        module, classes = self._modules[key] or (key[0], [])
        name = "::".join([*classes, name] if classname else classes)
        if self._may_be_anothers(module):
            name += f"@{self.group.name}"
        return str(TestId(module, name))

    def _module(self, dotted: str, file: str) -> tuple[str, list[str]] | None:
        """Split a dotted name into a file of the project, and the classes that follow it."""
        parts = dotted.split(".")
        for end in range(len(parts), 0, -1):
            path = "/".join(parts[:end]) + ".py"
            # unittest's names start at the folder of its search, so `file` has more of the path.
            path = file if f"/{Path(file).as_posix()}".endswith(f"/{path}") else path
            for folder in (self._cwd, self._root):
                if os.path.isfile(folder / path) and (folder / path).is_relative_to(self._root):
                    return files.relative(folder / path, self._root), parts[end:]
        return None

    def _may_be_anothers(self, module: str) -> bool:
        """Whether another group may run this module too, so that the ids must differ."""
        cell, path = self._cell, os.path.normpath(self._root / module)
        if sum(bool(group.junit) for group in cell.groups) > 1:
            return True
        if all(group.command for group in cell.groups):
            return False
        given = [os.path.normpath(self._root / TestId.parse(entry).module) for entry in cell.tests]
        is_known = given and all(map(os.path.exists, given))
        return not is_known or any(map(Path(path).is_relative_to, given))


def _stamp(path: Path) -> tuple[int, int]:
    """Return a file's size and time, which a write changes and `chmod` or `chown` does not."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _worst(results: list[Result]) -> Result:
    """Join what several ranks say of one test. A failure names the files that hold it."""
    worst = max(results, key=lambda result: OUTCOMES.index(result["outcome"])).copy()
    alike = (result for result in results if result["outcome"] == worst["outcome"])
    worst["reported_in"] = list(dict.fromkeys(result["reported_in"][0] for result in alike))
    worst["seconds"] = max(result["seconds"] for result in results)
    if worst["outcome"] in FAILING:
        red = (result for result in results if result["outcome"] in FAILING)
        texts = grouped((result["details"], result["reported_in"][0]) for result in red)
        if len({result["reported_in"][0] for result in results}) > 1:
            worst["error"] = worst["message"]
            worst["message"] += f" (in {', '.join(worst['reported_in'])})"
        parts = (f"In {', '.join(names)}:\n{text}" for text, names in texts.items())
        worst["details"] = bounded("\n\n".join(parts))
    return worst
