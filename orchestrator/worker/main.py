"""Start pytest with the worker's plugins, and tell how it ended."""

from __future__ import annotations

import gc
import os
import sys
from typing import TYPE_CHECKING

import pytest

from . import hooks
from .collect.collection import Collection
from .health.cell_check import CellCheck
from .junit import Junit
from .link import Link
from .loop import Loop
from .options import Options
from .registering import HooksOf
from .session.coverage_report import CoverageReport
from .session.membership import Membership
from .session.needs import Needs
from .session.shared_files import SharedFiles
from .session.summaries import Summaries
from .status import Status
from .timeouts import Timeouts

if TYPE_CHECKING:
    from .session.lead import Lead


class _OwnHooks:
    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        pluginmanager.add_hookspecs(hooks)


def main(link: Link) -> None:
    worker = link.config
    link.begin("start-up")
    facts = CellCheck(link)
    options, status, summaries = Options(link), Status(link), Summaries()
    plugins: list[object] = [_OwnHooks(), status, summaries, options, Junit(link, options.taken)]
    gc.freeze()
    gc.enable()
    if facts.is_the_named_cell():
        args = [*worker["tests"], *worker["args"]]
        sys.argv = ["pytest", *args]
        part: CoverageReport | Lead | Loop
        if worker["role"] == "coverage":
            part = CoverageReport(link)
        elif worker["role"] == "lead":
            from .session import lead

            part = lead.Lead(link)
            plugins.append(SharedFiles(link))
        else:
            needs = Needs(worker)
            membership = Membership(link, needs)
            collection = Collection(link, needs, membership, options)
            part = Loop(link, options, collection, membership, facts, status)
            plugins += [SharedFiles(link), membership, collection, Timeouts(link)]
            if worker["plan"]:
                from .races.plugin import Trials

                plugins.append(Trials(link, collection, worker["plan"]))
        try:
            code = pytest.main(args, [HooksOf(plugin) for plugin in (*plugins, part)])
        except Exception as error:
            if not part.finished:
                raise
            status.report_escaped(error)
            code = pytest.ExitCode.OK
        if not status.is_explained and (
            not part.finished or code == pytest.ExitCode.INTERNAL_ERROR
        ):
            sys.exit(int(code) or 1)  # the supervisor takes the reason from the log
        status.judge(code, part.failed_reports, summaries.printed())
        for source, text in summaries.by_source().items():
            if worker["role"] != "coverage":  # the record has a place of its own for that
                whole = worker["role"] == "lead"
                link.emit({"e": "summary", "source": source, "text": text, "whole": whole})
        if isinstance(part, Loop) and part.has_stuck_threads:
            link.emit({"e": "done"})
            sys.stdout.flush()
            os._exit(0)
    link.emit({"e": "done"})
