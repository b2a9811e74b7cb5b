"""A script that stands in for a C or C++ compiler, and compiles no source twice.

    cached_cc.py OBJECTS STAND_INS NAME ARGUMENT...

An object is reused if the compiler, its arguments, the preprocessed source and every file that the
preprocessor read are the same. ccache cannot do this, since each isolated build has its headers in
a new folder. Any call with an argument that is not known here goes straight to the compiler.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import subprocess
import sys

assert sys.platform != "win32"

_TAKES_A_VALUE = r"-[oDUIB]|-(isystem|iquote|idirafter|include|isysroot|arch)"
_SOURCE = r"[^-@].*\.(c|cc|cpp|cxx)"
_ABOUT_OTHER_FILES = (
    "file|coverage|dump|module|usage|callgraph|record|trace|info|pch|list|plugin[=-]"
)
# These read and write no file that the preprocessor does not name.
_HARMLESS = (
    r"-[cw]|-[DUIB].+|-isystem.+|-O\w*|-g(gdb|dwarf-)?\d?|-grecord-gcc-switches|-pthread|-pipe"
    r"|-pedantic(-errors)?|-dynamic|--?std(lib)?=.+|--(sysroot|param)=.+|-m[\w.=+-]+"
    r"|-W[\w=+-]*|-Wp,-[DU][\w=,-]+|-Wl,.+"
    rf"|-f\w+-prefix-map=.+|-f(?!.*({_ABOUT_OTHER_FILES}))[\w+-]+(=[\w,-]+)?"
)
_LINE_MARKER = re.compile(rb'\n# \d+ "([^<"\n][^"\n]*)"')
_READ_BY_THE_ASSEMBLER = re.compile(rb"\.(incbin|include)\b")


def _output_of(args: list[str]) -> str | None:
    """The object file, if this call makes one from one source and does nothing else."""
    words, sources, outputs = iter(args), 0, []
    for word in words:
        if re.fullmatch(_TAKES_A_VALUE, word):
            value = next(words, "")
            outputs += [value] if word == "-o" else []
        elif re.fullmatch(_SOURCE, word):
            sources += 1
        elif not re.fullmatch(_HARMLESS, word):
            return None
    is_plain = "-c" in args and sources == len(outputs) == 1 and outputs[0].endswith(".o")
    return outputs[0] if is_plain else None


def _without_passing_folders(text: bytes) -> bytes:
    """uv's environment for a build, our copy of it and our build folder get new names."""
    environment = os.environ.get("VIRTUAL_ENV", "")
    if re.search(r"/(\.tmp\w+|builds/environment-\w+)$", environment):
        text = text.replace(os.fsencode(environment), b"<environment>")
    return re.sub(rb"\.orchestrator-build-[0-9a-f]+", b"<build>", text)


def _versions(paths: list[bytes]) -> list[tuple[int, int]]:
    return [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, paths)]


class _Source:
    """What one call would compile. Raises OSError if that cannot be told."""

    def __init__(self, compiler: str, args: list[str]) -> None:
        place = args.index("-o")
        args = [*args[:place], *args[place + 2 :]]
        preprocess = [compiler, *("-E" if word == "-c" else word for word in args)]
        done = subprocess.run(preprocess, capture_output=True)
        names = dict.fromkeys(_LINE_MARKER.findall(b"\n" + done.stdout))
        if done.returncode or not names or _READ_BY_THE_ASSEMBLER.search(done.stdout):
            raise OSError
        self._paths = [name for name in names if os.path.isfile(name)]
        self._versions = _versions(self._paths)
        program = os.stat(compiler)
        host = os.uname().nodename if "native" in " ".join(args) else ""
        call = [compiler, program.st_size, program.st_mtime_ns, host, os.getcwd(), args]
        digest = hashlib.sha256(_without_passing_folders(ascii(call).encode() + done.stdout))
        for path in self._paths:  # comments and columns matter to warnings and debuggers
            with open(path, "rb") as file:
                digest.update(hashlib.sha256(file.read()).digest())
        self.key = digest.hexdigest()

    def is_unchanged(self) -> bool:
        return _versions(self._paths) == self._versions


def _compile(compiler: str, args: list[str], output: str, objects: str) -> int:
    try:
        source = _Source(compiler, args)
    except OSError:
        return subprocess.call([compiler, *args])
    kept = os.path.join(objects, f"{source.key}.o")
    with contextlib.suppress(OSError):
        shutil.copyfile(kept, output)
        os.utime(kept)
        return 0
    code = subprocess.call([compiler, *args])
    with contextlib.suppress(OSError):
        if not code and source.is_unchanged():  # people go on editing during a build
            os.replace(shutil.copyfile(output, f"{kept}.{os.getpid()}.o"), kept)
    return code


def main(objects: str, stand_ins: str, name: str, *args: str) -> int:
    os.environ["PATH"] = os.pathsep.join(one for one in os.get_exec_path() if one != stand_ins)
    compiler = shutil.which(name) or name
    if output := _output_of([*args]):
        return _compile(compiler, [*args], output, objects)
    os.execv(compiler, [compiler, *args])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
