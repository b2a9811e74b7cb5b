"""The sentences that sum up a run, the same on the terminal, in Markdown and on the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from orchestrator.files import shell_words
from orchestrator.protocol.ids import module_of
from orchestrator.record.causes import Cause, failures, grouped
from orchestrator.record.types import Cell, Record, Search, Test
from orchestrator.record.verdicts import NEVER_RAN, group_settings, rate_of
from orchestrator.reports import common
from orchestrator.reports.common import counted, first_few

_TOP_REASONS = 3
# Failures and errors are in the summary anyway.
_LISTED = {"x": ("xfailed", "XFAIL"), "X": ("xpassed", "XPASS"), "p": ("passed", "PASSED")}


class Headline(NamedTuple):
    """A run in one line."""

    verdict: str
    counts: str
    reason: str  # for the verdict, where the counts do not give it

    @property
    def words(self) -> str:
        return f"{self.counts}; {self.reason}" if self.reason else self.counts


def headline(record: Record) -> Headline:
    verdict = "interrupted" if record.get("interrupted") else record["verdict"]
    cells = record["cells"]
    tally = common.tally(test for cell in cells for test in cell["tests"]) or "no test"
    counts = f"{tally} in {counted(len(cells), 'cell')}"
    if (seconds := record.get("ended", 0) - record.get("started", 0)) > 0:
        counts += f", {seconds:.1f} s"
    return Headline(verdict, counts, "" if verdict == "interrupted" else _reason(record))


def _reason(record: Record) -> str:
    problems = [problem for cell in record["cells"] for problem in cell.get("problems", [])]
    problems += record.get("problems", [])
    if messages := list(dict.fromkeys(problem["message"] for problem in problems)):
        first = clipped(messages[0].partition("\n")[0], 160)
        others = len(messages) - 1
        return f"{first}, and {counted(others, 'other problem')}" if others else first
    for cell in record["cells"]:
        if cell.get("groups_without_gpu"):
            return f"the groups that need a GPU did not run: {why_no_gpu(cell)}"
    return ""


def why_no_gpu(cell: Cell) -> str:
    return cell.get("why_no_gpu", "no usable GPU")


def clipped(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def cells_of(cause: Cause, record: Record) -> str:
    """Where a cause shows: "in all 8 cells", or "in 4 of 8 cells, only with python = 3.14t"."""
    ids, total = [cell["id"] for cell in cause.cells], len(record["cells"])
    if not ids:
        return "in the run as a whole"
    if len(ids) == total > 1:
        return f"in all {total} cells"
    if cause.follows and len(ids) > 1:
        return f"in {len(ids)} of {total} cells, {cause.follows}"
    return ", ".join(filter(None, (f"in {first_few(ids, 3)}", cause.follows)))


def how_many(ids: Collection[str]) -> str:
    """Count entries, as in "3 tests and 1 module". A module that did not import is an entry."""
    modules = sum(module_of(test_id) == test_id for test_id in ids)
    counts = ((len(ids) - modules, "test"), (modules, "module"))
    return " and ".join(counted(count, noun) for count, noun in counts if count)


def extent(cause: Cause, record: Record) -> str:
    """How many tests a cause has, and where."""
    if not cause.failures:
        return cells_of(cause, record)
    ids = cause.test_ids
    if len(cause.failures) == 1 and (rate := rate_of(cause.failures[0].test)):
        return f"{ids[0]} {cells_of(cause, record)}, {rate}"
    return f"{ids[0] if len(ids) == 1 else how_many(ids)} {cells_of(cause, record)}"


def outcome_of(cause: Cause) -> str:
    return cause.failures[0].test["outcome"] if cause.failures else "error"


def command_of(cause: Cause, under_nox: bool = False) -> str:
    """The command that shows a cause again. It is empty for a problem of the whole run."""
    if cause.failures:
        return common.rerun_command(*cause.failures[0], under_nox)
    return common.rerun_command(cause.cells[0], None, under_nox) if cause.cells else ""


def evidence_of(cause: Cause) -> str:
    """The one traceback of a cause, or a problem's details."""
    if cause.problem:
        return cause.problem.get("details", "")
    return common.failure_text(cause.failures[0].test)


def failure_rates(record: Record) -> list[str]:
    """Under `--repeat`, a line for each failure, the most frequent first."""
    rates = [(rate, cell, test) for cell, test in failures(record) if (rate := rate_of(test))]
    rates.sort(key=lambda row: row[0].failed / row[0].rounds, reverse=True)
    return [
        f"{rate.failed / rate.rounds:4.0%}  {rate}  {test['id']} in {cell['id']}"
        for rate, cell, test in rates
    ]


def searched(search: Search) -> str:
    left_out = f" ({search['left_out']:,} more cannot be)" if search["left_out"] else ""
    share = f" ({search['held'] / search['lines']:.0%})" if search["lines"] else ""
    return (
        f"tried {search['tried']:,} of {counted(search['tests'], 'test')}{left_out}; "
        f"held a thread {counted(search['pauses'], 'time')}, at {search['held']:,} of the "
        f"{counted(search['lines'], 'line')} of the library that they reach{share}; "
        f"shared the objects of {search['shared']:,}"
    )


def _searches(cells: list[Cell]) -> Iterator[str]:
    for cell in cells:
        yield f"races in {cell['id']}: {searched(cell['search'])}"
        reasons = Counter(test["message"] for test in cell["tests"] if test["outcome"] == "skipped")
        yield from _reason_lines(reasons.most_common(_TOP_REASONS))


def _reason_lines(counts: list[tuple[str, int]]) -> list[str]:
    return [f"{count:>7,}  {clipped(' '.join(reason.split()), 120)}" for reason, count in counts]


def threading(record: Record) -> list[str]:
    """Lines on how many tests had copies or were searched for races, and on known races."""
    if hunted := [cell for cell in record["cells"] if "search" in cell]:
        return list(_searches(hunted))
    tests = (test for cell in record["cells"] for test in cell["tests"] if test["threads"] == 1)
    aside = {test["id"]: test["group"] for test in tests if common.LIBRARY_RACES in test["group"]}
    groups = ", ".join(sorted(set(aside.values())))
    line = f"known races of the library: {counted(len(aside), 'test')} set aside, in group {groups}"
    return [*_copies(record), *[line] * bool(aside)]


def _copies(record: Record) -> list[str]:
    """How many tests ran as several copies at once, and then the top reasons for the rest."""
    threaded, reasons = 0, Counter[str]()
    any_has_threads = False
    for cell in record["cells"]:
        for group, entries in common.by_group(cell).items():
            tests = [test for test in entries if _is_test_that_ran(test)]
            serial = [test for test in tests if test["threads"] < 2]
            threaded += len(tests) - len(serial)
            given = [test.get("single_thread_reason") for test in serial]
            has_threads = len(serial) < len(tests) or any(given)
            any_has_threads |= has_threads
            usual = "no reason was recorded" if has_threads else _why_one_thread(cell, group)
            reasons.update(reason or usual for reason in given)
    if not threaded and not reasons:
        return []
    first = f"threaded: {threaded:,} of {counted(threaded + reasons.total(), 'test')}"
    if not reasons:
        return [first]
    if not any_has_threads:
        return [f"{first}, since every group has one thread"]
    top = reasons.most_common(_TOP_REASONS)
    if rest := reasons.total() - sum(count for _, count in top):
        top.append((counted(len(reasons) - len(top), "other reason"), rest))
    return [f"{first}; the rest ran on one thread:", *_reason_lines(top)]


def _why_one_thread(cell: Cell, group: str) -> str:
    has_gil = cell["facts"].get("free_threaded") is False
    if has_gil and "threads" not in group_settings(cell, group):
        return "one thread is the default for a Python with the GIL"
    return f"group {group} has one thread"


def _is_test_that_ran(test: Test) -> bool:
    if test["outcome"] in NEVER_RAN or common.is_command(test):
        return False
    return module_of(test["id"]) != test["id"]


def advice(record: Record) -> list[str]:
    """What to change in the matrix: for failures first, and then for time."""
    given = ((text, cell["id"]) for cell in record["cells"] for text in cell.get("advice", []))
    on_time = [f"{first_few(cells, 1)}: {text}" for text, cells in grouped(given).items()]
    return [*_advice_on_sharing(record), *_advice_on_imports(record), *on_time]


def _advice_on_imports(record: Record) -> Iterator[str]:
    """Point to `collect` if a failure may come from when the test modules were imported."""
    red = failures(record)
    # A test that also fails with every module imported first has another cause.
    explained = {test["id"] for cell, test in red if "lazy_modules" not in cell}
    if any(test["id"] not in explained and _may_need_imports(cell, test) for cell, test in red):
        yield (
            "Test modules were imported only as their tests came up. If these tests pass under "
            'plain pytest, set collect = "all" in the matrix.'
        )


def _may_need_imports(cell: Cell, test: Test) -> bool:
    """Whether a failure's worker had imported less, or later, than plain pytest would have."""
    modules, module = cell["lazy_modules"], module_of(test["id"])
    some_copies_passed = 0 < test.get("failed_copies", 0) < test["threads"]
    if len(modules) < 2 or module not in modules or some_copies_passed:
        return False
    workers = (
        worker
        for worker in cell.get("workers", [])
        # The failure of an import names no worker.
        if module in worker["modules"] and test.get("worker") in (None, worker["id"])
    )
    early = (worker["modules"][: worker.get("imported_after", []).count(0)] for worker in workers)
    first = next(early, [])
    # pytest imports all modules before any test, and before a module those that precede it.
    expected = modules[: modules.index(module) + 1] if test["id"] == module else modules
    return first[: len(expected)] != expected


def _advice_on_sharing(record: Record) -> Iterator[str]:
    shared = [names for cell, test in failures(record) if (names := _need_not_share(cell, test))]
    if shared:
        counts = Counter(name for names in shared for name in names).most_common()
        names = [f"{name} ({count:,})" if len(counts) > 1 else name for name, count in counts]
        yield (
            f"In {counted(len(shared), 'failure')} the copies of the test shared "
            f'{first_few(names, 3)}. With fixtures = "per-thread" in the matrix, each copy has '
            "its own."
        )


def _need_not_share(cell: Cell, test: Test) -> list[str]:
    """What a failure's copies shared, as far as `fixtures = "per-thread"` would change that."""
    if group_settings(cell, test["group"]).get("fixtures") == "per-thread":
        return []
    return test.get("separable_fixtures", test.get("shared_fixtures", []))


def pytest_lines(cell: Cell) -> list[str]:
    """The lines that plugins printed in pytest's summary, and those that `-r` asks for."""
    found = [line for text in cell.get("summaries", []) for line in text.splitlines()]
    for char in cell.get("report_chars", ""):
        if char == "s":
            skipped = (test for test in cell["tests"] if test["outcome"] == "skipped")
            reasons = Counter((module_of(test["id"]), test.get("message", "")) for test in skipped)
            found += [f"SKIPPED [{n}] {module}: {why}" for (module, why), n in reasons.items()]
        elif char in _LISTED:
            outcome, word = _LISTED[char]
            found += [
                " - ".join(filter(None, (f"{word} {test['id']}", test.get("message"))))
                for test in cell["tests"]
                if test["outcome"] == outcome
            ]
    return found


def from_pytest(record: Record) -> dict[str, list[str]]:
    """Plugins' summaries and the lines of `-r`, each text with the cells that gave it."""
    said = ((pytest_lines(cell), cell["id"]) for cell in record["cells"])
    return grouped(("\n".join(lines), cell) for lines, cell in said if lines)


def setup_commands(cells: Iterable[Cell]) -> list[str]:
    """A line for each `[[setup]]` command and outcome, with its longest time."""
    alike: dict[tuple[str, str], list[tuple[str, float]]] = {}
    for cell in cells:
        for step in cell.get("setup", []):
            key = step["outcome"], shell_words(step["run"])
            alike.setdefault(key, []).append((cell["id"], step["seconds"]))
    return [
        f"{outcome:<7} {max(seconds for _, seconds in runs):6.1f} s  {command}  "
        f"in {first_few([cell for cell, _ in runs], 1)}"
        for (outcome, command), runs in alike.items()
    ]
