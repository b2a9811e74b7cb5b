"""The worker's main loop: ask for work, do it, say what happened."""

from __future__ import annotations

import contextlib
import math
import warnings

import pytest

from ..protocol import lookalikes
from ..protocol.messages import (
    AboutTest,
    Collected,
    CollectModule,
    Ready,
    RunTests,
    bounded,
    unreachable,
)
from ..protocol.outcomes import FAILING, Result, without_colours
from ..protocol.unpatched import Real
from . import teardown
from .collect.collection import Collection
from .collect.import_state import ImportState
from .compat import xdist
from .compat.pytest_internals import recording_warnings, tear_down
from .health.cell_check import CellCheck, report_shadowed
from .health.checks import Health
from .link import Link
from .options import Options
from .registering import HooksOf
from .results import KnownFailures, Results
from .session.membership import Membership
from .status import Status
from .threads import Threads

# After a batch that took this long, what it was told of the work that is left is out of date.
_STALE_SECONDS = 0.05


class Loop:
    """Takes the place of pytest's run loop, and does what the supervisor commands."""

    def __init__(
        self,
        link: Link,
        options: Options,
        collection: Collection,
        membership: Membership,
        facts: CellCheck,
        status: Status,
    ) -> None:
        self._link = link
        self._worker = link.config
        self._options = options
        self._collection = collection
        self._membership = membership
        self._facts = facts
        self._status = status
        self._import_state = ImportState()
        self._threads = Threads(link.config)
        self._results = Results(link)
        self._known_failures = KnownFailures(link)
        self._health = Health(link)
        self._tests: dict[str, pytest.Item] = {}
        self._groups: dict[str, str] = {}  # of each test
        self._last: tuple[str, pytest.Item] | None = None
        self._ran: list[pytest.Item] = []
        self._is_torn_down = False
        self._warned: set[str] = set()
        self._shows_warnings = True
        self.finished = False

    @property
    def failed_reports(self) -> int:
        return self._results.failed_reports

    @property
    def has_stuck_threads(self) -> bool:
        return self._threads.has_stuck_threads

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        known_failures = [self._known_failures] if self._worker["xfail"] else []
        for plugin in (self._threads, self._results, *known_failures):
            pluginmanager.register(HooksOf(plugin))
        self._health.register(pluginmanager)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._shows_warnings = not getattr(session.config.option, "disable_warnings", False)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        found = warning_message
        text = warnings.formatwarning(
            str(found.message), found.category, found.filename, found.lineno, found.line
        )
        if self._shows_warnings and text not in self._warned:
            self._warned.add(text)
            test_id = self._known_failures.test_id if when == "runtest" else ""
            text = bounded(without_colours(text).rstrip(), 8000)
            self._link.emit({"e": "warning", "text": text, "id": test_id})

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._facts.check_gil("start-up")
        self._import_state.remember()
        self._membership.finish_start_up()
        collection, taken = self._collection, self._options.taken
        modules, errors = list(collection.modules), collection.take_errors()
        ready = Ready(e="ready", modules=modules, errors=errors, options=taken)
        ready["has_all_tests"] = collection.has_all_tests
        if collection.order:
            ready["order"] = collection.order
        self._link.emit(ready)
        retire_because = None
        while not retire_because:
            command = self._link.ask()
            match command["do"]:
                case "collect":
                    retire_because = self._collect(session, command)
                case "run":
                    retire_because = self._run_batch(session, command)
                case "exit":
                    break
                case _:
                    unreachable(command)
            self._facts.note_cuda()
        if retire_because:
            self._link.emit({"e": "retire", "reason": retire_because})
            self._link.ring()
        self._leave_scopes(session, None)
        self._link.begin("shutdown")
        self._status.leave_out_excused(session, self._results.failed_reports)
        self._settle_items(session)
        self._health.finish()
        self._facts.note_cuda(last=True)
        self._facts.check_gil("the last teardown")
        report_shadowed(self._link)
        self.finished = True
        return True

    def _settle_items(self, session: pytest.Session) -> None:
        """Put all tests into `session.items`, where the session's last hooks expect them."""
        if not self._collection.has_all_tests:
            session.items = list(self._tests.values())
        self._membership.forbid_rewriting(session, self._ran)
        self._membership.disown(session, self._ran, self._collection.unopened)

    def _collect(self, session: pytest.Session, command: CollectModule) -> str | None:
        module = command["module"]
        self._link.begin("import", module)
        with (
            self._import_state.as_before_any_test(),
            recording_warnings(session.config, "collect", None),
        ):
            tests = self._collection.load(session, module)
        if "known" in command:
            planned = lookalikes.paired(list(tests), command["known"])
            tests = {planned.get(test_id, test_id): item for test_id, item in tests.items()}
        self._facts.check_gil(f"the import of {module}")
        groups = {name: self._collection.group_of(name, item) for name, item in tests.items()}
        self._tests.update(tests)
        self._groups.update(groups)
        errors = self._collection.take_errors()
        out_of_memory = any(map(self._health.out_of_memory.explain_import_error, errors))
        event = Collected(e="collected", module=module, tests=groups, errors=errors)
        if ties := {name: tie for name, item in tests.items() if (tie := xdist.group_of(item))}:
            event["ties"] = ties
        self._link.emit(event)
        # A worker that was started to replace one that did so would do the same.
        return "ran out of memory" if out_of_memory and "known" not in command else None

    def _run_batch(self, session: pytest.Session, command: RunTests) -> str | None:
        batch = [(test_id, self._tests[test_id]) for test_id in command["tests"]]
        self._leave_scopes(session, batch[0][1])
        if unfit := self._health.before_tests():
            return unfit
        for test_id, why in command.get("once", {}).items():
            self._threads.run_once(self._tests[test_id], why)
        self._threads.avoid(command.get("blocking", ()))
        began, failures = Real.clock(), 0
        for index, (test_id, item) in enumerate(batch):
            is_through = index + 1 == len(batch)
            following: pytest.Item | None
            deciding: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if (is_through and command.get("last")) or self._reaches_max_tests(len(self._ran) + 1):
                following, self._is_torn_down = None, True
            elif is_through:
                following = teardown.undecided(item, command["more"])
                deciding = teardown.deciding_late(following, lambda: self._is_the_end(began))
            else:
                following = batch[index + 1][1]
            # Only a module that workers share has a budget. Any other stays whole and in order.
            must_stay = "budget" not in command and bool(
                self._ran and self._ran[-1].path == item.path
            )
            with deciding:
                result = self._run_test(test_id, item, following, must_stay)
            _stop_if_told(session)
            if result is None:
                return self._leave_void_test(session)
            if result["outcome"] in FAILING:
                failures += 1
            if "failures_left" in command and (
                failures >= command["failures_left"] or self._link.is_told_to_stop()
            ):
                return "--maxfail was reached"
            reason = self._why_retire(result)
            is_late = Real.clock() - began > command.get("budget", math.inf)
            if reason or is_late or failures == command.get("restart_after"):
                return reason
        return None

    def _leave_void_test(self, session: pytest.Session) -> str | None:
        """Go on after copies were stopped. The wider fixtures that they had are still there."""
        self._is_torn_down = False
        if self._last is None:  # no test that counts has used them
            with contextlib.suppress(BaseException):
                tear_down(session, None)
        return "a test's threads were stuck" if self.has_stuck_threads else None

    def _is_the_end(self, batch_began: float) -> bool:
        """Whether no test will follow this batch. After a slow batch, the supervisor is asked."""
        is_stale = Real.clock() - batch_began > _STALE_SECONDS
        if is_stale and not (self._is_torn_down or self._link.is_in_forked_child):
            self._is_torn_down = not self._link.confirm({"e": "peek"})
        return self._is_torn_down

    def _reaches_max_tests(self, count: int) -> bool:
        return count >= (self._worker["max_tests"] or math.inf)

    def _run_test(
        self, test_id: str, item: pytest.Item, following: pytest.Item | None, must_stay: bool
    ) -> Result | None:
        """Run a test and report it. Returns None if it has to run again without copies.

        One that `must_stay`, for what earlier tests left in this process, runs again at once.
        """
        self._known_failures.test_id = test_id
        self._options.running = item, self._groups[test_id]
        self._warned.clear()
        about = self._threads.plan(item)
        if item.nodeid != test_id:
            about["nodeid"] = item.nodeid
        about.update(_own_time_limit(item))
        self._link.begin("test", test_id, about)
        self._results.begin(item)
        started, listed = Real.time(), len(vars(item.session)["items"])
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if len(vars(item.session)["items"]) > listed:
            self._collection.report_added(item.session)
        attempts, account = self._results.take(item), self._threads.end(item)
        if account and account["is_void"]:
            if must_stay and not self.has_stuck_threads:
                return self._run_test(test_id, item, following, must_stay=False)
            self._link.emit({"e": "once", "id": test_id, "reason": account["why_alone"]})
            return None
        self._last = test_id, item
        self._ran.append(item)
        result = attempts[-1]
        self._threads.describe(item, account, result)
        self._health.out_of_memory.explain(result)
        had_failed = result["outcome"] in FAILING
        if not self.has_stuck_threads:
            self._health.after_test(test_id, item, result)
        if self._membership.feed and result["outcome"] in FAILING and not had_failed:
            self._membership.feed.add_failure(item, result["details"])
        self._facts.check_gil(test_id)
        for attempt in attempts:
            attempt["threads"], attempt["at"] = result["threads"], started
            if item.nodeid != test_id:
                attempt["nodeid"] = item.nodeid
            if self._worker["round"]:
                attempt["round"] = self._worker["round"]
            self._link.emit({"e": "result", "id": test_id, "last": attempt is result, **attempt})
        return result

    def _why_retire(self, result: Result) -> str | None:
        if self.has_stuck_threads:
            return "a test's threads were stuck"
        if reason := self._health.why_unfit(result):
            return reason
        if self._reaches_max_tests(len(self._ran)):
            return f"reached max-tests ({self._worker['max_tests']})"
        return "finished" if self._is_torn_down else None

    def _leave_scopes(self, session: pytest.Session, following: pytest.Item | None) -> None:
        """Finish the last test's teardown, now that it is known what follows."""
        if self._last is None or self._is_torn_down:
            return
        test_id, item = self._last
        self._link.begin("teardown", test_id)
        finished = teardown.finish_teardown(item, following)
        if finished and finished[1].failed and not self._health.is_poisoned:
            call, report = finished
            item.ihook.pytest_runtest_logreport(report=report)
            result = self._results.take(item)[-1]
            if call.excinfo:
                self._health.out_of_memory.notice(call.excinfo.value)
            self._health.out_of_memory.explain(result)
            self._link.emit({"e": "late", "id": test_id, **result})
        _stop_if_told(session)


def _stop_if_told(session: pytest.Session) -> None:
    if reason := session.shouldfail or session.shouldstop:
        raise session.Interrupted(reason)


def _own_time_limit(item: pytest.Item) -> AboutTest:
    """Read pytest-timeout's marker, which may allow a test more than its group does."""
    marker = item.get_closest_marker("timeout")
    seconds = (marker.args[0] if marker.args else marker.kwargs.get("timeout")) if marker else None
    return {"timeout": seconds} if isinstance(seconds, (int, float)) else {}
