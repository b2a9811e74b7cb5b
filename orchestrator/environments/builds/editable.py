"""Call a backend in the user's own tree, and refuse cells that would share what it compiles."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator import files
from orchestrator.environments.builds import trees
from orchestrator.environments.builds.trees import Tree
from orchestrator.environments.builds.wheels import Build, InTree, Output, is_in_use
from orchestrator.environments.spec import sources
from orchestrator.errors import CannotRun

_BINARY = re.compile(r".*\.(so(\.\d+)*|pyd|dll|dylib|o|obj|a|lib|cubin|fatbin)")
_GENERATED_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|h|hpp)")
_FOR_ONE_PYTHON = re.compile(r"(cpython-|cp)3\d+")


def _dates(tree: Tree) -> dict[str, int]:
    """Return the date of each file that counts, and of each in `build`, which backends keep."""
    kept = (
        Path(folder, name) for folder, _, names in os.walk(tree.path / "build") for name in names
    )
    dates = {}
    for name in (*tree.files, *(files.relative(path, tree.path) for path in kept)):
        with contextlib.suppress(OSError):
            dates[name] = os.stat(f"{tree.path}/{name}").st_mtime_ns
    return dates


def _foreign(state: InTree, dates: dict[str, int], mine: Output) -> Iterator[tuple[str, Output]]:
    """Yield the compiled files in the tree that this cell would use, and builds differently."""
    for name, output in state.outputs.items():
        is_shared = output.interpreter == mine.interpreter or not _FOR_ONE_PYTHON.search(name)
        is_other_binary = _BINARY.fullmatch(name) and output.flags != mine.flags
        is_other_source = _GENERATED_SOURCE.fullmatch(name) and output.settings != mine.settings
        if is_shared and (is_other_binary or is_other_source) and dates.get(name) == output.date:
            yield name, output


def build_in_tree(
    build: Build,
    mine: Output,
    environment: Path,
    root: Path,
    listing: Callable[[], Tree],
    call_backend: Callable[[], None],
) -> Build:
    """Make an editable build, and note the state in which it leaves the tree."""
    tree = listing()
    state, stamps = InTree.read(tree.path, root), trees.in_place(tree, root)
    for name, output in _foreign(state, _dates(tree), mine):
        if is_in_use(Path(output.build), environment):
            raise CannotRun(
                f"{tree.path.name} is editable, and a running cell that builds it differently "
                f"keeps {name} in the same source tree; "
                'set package = "wheel" for one of them, or run them one after the other'
            )
    holding = [] if state.changes(stamps, root) else state.builds
    # A file that changes meanwhile is the backend's output, or the user's edit. Unless it is
    # plainly output, only a call during which it stays the same is known to have seen it.
    for _ in range(2):
        state._replace(builds=[]).write(root)
        dates_before, stamps_before = _dates(tree), stamps
        try:
            call_backend()
        finally:
            tree = listing()
            dates, stamps = _dates(tree), trees.in_place(tree, root)
            written = {name for name in dates if dates[name] != dates_before.get(name)}
            plain = {n for n in written if _BINARY.fullmatch(n) or tree.is_ignored_by_git(n)}
            for name in plain | (written - dates_before.keys()) | (written & state.outputs.keys()):
                if (old := state.outputs.get(name)) and old.flags != mine.flags:
                    is_changed = name not in stamps or stamps[name] != stamps_before.get(name)
                    holding = [] if is_changed else holding
                state.outputs[name] = mine._replace(date=dates[name])
            state._replace(builds=[]).write(root)
        if not (unsettled := set(trees.differences(stamps_before, stamps)) - plain):
            break
        holding = []
    if kept := sorted(name for name, _ in _foreign(state, dates, mine)):
        raise CannotRun(
            f"{tree.path.name} is editable, and its backend kept {sources.some(kept)} from a "
            'build with other flags; set package = "wheel", or delete what that build made'
        )
    # Files that never settle keep their old stamps, so that the next run builds again.
    left = {name: stamp for name, stamp in stamps.items() if name not in unsettled}
    left |= dict.fromkeys(unsettled, "unsettled")
    state._replace(stamps=left, builds=[*holding, str(build.folder)]).write(root)
    inputs = {name: stamp for name, stamp in stamps.items() if name not in state.outputs}
    return build._replace(stamps=inputs)
