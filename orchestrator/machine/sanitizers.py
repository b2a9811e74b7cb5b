"""Build a cell for its sanitizer, start workers under it, and read their last reports."""

from __future__ import annotations

import functools
import itertools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import CannotRun
from orchestrator.matrix.model import Cell, Group
from orchestrator.protocol.choices import Sanitizer
from orchestrator.protocol.sanitizer_logs import (
    DEVICE_TOOLS,
    INSTRUMENTATION,
    LOG_NAME,
    Logs,
    Report,
    dynamic_symbols,
    parse,
)

_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS")
_COMPUTE_SANITIZER = "compute-sanitizer"
_NEVER_USED_CUDA = "before first instrumented API call"
_DEVICE_DEFAULTS = {
    "--launch-timeout": "0",  # a worker may import for long before it uses CUDA,
    "--require-cuda-init": "no",  # or never use it
    "--report-api-errors": "no",  # libraries and tests make calls fail on purpose
}


class _Runtime(NamedTuple):
    short_name: str
    clang_name: str
    defaults: str  # the user's options come after these, and win


_RUNTIMES: dict[Sanitizer, _Runtime] = {
    "thread": _Runtime("tsan", "tsan", ""),
    # Python does not free everything at exit. An abort brings Python's stack too.
    "address": _Runtime("asan", "asan", "detect_leaks=0:abort_on_error=1"),
    # Beside another of GCC's sanitizers, only its summary line goes to the log by itself.
    "undefined": _Runtime("ubsan", "ubsan_standalone", "print_stacktrace=1:print_summary=1"),
}


class Launch(NamedTuple):
    """How to start a worker."""

    wrapper: tuple[str, ...]  # in place of the group's own
    env: dict[str, str]  # all of its variables


class Ending(NamedTuple):
    """What a worker's sanitizer logs hold after it has ended."""

    report: Report | None  # one that the worker did not send before it ended
    was_loaded: bool


def build_variables(cell: Cell, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make builds compile and link C and C++ for the cell's sanitizer.

    They go over both `environ` and `build-env`. Each ends with the user's own value, whose flags
    therefore win. A variable that needs no change is left out.
    """
    if not any(group.sanitizer in _RUNTIMES for group in cell.groups):
        return {}
    given = {**environ, **cell.install.build_env}
    values = {name: given.get(name, "") for name in _FLAG_VARIABLES}
    chosen = {name: re.findall(r"-f(?:no-)?sanitize=\S+", values[name]) for name in values}
    variables = {}
    for name, value in values.items():
        # The checks that the user chose for one language hold for the other too.
        flags = [] if chosen[name] else next(filter(None, chosen.values()), [])
        if missing := _built_for(cell) - _turned_on_by(chosen[name] or flags):
            flags = [f"-fsanitize={','.join(sorted(missing))}", *flags]
        if flags:
            for_stacks = [] if name == "LDFLAGS" else ["-g", "-fno-omit-frame-pointer"]
            if for_stacks and cell.free_threaded and "thread" in missing:
                flags += ["-include", shlex.quote(str(Path(__file__).with_name("tsan.h")))]
            variables[name] = " ".join([*flags, *for_stacks, value]).strip()
    return variables


def _built_for(cell: Cell) -> set[Sanitizer]:
    """Return the host sanitizers that the cell's one build is for.

    A group without the runtime could not import that build. So a sanitizer counts if the whole
    cell has it, or if all groups have one and these can share a build, as all but "thread" can.
    """
    used = {group.sanitizer for group in cell.groups}
    if len(used) > 1 and used != {"address", "undefined"}:
        used &= {cell.settings.get("sanitizer")}
    return used & _RUNTIMES.keys()


def _turned_on_by(flags: list[str]) -> set[str]:
    """Return the sanitizers that flags turn on. A single check stands for "undefined"."""
    lists = (flag.partition("=")[2] for flag in flags if flag.startswith("-fsanitize="))
    checks = {check for names in lists for check in names.split(",")} - {"leak"}
    return {check if check in _RUNTIMES else "undefined" for check in checks}


def prepare(cell: Cell, group: Group, python: Path, files: Path, env: Mapping[str, str]) -> Launch:
    """Return a worker's wrapper and variables, and make the folder for its sanitizer's logs.

    Raises `CannotRun` if the sanitizer is not installed.
    """
    if group.sanitizer == "none":
        return Launch(group.wrapper, dict(env))
    folder = Path(Logs(str(files)).folder).absolute()
    log = str(folder / LOG_NAME)
    if group.sanitizer in DEVICE_TOOLS:
        launch = Launch(_device_wrapper(group, log, env), dict(env))
    else:
        launch = Launch(group.wrapper, {**env, **_host_variables(cell, group, python, log, env)})
    folder.mkdir(exist_ok=True)
    return launch


def terminal_variables(
    cell: Cell, group: Group, python: Path, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that let a command load a sanitizer's build, and report on stderr."""
    return _host_variables(cell, group, python, None, env) if group.sanitizer in _RUNTIMES else {}


def conclude(group: Group, files: Path) -> Ending:
    """Read the logs of a worker that has ended, and delete them, since they may hold secrets."""
    if group.sanitizer == "none":
        return Ending(None, False)
    logs = Logs(str(files))
    text = logs.take_text()
    report = parse(group.sanitizer, text)
    if group.command and not report and _NEVER_USED_CUDA in text:
        advice = "Give the sanitizer only to groups that use a GPU."
        report = Report(f"{group.sanitizer}: the command ended before it used CUDA", advice)
    shutil.rmtree(logs.folder, ignore_errors=True)
    # A command has no worker inside it to look for code that was built for the sanitizer.
    return Ending(report, logs.was_loaded or report is not None or bool(group.command))


def never_loaded(group: Group) -> str:
    """Return the message for a group that ran tests while its sanitizer checked nothing."""
    start = f'group {group.name} has sanitizer = "{group.sanitizer}", but'
    if group.sanitizer in DEVICE_TOOLS:
        return (
            f"{start} none of its workers used CUDA under {_COMPUTE_SANITIZER}; "
            "give the sanitizer only to groups that use a GPU"
        )
    return (
        f"{start} its tests loaded no code that was built for it; "
        "set `sanitizer` at the top of the matrix, so that the package is built for it, and "
        f"add -fsanitize={group.sanitizer} to CFLAGS, CXXFLAGS and LDFLAGS of any other build"
    )


def clash_with_wrapper(group: Group) -> str | None:
    """Return the message for an option of compute-sanitizer's that only we may give."""
    words = itertools.dropwhile(lambda word: Path(word).stem != _COMPUTE_SANITIZER, group.wrapper)
    taken = {word.partition("=")[0] for word in words} & {"--tool", "--log-file"}
    if taken and group.sanitizer in DEVICE_TOOLS:
        return f"group {group.name}: `sanitizer` sets {min(taken)}; take it out of `wrapper`"
    return None


def _device_wrapper(group: Group, log: str, env: Mapping[str, str]) -> tuple[str, ...]:
    """Add compute-sanitizer to the group's `wrapper`, or add our options where that names it."""
    wrapper = list(group.wrapper)
    named = [n for n, word in enumerate(wrapper) if Path(word).stem == _COMPUTE_SANITIZER]
    if not named:
        named, wrapper = [len(wrapper)], [*wrapper, _find_compute_sanitizer(group, env)]
    after = named[0] + 1
    given = {word.partition("=")[0] for word in wrapper[after:]}
    if clash := clash_with_wrapper(group):
        raise CannotRun(clash)
    options = {"--tool": group.sanitizer, "--log-file": log.replace("%", "%%"), **_DEVICE_DEFAULTS}
    if group.command:  # with no worker inside to look, compute-sanitizer itself must object
        options["--require-cuda-init"] = "yes"
    words = [word for option in options.items() if option[0] not in given for word in option]
    return (*wrapper[:after], *words, *wrapper[after:])


def _find_compute_sanitizer(group: Group, env: Mapping[str, str]) -> str:
    toolkits = [env.get("CUDA_HOME"), env.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [env.get("PATH", ""), *(os.path.join(home, "bin") for home in toolkits if home)]
    if found := shutil.which(_COMPUTE_SANITIZER, path=os.pathsep.join(folders)):
        return found
    raise CannotRun(
        f'group {group.name} has sanitizer = "{group.sanitizer}", but {_COMPUTE_SANITIZER} '
        "was not found; install the CUDA toolkit, and put it on PATH or set CUDA_HOME"
    )


def _host_variables(
    cell: Cell, group: Group, python: Path, log: str | None, env: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that load and configure a host sanitizer. No `log` means stderr."""
    if sys.platform != "linux":
        raise CannotRun(f'group {group.name}: sanitizer = "{group.sanitizer}" needs Linux')
    variables = {}
    # For all three, since one build can have two of them.
    for sanitizer, runtime in _RUNTIMES.items():
        name = f"{runtime.short_name.upper()}_OPTIONS"
        options = [runtime.defaults, env.get(name)]
        if log:
            quote = "'" if '"' in log else '"'
            options.append(f"log_path={quote}{log}{quote}")
            if sanitizer == "thread":  # a report has failed its test, so the exit code need not
                options.insert(0, "exitcode=0")
        if sanitizer == "thread" and cell.free_threaded and not _is_built_for(python, "thread"):
            # Python orders its own calls of malloc and memcpy by means that are not seen.
            options.insert(0, "ignore_noninstrumented_modules=1")
        if sanitizer == "address" and group.gpus:
            options.insert(0, "protect_shadow_gap=0")  # the CUDA driver maps memory there
        variables[name] = ":".join(filter(None, options))
    needed = "address" if _built_for(cell) == {"address", "undefined"} else group.sanitizer
    if needed == "address" and not cell.free_threaded:
        # Python's own allocator would hide overruns. Free-threaded builds allow no other.
        variables["PYTHONMALLOC"] = env.get("PYTHONMALLOC", "malloc")
    preloaded = env.get("LD_PRELOAD", "")
    has_runtime = _RUNTIMES[needed].short_name in preloaded
    if not has_runtime and not _is_built_for(python, needed):
        compiler = cell.install.build_env.get("CC") or env.get("CC") or "cc"
        libraries = _runtime_libraries(compiler, env.get("PATH"), needed)
        # GCC links UBSan's runtime to the extension, and it can be loaded late.
        if not libraries and needed != "undefined":
            raise CannotRun(
                f'group {group.name} has sanitizer = "{group.sanitizer}", but `{compiler}` has no '
                "runtime for it; install that, or give its path in `env.LD_PRELOAD`"
            )
        variables["LD_PRELOAD"] = ":".join(filter(None, (*libraries, preloaded)))
    return variables


@functools.cache
def _is_built_for(python: Path, sanitizer: Sanitizer) -> bool:
    """Tell whether an interpreter brings the runtime. GCC links to it, and Clang links it in."""
    names = (*dynamic_symbols(str(python)), *dynamic_symbols(str(python), defined=True))
    return any(name.startswith(INSTRUMENTATION[sanitizer]) for name in names)


@functools.cache
def _runtime_libraries(compiler: str, path: str | None, sanitizer: Sanitizer) -> tuple[str, ...]:
    """Find the libraries to preload into an interpreter that was built without the sanitizer."""

    def find(name: str) -> str | None:
        command = [*compiler.split(), f"-print-file-name={name}"]
        env = {**os.environ, "PATH": path or os.defpath}
        try:
            found = subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()
        except OSError:
            return None
        return os.path.realpath(found) if os.path.isabs(found) else None

    runtime = _RUNTIMES[sanitizer]
    clang = f"libclang_rt.{runtime.clang_name}"
    # Clang's names come first, since it finds GCC's libraries too.
    names = (f"{clang}.so", f"{clang}-{platform.machine()}.so", f"lib{runtime.short_name}.so")
    library = next(filter(None, map(find, names)), None)
    if library is None:
        return ()
    # Without the C++ library, AddressSanitizer aborts at the first exception, and ThreadSanitizer
    # starts too late for a shell that a test runs, which then crashes.
    return tuple(filter(None, (library, find("libstdc++.so.6"))))
