"""A script that copies the isolated environment of the build that runs it, before uv deletes it.

    copy_environment.py TARGET

The target appears whole or not at all, and the build goes on either way.
"""

import contextlib
import glob
import os
import shutil
import sys

_MOST_BYTES_COPIED = 256 << 20  # where they cannot be linked


def _copy(source: str, partial: str, target: str) -> None:
    copied = 0

    def link_or_copy(old: str, new: str) -> None:
        nonlocal copied
        if os.path.dirname(old) == os.path.join(source, "bin"):  # scripts name their Python
            with open(old, "rb") as file:
                script = file.read() if file.read(2) == b"#!" else None
            if script is not None:
                with open(new, "wb") as file:
                    file.write(b"#!" + script.replace(os.fsencode(source), os.fsencode(target)))
                shutil.copymode(old, new)
                return
        try:
            os.link(old, new)
        except OSError:
            if (copied := copied + os.path.getsize(old)) > _MOST_BYTES_COPIED:
                raise
            shutil.copy2(old, new)

    shutil.copytree(source, partial, symlinks=True, copy_function=link_or_copy)
    os.rename(partial, target)


def main(target: str) -> None:
    source, partial = os.environ.get("VIRTUAL_ENV", ""), f"{target}-partial"
    # A build requirement from a folder or a URL may be another by the next build.
    direct = glob.glob(f"{glob.escape(source)}/lib/*/site-packages/*.dist-info/direct_url.json")
    if os.path.basename(source).startswith(".tmp") and not direct:
        with contextlib.suppress(OSError):
            _copy(source, partial, target)
        shutil.rmtree(partial, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
