"""Find a test again whose parameters differ from one process or checkout to the next."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .ids import TestId, function_of

# The folders of an absolute path, a UUID, an address or other hexadecimal, a long fraction.
_CHANGEABLE = (
    r"(?<![\w.:/\\])(?:[A-Za-z]:)?[/\\].*[/\\]"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![0-9a-z])(?:0x)?[0-9a-f]{6,}(?![0-9a-z])"
    r"|[0-9]+\.[0-9]{5,}"
)


def _shape(test_id: str) -> str:
    return function_of(test_id) + re.sub(_CHANGEABLE, "*", TestId.parse(test_id).parameters)


def paired(found: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """For each id that is not known, the known one that it stands for, where that is clear."""
    pairs: dict[str, str] = {}
    taken = set(found).intersection(known)
    for key in (_shape, function_of):
        sides: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, ids in enumerate((found, known)):
            for test_id in ids:
                if test_id not in taken:
                    sides[key(test_id)][side].append(test_id)
        for new, absent in sides.values():
            if len(new) == len(absent):
                pairs.update(zip(new, absent, strict=True))
                taken.update(new, absent)
    return pairs


def stand_ins(absent: str, found: Iterable[str], has_existed: bool) -> list[str]:
    """The tests to run for an id that is not there. For a mistyped one there are none."""
    if not TestId.parse(absent).parameters:
        return []
    siblings = [test_id for test_id in found if function_of(test_id) == function_of(absent)]
    alike = [test_id for test_id in siblings if _shape(test_id) == _shape(absent)]
    return alike or (siblings if has_existed else [])
