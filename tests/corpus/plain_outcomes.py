"""A plugin that writes down what plain pytest did. It shares no code with the orchestrator."""

import json

# Of a test's reports, the one that is furthest left here decides.
_RANKS = ["failed", "error", "xfailed", "xpassed", "skipped", "passed"]


def pytest_addoption(parser):
    parser.addoption("--outcomes-file")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Outcomes(config))


class Outcomes:
    def __init__(self, config):
        self._config = config
        self._seen = {}

    def pytest_collectreport(self, report):
        if not report.passed:
            self._seen[report.nodeid] = ["error" if report.failed else "skipped"]

    def pytest_runtest_logreport(self, report):
        seen = self._seen.setdefault(report.nodeid, [])
        is_subtest = hasattr(report, "context")
        if report.failed:
            if not {"failed", "error"}.intersection(seen):
                seen.append("failed" if report.when == "call" else "error")
        elif report.outcome == "rerun" or is_subtest:
            pass
        elif hasattr(report, "wasxfail"):
            if "xpassed" not in seen:  # the marker also excuses an error of the teardown
                seen.append("xpassed" if report.passed else "xfailed")
        elif report.skipped or report.when == "call":
            seen.append(report.outcome)

    def pytest_unconfigure(self):
        plugins = self._config.pluginmanager.list_plugin_distinfo()
        found = {
            "outcomes": {test: min(seen, key=_RANKS.index) for test, seen in self._seen.items()},
            "plugins": [dist.project_name.lower().replace("_", "-") for _, dist in plugins],
        }
        with open(self._config.getoption("outcomes_file"), "w", encoding="utf-8") as file:
            json.dump(found, file)
