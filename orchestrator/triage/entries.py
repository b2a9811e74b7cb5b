"""Choose few `paths` and `uses` entries that take the racing tests, and few others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from orchestrator.protocol.ids import TestId, function_of
from orchestrator.record.types import Test

# Of the tests that never failed with copies, broad entries may take this share.
_MOST_LOST = 0.12


class Entry(NamedTuple):
    """One element of a group's `paths` or `uses`."""

    key: Literal["paths", "uses"]
    value: str


class Choice(NamedTuple):
    """An entry, the racing functions that it was chosen for, and how many tests it takes."""

    entry: Entry
    functions: list[str]
    racing: int
    taken: int


def _wider_entries(test: Test) -> list[Entry]:
    parsed = TestId.parse(test["id"])
    classes = ("::".join(parsed.scopes[:depth]) for depth in range(1, len(parsed.scopes)))
    paths = [parsed.module, *(str(TestId(parsed.module, name)) for name in classes)]
    return [
        *(Entry("paths", path) for path in paths),
        *(Entry("uses", name) for name in test.get("uses", ())),
    ]


def choose(
    racing: Collection[str],
    copied: Iterable[Test],
    barred: Collection[Entry] | None = None,
    sharers: Mapping[str, Collection[str]] | None = None,
) -> list[Choice]:
    """Cover the `racing` ids among the tests that were given copies.

    A function races with all of its parameters, so that is the narrowest entry. A fixture, module
    or class stands for several where enough of its tests race that the rest probably can too.
    `barred` are wider entries that would take tests from other groups; with any, so are `uses`.
    `sharers` are the functions that share each state. They get one entry if that wastes little.
    """
    sizes: dict[str, int] = defaultdict(int)
    takes: dict[Entry, set[str]] = defaultdict(set)
    blamed = set()
    for test in copied:
        function = function_of(test["id"])
        sizes[function] += 1
        for entry in _wider_entries(test):
            if not barred or (entry.key == "paths" and entry not in barred):
                takes[entry].add(function)
        if test["id"] in racing and "blamed_fixture" in test:
            blamed.add(Entry("uses", test["blamed_fixture"]))
    left = dict.fromkeys(map(function_of, racing))
    innocent = sizes.keys() - left.keys()
    allowance = _MOST_LOST * sum(sizes[function] for function in innocent)

    def count(functions: Iterable[str]) -> int:
        return sum(sizes[function] or 1 for function in functions)

    def is_the_cause(entry: Entry) -> bool:
        """Whether nearly all of a fixture's users race, and the other tests hardly do."""
        bad, lost = takes[entry] & left.keys(), takes[entry] & innocent
        share = count(bad) / max(1, count(bad) + count(lost))
        others = count(left.keys() - bad)
        stands_out = share >= 0.9 or others < share / 2 * (others + count(innocent - lost))
        return entry.key == "uses" and len(bad) >= 5 and share >= 2 / 3 and stands_out

    def worth(entry: Entry) -> float:
        """Score an entry by the narrower ones that it saves, less the tests that it wastes."""
        bad, lost = takes[entry] & left.keys(), takes[entry] & innocent
        share = count(bad) / max(1, count(bad) + count(lost))
        if entry in blamed and bad and not lost:
            return len(bad) + 1
        is_dense = (len(bad) >= 2 and share >= 0.5) or (len(bad) >= 5 and share >= 0.25)
        if not is_dense or (count(lost) > allowance and not is_the_cause(entry)):
            return 0
        return len(bad) * (1 + share) / 2

    chosen = []
    candidates = [entry for entry, functions in takes.items() if not functions.isdisjoint(left)]
    # Of two that take the same tests, the first wins: a module before a class before a fixture.
    candidates.sort(key=lambda entry: entry.key)

    def best_entries() -> Iterator[Entry]:
        for state, functions in (sharers or {}).items():
            wanted = left.keys() & functions
            covering = [entry for entry in candidates if wanted <= takes[entry] and wanted]
            if (fixture := Entry("uses", state.removeprefix("the fixture "))) in covering:
                yield fixture
            elif covering and len(wanted) > 1:
                narrowest = min(covering, key=lambda entry: count(takes[entry]))
                if count(takes[narrowest] & innocent) <= max(allowance, count(wanted)):
                    yield narrowest
        while candidates and worth(best := max(candidates, key=worth)):
            yield best

    for best in best_entries():
        bad = [function for function in left if function in takes[best]]
        lost = takes[best] & innocent
        chosen.append(Choice(best, bad, count(bad), count(bad) + count(lost)))
        # The other users of a fixture that is the cause have only been lucky, and are no loss.
        allowance = max(0, allowance - count(lost) * (_MOST_LOST if is_the_cause(best) else 1))
        innocent -= lost
        left = {function: None for function in left if function not in takes[best]}
    return chosen + [
        Choice(Entry("paths", function), [function], count([function]), count([function]))
        for function in left
    ]
