"""pytest-bdd 9 keeps a scenario beside its report and not in it, so the lead would never see it."""

from __future__ import annotations

import sys
from typing import Any

_REPORTING = "pytest_bdd.reporting"


def scenario_of(report: object) -> dict[str, Any] | None:
    registry = getattr(sys.modules.get(_REPORTING), "test_report_context_registry", {})
    return vars(registry[report]) if registry and report in registry else None


def restore_scenario(report: object, scenario: dict[str, Any]) -> None:
    reporting = sys.modules[_REPORTING]
    reporting.test_report_context_registry[report] = reporting.ReportContext(**scenario)
