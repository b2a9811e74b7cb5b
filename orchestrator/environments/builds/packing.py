"""Make a wheel of what uv built and installed, so that other environments need not build it.

uv hands out no editable wheel, and builds with the user's own settings only as it installs.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator import files
from orchestrator.environments.spec.layout import Distribution, python_in
from orchestrator.environments.uv import bytecode

_Member = tuple[zipfile.ZipInfo, bytes]


def _is_the_installers(name: str) -> bool:
    return name in ("INSTALLER", "REQUESTED", "direct_url.json") or name.startswith("uv_")


def installer_files(installed: Distribution) -> dict[str, str]:
    """They say where the package came from, and tell uv that it need not build it again."""
    paths = (path for path in installed.info.iterdir() if _is_the_installers(path.name))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def pack(installed: Distribution, environment: Path, folder: Path, python: Path) -> Path:
    """`python` is the one that the installed scripts name."""
    description = (installed.info / "WHEEL").read_text(encoding="utf-8")
    tags = re.findall(r"^Tag: *(\w+)-(\w+)-(\S+)", description, re.MULTILINE)
    tag = "-".join(".".join(dict.fromkeys(parts)) for parts in zip(*tags, strict=True))
    wheel = folder / f"{installed.info.stem}-{tag or 'py3-none-any'}.whl"
    _write(wheel, installed.info.name, _members(installed, environment, python))
    return wheel


def _members(installed: Distribution, environment: Path, python: Path) -> Iterator[_Member]:
    for name in installed.paths:
        path = installed.info.parent / name
        if path.parent == installed.info and _is_the_installers(path.name):
            continue
        data = path.read_bytes()
        if name.startswith("../"):
            below = files.relative(path, environment)
            name = f"{installed.info.stem}.data/data/{below}"
            if environment / below == python_in(environment).with_name(path.name):
                if path.name.removesuffix(".exe") in _launchers(installed):
                    continue  # each installation writes its own
                name = f"{installed.info.stem}.data/scripts/{path.name}"
                data = _for_any_python(data, python)
        yield zipfile.ZipInfo.from_file(path, name, strict_timestamps=False), data


def _launchers(installed: Distribution) -> set[str]:
    import importlib.metadata

    points = importlib.metadata.PathDistribution(installed.info).entry_points
    return {one.name for one in points if one.group in ("console_scripts", "gui_scripts")}


def _for_any_python(script: bytes, python: Path) -> bytes:
    """Undo the first line that an installer gives a script, or the three for a path with spaces."""
    start = re.match(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*\n", script)
    if start and bytes(python.parent) in start[0]:
        return b"#!python\n" + script[start.end() :]
    return script


def repack(wheel: Path, replaced: Mapping[str, bytes], folder: Path) -> None:
    """A copy of the wheel in which some files have other contents."""
    with zipfile.ZipFile(wheel) as old:
        info = old.namelist()[-1].removesuffix("/RECORD")
        members = (
            (one, replaced[one.filename] if one.filename in replaced else old.read(one))
            for one in old.infolist()
        )
        _write(folder / wheel.name, info, members)


def write_over(installed: Distribution, environment: Path, wheel: Path) -> bool:
    """Install a wheel that has the same files, by writing those that differ. False if it has not.

    That is much quicker than uv, and the other modules keep their bytecode.
    """
    site, record_name = installed.info.parent, f"{installed.info.name}/RECORD"
    with zipfile.ZipFile(wheel) as archive:
        try:
            members = _members(installed, environment, python_in(environment))
            changed = _differences(members, archive)
        except (OSError, KeyError):
            return False
        scripts = (f"{installed.info.stem}.data/", f"{installed.info.name}/entry_points.txt")
        if any(name.startswith(scripts) for name in changed):
            return False
        with (site / record_name).open(encoding="utf-8", newline="") as file:
            rows = {row[0]: row for row in csv.reader(file) if row}
        bytecode.forget(installed, changed)
        for name in changed:
            # A new file: the old one is a link into uv's cache, or a library that is loaded.
            partial, data = site / f"{name}.orchestrator-partial", archive.read(name)
            partial.write_bytes(data)
            partial.chmod((site / name).stat().st_mode)
            os.replace(partial, site / name)
            rows[name] = _record_row(name, data)
    with files.writing(site / record_name) as file:
        csv.writer(file, lineterminator="\n").writerows(rows.values())
    return True


def _differences(members: Iterable[_Member], archive: zipfile.ZipFile) -> set[str]:
    """Raises KeyError unless both have the same files, with the same right to run them."""
    others = {(one.filename, _is_executable(one)) for one in archive.infolist()}
    changed = set()
    for member, data in members:
        if not member.filename.endswith(".dist-info/RECORD"):
            others.remove((member.filename, _is_executable(member)))
            if archive.read(member.filename) != data:
                changed.add(member.filename)
    if len(others) != 1:
        raise KeyError(others)
    return changed


def _is_executable(member: zipfile.ZipInfo) -> bool:
    return bool(member.external_attr >> 16 & 0o111)


def _record_row(name: str, data: bytes) -> list[str]:
    hashed = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    return [name, f"sha256={hashed.decode()}", str(len(data))]


def _write(wheel: Path, info_folder: str, members: Iterable[_Member]) -> None:
    record_name, record = f"{info_folder}/RECORD", io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in members:
            if member.filename != record_name:
                archive.writestr(member, data)
                rows.writerow(_record_row(member.filename, data))
        rows.writerow([record_name, "", ""])
        archive.writestr(record_name, record.getvalue())
