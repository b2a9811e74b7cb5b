"""Which tests a cell has, as far as its workers have found out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from orchestrator.protocol.ids import TestId, module_of


class Inventory:
    """Takes what workers report of modules and tests, and tells what is new."""

    def __init__(self, views: Mapping[str, str], running: Collection[str]) -> None:
        """`views` gives each group's view (see `planner`); `running` groups get workers."""
        self.views = views
        self.modules: dict[str, None] = {}  # in pytest's order
        self.tests: dict[str, dict[str, str]] = {}  # module -> id -> group
        self.broken: list[str] = []  # modules whose import kills every worker
        self.has_errors = False
        self._running = running
        self._as_seen: dict[str, dict[str, Mapping[str, str]]] = {}  # module -> view -> tests
        self._collectors: set[tuple[str, str]] = set()  # module and group
        self._awaited: dict[tuple[str, str], Sequence[str]] = {}  # module and view -> groups
        self._open_chances: Counter[str] = Counter()  # by group: modules that may hold its tests
        self._errors: dict[str, bool] = {}  # False for what only skipped itself

    def add_modules(self, modules: Iterable[str]) -> None:
        self.modules.update(dict.fromkeys(modules))

    def await_collection(self, module: str, view: str, groups: Sequence[str]) -> None:
        """Note that a view is yet to import a module, which may hold tests of `groups`."""
        self._awaited[module, view] = groups
        self._open_chances.update(groups)

    def stop_awaiting_group(self, module: str, group: str) -> None:
        self._open_chances.subtract(self._awaited.pop((module, self.views.get(group, "")), ()))

    @property
    def awaits_imports(self) -> bool:
        return bool(self._awaited)

    def may_bring_tests_for(self, group: str) -> bool:
        return self._open_chances[group] > 0

    def ids_as_seen(self, module: str, group: str) -> list[str]:
        """A module's ids as the first worker with this group's `env` found them, if one has."""
        return list(self._as_seen.get(module, {}).get(self.views[group], ()))

    def add_tests(self, module: str, tests: Mapping[str, str], collector: str) -> dict[str, str]:
        """Add a module's tests as the group `collector` found them, and return the new ones."""
        if (module, collector) in self._collectors:
            return {}
        self._collectors.add((module, collector))
        view, known = self.views[collector], self.tests.setdefault(module, {})
        seen = self._as_seen.setdefault(module, {})
        is_first = view not in seen
        seen.setdefault(view, tests)
        new = {
            test: group
            for test, group in tests.items()
            if (group == collector or (is_first and self._speaks_for(view, group)))
            and (test not in known or (known[test] not in self._running and group in self._running))
        }
        known.update(new)
        if is_first and len(seen) > 1:
            new.update(self._disputed(module))
            known.update(new)
        return new

    def _speaks_for(self, view: str, group: str) -> bool:
        """Whether what a view collects decides which tests a group has."""
        return group not in self._running or self.views[group] == view

    def _disputed(self, module: str) -> dict[str, str]:
        """Find the tests that belong to a group under another `env`, but not under its own."""
        seen, found = self._as_seen[module], {}
        usual = list(self.views.values())[-1]
        for view, tests in seen.items():
            for test, group in tests.items():
                in_view = seen.get(self.views[group])
                if in_view is None or test in self.tests[module] or group not in self._running:
                    continue
                # One that the group's `env` takes away is planned too, so that it is missed.
                # One to which it gives other parameters is not.
                function = TestId.parse(test).function
                if test in in_view or not (
                    view != usual
                    or module in self._errors
                    or any(TestId.parse(other).function == function for other in in_view)
                ):
                    found[test] = group
        return found

    def add_error(self, node_id: str, is_failure: bool) -> bool:
        """Add an error, and say whether it is news. A failure outweighs an earlier skip."""
        is_news = node_id not in self._errors or (is_failure and not self._errors[node_id])
        if is_news:
            self._errors[node_id] = is_failure
        self.has_errors |= is_failure
        return is_news

    def give_up_on(self, module: str) -> None:
        self.broken.append(module)
        self.has_errors = True
        for group in self.views:
            self.stop_awaiting_group(module, group)

    def lacks(self, test_id: str) -> bool:
        """Whether a test surely does not exist."""
        module = module_of(test_id)
        return module not in self.modules or test_id not in self.tests.get(module, [test_id])

    def unknown_names(self, names: Iterable[str]) -> Iterator[str]:
        """The names that are no test, hold none, and lie in nothing that failed to be collected."""
        seen = (*self._errors, *(test for tests in self.tests.values() for test in tests))
        found = {holder for test_id in seen for holder in TestId.parse(test_id).holders()}
        for name in names:
            if name not in found and self._errors.keys().isdisjoint(TestId.parse(name).holders()):
                yield name
