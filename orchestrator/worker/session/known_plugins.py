"""What well-known plugins need of a run in several processes."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import pluggy
import pytest

OWN_PACKAGE = __name__.partition(".")[0]


class Known(NamedTuple):
    """One plugin's needs. Options go by their names in `config.option`."""

    when: tuple[str, ...] = ()  # the next five, and `outputs`, hold only with one of these settings
    lead: bool = False
    all_tests: bool = False
    one_worker: bool = False
    keeps_order: bool = False  # each worker must meet its tests in pytest's order
    markers: tuple[str, ...] = ()  # tests with one of these depend on tests that run before them
    skips: bool = False  # it skips such a test if what that depends on has failed
    plain: bool = False  # to this plugin a worker is a plain pytest, with no sign of xdist
    outputs: tuple[str, ...] = ()  # files that cells must not share
    lead_only: tuple[str, ...] = ()  # flags that are turned off in workers
    if_partial: Mapping[str, bool] = MappingProxyType({})  # for a lead that saw only some tests
    # Whether, with these options, it rewrites the user's files as the session ends.
    rewrites: Callable[[argparse.Namespace], object] | None = None
    lasting_patches: tuple[str, ...] = ()  # fixtures that would patch the modules imported later


def _edits_inline_snapshots(option: argparse.Namespace) -> bool:
    flags = (option.inline_snapshot or "").split(",")
    return not {"create", "fix", "trim", "update", "review"}.isdisjoint(flags)


_MYPY = (
    *("mypy", "mypy_config_file", "mypy_report_style", "mypy_ignore_missing_imports"),
    *("mypy_no_status_check", "mypy_xfail"),
)

# Their hooks are right in any number of workers, on one module at a time.
_NEED_NOTHING = (
    *("_hypothesis_pytestplugin", "_pytest", "anyio", "pytest_asyncio", "pytest_check"),
    *("pytest_custom_exit_code", "pytest_datadir", "pytest_describe", "pytest_enabler"),
    *("pytest_examples", "pytest_forked", "pytest_freezer", "pytest_httpserver"),
    *("pytest_metadata", "pytest_pretty", "pytest_repeat", "pytest_ruff", "pytest_run_parallel"),
    *("pytest_shard", "pytest_socket", "pytest_subtests", "pytest_timeout", "pytest_unordered"),
    *("xdist", OWN_PACKAGE),
)

# By top-level package.
KNOWN: Mapping[str, Known] = {
    **dict.fromkeys(_NEED_NOTHING, Known()),
    "allure_pytest": Known(
        when=("allure_report_dir",),
        lead=True,
        outputs=("allure_report_dir",),
        lead_only=("clean_alluredir",),
    ),
    "inline_snapshot": Known(plain=True, rewrites=_edits_inline_snapshots),
    "pyfakefs": Known(lasting_patches=("fs_session",)),
    "pytest_bdd": Known(when=("cucumber_json_path",), lead=True, outputs=("cucumber_json_path",)),
    "pytest_benchmark": Known(
        when=("benchmark_json", "benchmark_save", "benchmark_autosave", "benchmark_histogram"),
        one_worker=True,
        plain=True,
        outputs=("benchmark_json",),
    ),
    "pytest_cases": Known(all_tests=True),
    "pytest_codspeed": Known(when=("codspeed",), one_worker=True, plain=True),
    "pytest_cov": Known(plain=True),
    "pytest_csv": Known(when=("csv_path",), lead=True, outputs=("csv_path",)),
    "pytest_dependency": Known(all_tests=True, markers=("dependency",), skips=True),
    "pytest_depends": Known(all_tests=True, markers=("depends",), skips=True),
    "pytest_django": Known(all_tests=True, keeps_order=True),
    "pytest_harvest": Known(lead=True, all_tests=True, one_worker=True),
    "pytest_html": Known(when=("htmlpath",), lead=True, outputs=("htmlpath",)),
    "pytest_instafail": Known(plain=True),
    "pytest_jsonreport": Known(when=("json_report",), lead=True, outputs=("json_report_file",)),
    "pytest_lazy_fixtures": Known(all_tests=True),
    "pytest_md_report": Known(when=("md_report",), lead=True, outputs=("md_report_output",)),
    "pytest_mock": Known(lasting_patches=("session_mocker", "package_mocker")),
    "pytest_mypy": Known(when=_MYPY, lead=True, all_tests=True),
    "pytest_order": Known(all_tests=True, markers=("order",)),
    "pytest_ordering": Known(all_tests=True, markers=("run", "first", "second", "last")),
    "pytest_picked": Known(when=("picked",), all_tests=True),
    "pytest_randomly": Known(plain=True),
    "pytest_reportlog": Known(when=("report_log",), lead=True, outputs=("report_log",)),
    "pytest_rerunfailures": Known(plain=True),
    "pytest_reverse": Known(when=("reverse",), all_tests=True, one_worker=True),
    "pytest_split": Known(
        when=("splits", "store_durations"),
        lead=True,
        all_tests=True,
        lead_only=("store_durations",),
        if_partial={"clean_durations": False},
    ),
    "pytest_sugar": Known(plain=True),
    "random_order": Known(plain=True),
    "snapshottest": Known(rewrites=lambda option: option.snapshot_update),
    "syrupy": Known(
        lead=True,
        all_tests=True,
        if_partial={"disable_unused_snapshots": True, "warn_unused_snapshots": True},
    ),
}


def package_of(plugin: object) -> str:
    """The top-level package of a plugin's module. A conftest belongs to none."""
    name = getattr(plugin, "__name__", None) or type(plugin).__module__
    return package_of_module(name if isinstance(name, str) else "")


def package_of_module(name: str) -> str:
    return "" if name.endswith("conftest") else name.partition(".")[0]


def module_of(hook: pluggy.HookImpl) -> str:
    return getattr(hook.function, "__module__", None) or ""


def row_of(hook: pluggy.HookImpl) -> Known | None:
    return KNOWN.get(package_of_module(module_of(hook)))


def is_unknown(hook: pluggy.HookImpl) -> bool:
    return row_of(hook) is None


def installed(config: pytest.Config) -> Iterator[tuple[str, Known]]:
    packages = set(map(package_of, config.pluginmanager.get_plugins()))
    return ((name, known) for name, known in KNOWN.items() if name in packages)


def setting(config: pytest.Config, name: str) -> object:
    """An option, or else the ini key of the same name."""
    if given := getattr(config.option, name, None):
        return given
    try:
        return config.getini(name)
    except ValueError:  # there is no such key
        return None


def is_active(known: Known, config: pytest.Config) -> bool:
    return not known.when or any(setting(config, name) for name in known.when)


def for_cell(path: str | Path, cell: str) -> str | Path:
    """`r.html` as `r-CELL.html`, and `log.jsonl.gz` as `log-CELL.jsonl.gz`."""
    name = Path(path).name
    dot = name.find(".", 1)
    stem, suffixes = (name, "") if dot < 0 else (name[:dot], name[dot:])
    renamed = Path(path).with_name(f"{stem}-{cell}{suffixes}")
    return str(renamed) if isinstance(path, str) else renamed
