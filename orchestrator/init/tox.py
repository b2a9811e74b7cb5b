"""Ask tox what its environments resolve to, and translate each into a matrix's settings."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator import files
from orchestrator.environments.spec.requirement_files import included_file
from orchestrator.environments.spec.variables import named_in, of_a_build
from orchestrator.environments.spec.workspace import uv_table
from orchestrator.environments.uv import interpreters
from orchestrator.environments.uv.tools import Tools, uv_path
from orchestrator.errors import CannotRun, UsageError
from orchestrator.init.axes import OLDEST, newest_minor
from orchestrator.init.installs import choose_lock, run_time_sources, shuts_out_the_worker, usable
from orchestrator.init.project import Project, names_of
from orchestrator.init.sources import all_sources, sources_of_tox
from orchestrator.init.suite import read_pytest_settings
from orchestrator.matrix.kinds import Table
from orchestrator.matrix.model import FREE_THREADED_COPIES
from orchestrator.matrix.placeholders import escaped

Setting = tuple[str, object]  # a dotted key of a matrix, and its value or an item to append

_TOX = "tox>=4.48"  # the first with `config --format json`
# tox gets no other variables, so that `{env:NAME}` puts none of the caller's into the matrix.
_PASSED = re.compile(
    r"(?i)path(ext)?|home|user(profile)?|systemroot|(local)?appdata|te?mp(dir)?|ld_library_path"
    r"|(pip|uv|ssl|xdg|pyenv)_.*|.*_proxy|.*_ca_bundle"
)
_NOT_CARRIED = ("commands_retry", "ignore_outcome", "platform", "pylock", "system_site_packages")
_KEYS = (
    *("base_python", "change_dir", "commands", "commands_post", "commands_pre", "constraints"),
    *("dependency_groups", "deps", "extras", "install_command", "package", "pip_pre", "runner"),
    *("set_env", "tox_root", "uv_resolution", "no_default_groups", *_NOT_CARRIED),
)
_SET_BY_TOX = re.compile(  # as NAME=value
    r"(TOX_(ENV_NAME|ENV_DIR|WORK_DIR|PACKAGE|PARALLEL_ENV)|VIRTUAL_ENV|PIP_(USER|DISABLE_PIP_\w+))=.*"
    r"|PYTHONIOENCODING=utf-8"
)
_PYTHON = re.compile(r"(?:c?python|py)?(?:3(?:\.?(\d+)(?:\.\d+)?(t?))?)?")
_PACKAGES = {"sdist": "wheel", "sdist-wheel": "wheel", "editable-legacy": "editable"}
_USUAL_INSTALL = re.compile(
    r"(.*pip install( --pre\S*( allow)?| --resolution \S+)* .?\{packages\}.?)?"
)
_COUNTS = {"--parallel-threads": "threads", "--iterations": "iterations"}  # the matrix sets these
_BUILD_SCRIPTS = ("setup.py", "hatch_build.py", "build.py", "CMakeLists.txt", "meson.build")
_TOX_FOLDER = "{root}/.tox"
_MASK = "***"  # tox shows what may be a secret as stars
# After one of these words, the next is not an option's value.
_COMPLETE_ARGUMENT = re.compile(
    r"-[vqxsl]+|-r\w+|--(verbose|quiet|strict.*|doctest-modules)|.*=.*|[^-].*"
)
_UNFIT_COMMANDS = {
    r"[-!] .*": "a cell cannot ignore or invert an exit code",
    r"(python\S* -\w*m |uv )?pip\d? .*": "cells install only what the matrix lists",
    r"(python\S* -\w*m )?coverage (?!run ).*": "use pytest-cov for coverage",
    r".*(\*\*\*|/\.tox/\S*site-packages).*": "it holds a secret or a path that only tox has",
}


def resolve(root: Path, say: Callable[[str], None]) -> tuple[dict[str, Table], str]:
    """Return the settings of each environment in tox's `env_list`, and the folder tox was given.

    That folder is a temporary one, so tox writes nothing into the project.
    """
    environ = {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}
    tools = Tools(root, say, environ={**environ, "PYTHONDONTWRITEBYTECODE": "1"})
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        config = _ask_tox(tools, folder)
        if Path(config["tox"]["tox_root"]).resolve() != root:
            raise UsageError(f"tox's root is {config['tox']['tox_root']}; run init there")
        # A value such as {env_python} needs the environment's interpreter, as its cell will.
        unresolved = (env for env in config["env"].values() if _errors(env))
        found = []
        for python in sorted(set(filter(None, map(_python_of, unresolved)))):
            with contextlib.suppress(CannotRun):
                found.append(interpreters.obtain(python, Tools(root, say)).executable)
        if found:
            config = _ask_tox(tools, folder, "--discover", *found)
    return config["env"], str(folder)


def _ask_tox(tools: Tools, folder: Path, *options: str) -> Table:
    """Run `tox config` with the tox on PATH, or else with one that uv fetches."""
    answer = folder / "config.json"
    arguments = ["config", "--format=json", f"--output-file={answer}", f"--workdir={folder}"]
    arguments += ["--core", "--hashseed=notset", "-k", *_KEYS, *options]
    fetch = [uv_path(), "tool", "run", "--isolated", f"--python={sys.executable}"]
    # Projects often use tox-uv's runners without naming it in `requires`.
    choices = [[*fetch, _TOX], [*fetch, "--with=tox-uv", _TOX]]
    for tox in [[on_path], *choices] if (on_path := shutil.which("tox")) else choices:
        answer.write_text("{}")
        try:
            details = tools.run([*tox, *arguments], "run tox")
        except CannotRun as error:  # also when it could resolve all but one value
            details = error.messages[-1]
        config: Table = json.loads(answer.read_bytes())
        if config.get("env"):
            return config
    raise UsageError(f"`tox config` failed; mend that, or run init without --from:\n{details}")


def _errors(env: Table) -> list[str]:
    values = (value for key, value in env.items() if key != "set_env" or len(value) == 1)
    return [value["error"] for value in values if isinstance(value, dict) and "error" in value]


def _python_of(env: Table) -> str | None:
    """Return an environment's Python as a value of the python axis, if a cell can have it."""
    spec = env["base_python"][0] if isinstance(env.get("base_python"), list) else "?"
    if os.path.isabs(spec):
        interpreter = interpreters.ask(spec)
        spec = str(interpreter.python.series) if interpreter else "?"
    if not (found := _PYTHON.fullmatch(spec)):
        return None
    minor = int(found[1] or sys.version_info.minor)
    return f"3.{minor}{found[2] or ''}" if OLDEST <= minor <= newest_minor() else None


def _words(command: str) -> list[str]:
    """Split a command as tox has quoted it for this system."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.name == "nt":
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def _program(command: list[str]) -> str:
    """Name what a command runs, in letters that a group's name may have."""
    word = command[2] if command[1:2] == ["-m"] and command[2:] else command[0]
    return re.sub(r"[^A-Za-z0-9]+", "-", Path(word).stem).strip("-") or "command"


def _start_of_pytest_arguments(command: list[str]) -> int:
    """Return where pytest's arguments begin in a command, or 0 if it does not run pytest."""
    for index, word in enumerate(command):
        is_run = index == 0 or re.fullmatch(r"-\w*m", command[index - 1])
        if is_run and word in ("pytest", "py.test"):
            return index + 1
    return 0


class Environment:
    """One of tox's environments as a cell. It has no `settings` if it cannot become one."""

    def __init__(self, name: str, config: Table, project: Project, work_folder: str) -> None:
        self.name, self.python = name, _python_of(config) or ""
        self.factors = [word for word in name.split("-") if not _PYTHON.fullmatch(word)]
        self.losses: list[tuple[str, str]] = []  # what could not be carried over, and why
        self.installed: set[str] = set()
        self.settings: list[Setting] = []
        self._config, self._project, self._work_folder = config, project, work_folder
        if not self.python:
            self.losses.append(("all", f"cells are CPython 3.{OLDEST} to 3.{newest_minor()}"))
        elif errors := _errors(config):
            self.losses.append(("all", f"tox says {errors[0]}"))
        elif not re.fullmatch(config.get("platform") or ".*", sys.platform):
            self.losses.append(("all", "tox runs it on another platform"))
        elif "pytest" in name and any(map(shuts_out_the_worker, config.get("deps", []))):
            self.losses.append(("all", "it is named for a pytest that cells cannot have"))
        elif commands := list(self._commands()):
            self.settings = [*self._installs(), *self._installer(), *self._runs(commands)]
        else:
            self.losses.append(("all", "it has no command to run"))

    @property
    def runs_pytest(self) -> bool:
        return ("tests", False) not in self.settings

    def _portable(self, text: str) -> str:
        """Replace this machine's folders with placeholders, and a program's path with its name."""
        work, root = self._work_folder, str(self._project.root)
        text = re.sub(rf"^{re.escape(work)}[/\\][^/\\]+[/\\](bin|Scripts)[/\\]", "", text)
        folders = [(work, _TOX_FOLDER), (root, "{root}"), (os.getenv("HOME") or root, "{env:HOME}")]
        text = escaped(text)
        for folder, placeholder in folders:
            whole_folder = rf"(?<![\w.}}-]){re.escape(escaped(folder))}(?![\w.-])"
            text = re.sub(whole_folder, placeholder, text)
        return text

    def _lose(self, what: str, reason: str) -> None:
        what = what.replace(f"{_TOX_FOLDER}/{self.name}", "{env_dir}")
        self.losses.append((f"`{what}`", reason))

    def _installs(self) -> Iterator[Setting]:
        config, project, root = self._config, self._project, self._project.root
        kind = str(config.get("package", "skip"))
        kind = _PACKAGES.get(kind, kind)
        if kind == "external":
            self._lose("package = external", "a cell builds its own wheel")
            kind = "wheel"
        yield "package", kind if kind in ("wheel", "editable") else "none"
        deps, constraints = [], list(config.get("constraints", []))
        for line in config.get("deps", []):
            if _MASK in line:
                self._lose(line, "tox hides a secret in it")
            elif (included_file(line) or "r")[0] == "c":
                constraints.append(line)
            else:
                deps.append(line.replace(str(root), "."))
        names = {**config, "extras": []} if kind == "skip" else config
        known = all_sources(project)
        if config.get("no_default_groups") is False:  # only the runner for uv.lock has the key
            groups = [source.value for source in known if source.key == "dependency-groups"]
            default = uv_table(root).get("default-groups", ["dev"])
            added = [name for name in groups if default == "all" or name in default]
            names = {**names, "dependency_groups": [*names.get("dependency_groups", []), *added]}
        sources = run_time_sources(known, project) if kind == "deps-only" else []
        sources += sources_of_tox("tox's environments", known, deps, names, project)
        package = "none" if kind == "deps-only" else kind
        sources = [usable(source, project, package) for source in sources]
        self.installed = names_of(text for source in sources for text in source.requirements)
        if extras := [escaped(source.value) for source in sources if source.key == "extras"]:
            yield "extras", extras  # as one setting, since an override replaces this list
        for source in (source for source in sources if source.key != "extras"):
            values = source.requirements if source.key == "deps" else [source.value]
            yield from ((source.key, escaped(value)) for value in values)
        for line in constraints:
            file = (included_file(line) or ("", ""))[1]
            yield "constraints", escaped(files.relative(root / file, root) if file else line)

    def _installer(self) -> Iterator[Setting]:
        """Yield how versions are chosen, and note the options that a cell has no setting for."""
        config = self._config
        if config.get("pip_pre"):
            yield "prerelease", "allow"
        if config.get("uv_resolution"):
            yield "resolution", config["uv_resolution"]
        if "lock" in config.get("runner", ""):
            lock, reason = choose_lock(self._project.root)
            if isinstance(lock, str) and config.get("uv_resolution") in (None, "", "highest"):
                yield "lock", lock
            else:
                self._lose(f"runner = {config['runner']}", reason or "no uv.lock fits the cell")
        if not _USUAL_INSTALL.fullmatch(config.get("install_command", "")):
            self._lose("install_command", "uv installs a cell")
        for key in filter(config.get, _NOT_CARRIED):
            self._lose(f"{key} = {config[key]}", "init has no setting for it")

    def _commands(self) -> Iterator[list[str]]:
        has_pytest = False
        for key in ("commands_pre", "commands", "commands_post"):
            for line in self._config.get(key, []):
                command = [self._portable(word) for word in _words(line)]
                text = " ".join(command)
                unfit = (why for sign, why in _UNFIT_COMMANDS.items() if re.fullmatch(sign, text))
                is_pytest = _start_of_pytest_arguments(command) and command[0] not in "-!"
                if is_pytest and not has_pytest:  # `_pytest` takes the unfit words out of this one
                    has_pytest = True
                    yield command
                elif reason := next(unfit, ""):
                    self._lose(text, reason)
                else:
                    yield command

    def _runs(self, commands: list[list[str]]) -> Iterator[Setting]:
        """Yield what the cell runs. Commands before pytest, or else before the last, are setup."""
        starts = [_start_of_pytest_arguments(command) for command in commands]
        main = next((index for index, start in enumerate(starts) if start), len(commands) - 1)
        cwd = files.relative(self._config["change_dir"], self._project.root)
        if not (self._project.root / cwd).is_dir() or cwd.startswith(".."):
            self._lose("change_dir", "the project has no such folder")
            cwd = "."
        place = {} if cwd == "." else {"cwd": escaped(cwd)}
        yield from place.items()
        if main:
            yield "setup", [{"run": command, **place} for command in commands[:main]]
        variables = dict(self._variables())
        if start := starts[main]:
            launcher, arguments = commands[main][: start - 1], commands[main][start:]
            yield from self._pytest(arguments, cwd)
            if launcher[1:] not in ([], ["-m"]):
                self._lose(" ".join(launcher[:2]) + " ...", "cells start pytest themselves")
            if launcher and not any(re.fullmatch(r"-\w*[IP]\w*", word) for word in launcher):
                # `python -m` puts the current folder first on sys.path.
                first = "/".join(["{root}", *place.values()])
                paths = filter(None, (first, variables.get("PYTHONPATH")))
                variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
        else:
            yield "tests", False
        programs: list[str] = []
        for command in commands[main + bool(start) :]:
            programs.append(program := _program(command))
            group = program + (str(count) if (count := programs.count(program)) > 1 else "")
            yield f"groups.{group}.command", command
            if start:
                yield f"groups.{group}.exclusive", True
                self.losses.append(("the order", f"the group {group} may run before the tests"))
        for name, value in variables.items():
            yield f"env.{name if re.fullmatch('[A-Za-z0-9_]+', name) else json.dumps(name)}", value
        if self._config.get("package") == "sdist":  # which tox builds with those variables
            named = named_in(self._project.root, _BUILD_SCRIPTS)
            yield from ((f"build-env.{n}", variables[n]) for n in of_a_build(variables, named))

    def _variables(self) -> Iterator[tuple[str, str]]:
        for name, written in self._config.get("set_env", {}).items():
            value = self._portable(written)
            if _SET_BY_TOX.fullmatch(f"{name}={written}"):
                continue
            if not value.strip("*") or _MASK in value:
                self._lose(f"set_env {name}", "it is empty or tox hides it; cells get the caller's")
            elif _TOX_FOLDER in value or name == "PATH" or name.startswith(("PIP_", "UV_")):
                self._lose(f"set_env {name}", "it is about tox's own environment")
            else:
                yield name, value

    def _pytest(self, words: list[str], cwd: str) -> Iterator[Setting]:
        """Separate pytest's paths from its other arguments. A doubtful word stays an argument."""
        root, paths, arguments = self._project.root, [], list[str]()
        counts = {"threads": 1} if self.python.endswith("t") else {}  # tox runs no copies unasked
        for previous, word in zip(["-v", *words], words, strict=False):
            pair = f"{previous}={word}" if previous in _COUNTS else word
            option, _, count = pair.partition("=")
            is_value = not word.startswith("-") and not _COMPLETE_ARGUMENT.fullmatch(previous)
            path = root / cwd / word.replace("{root}", str(root))
            if option in _COUNTS:
                counts[_COUNTS[option]] = int(count) if count.isdecimal() else FREE_THREADED_COPIES
            elif _TOX_FOLDER in word or _MASK in word:
                has_option = is_value and arguments[-1:] == [previous]
                lost = f"{arguments.pop()} {word}" if has_option else word
                if not lost.startswith("--basetemp"):  # each cell has one of its own
                    self._lose(lost, "it holds a secret or a path that only tox has")
            elif word and not is_value and "--pyargs" not in words and os.path.exists(path):
                paths.append(files.relative(path, root))
            else:
                arguments.append(word)
        if paths in ([], ["."]):
            arguments = read_pytest_settings(self._project).ignoring_noxfile(arguments)
        lists = {"tests": paths, "pytest-args": arguments}
        yield from ((key, items) for key, items in lists.items() if items)
        yield from counts.items()
