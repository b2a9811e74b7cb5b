"""The flags that the host's sanitizers give to builds, and the reading of their logs."""

import pytest

from orchestrator.machine.sanitizers import build_variables
from orchestrator.matrix.model import make_cell
from orchestrator.protocol.sanitizer_logs import parse

STACKS = "-g -fno-omit-frame-pointer"


def variables(settings, **environ):
    return build_variables(make_cell("m-py3.14", "m", {"python": "3.14"}, settings), environ)


def groups(first, rest):
    return {"groups": {"a": {"paths": ["a"], "sanitizer": first}, "b": {"sanitizer": rest}}}


def test_c_and_cxx_are_compiled_and_linked_for_the_sanitizer():
    assert variables({"sanitizer": "thread"}) == {
        "CFLAGS": f"-fsanitize=thread {STACKS}",
        "CXXFLAGS": f"-fsanitize=thread {STACKS}",
        "LDFLAGS": "-fsanitize=thread",
    }


@pytest.mark.parametrize("settings", [{}, {"sanitizer": "memcheck"}])
def test_without_a_host_sanitizer_nothing_is_set(settings):
    assert variables(settings, CFLAGS="-fsanitize=address") == {}


def test_the_users_flags_come_last_and_build_env_beats_the_shell():
    settings = {"sanitizer": "address", "build-env": {"CFLAGS": "-O2 -g0"}}
    found = variables(settings, CFLAGS="-O3", LDFLAGS="-fsanitize=undefined")
    assert found["CFLAGS"] == f"-fsanitize=address -fsanitize=undefined {STACKS} -O2 -g0"
    assert found["LDFLAGS"] == "-fsanitize=address -fsanitize=undefined"


def test_checks_that_the_user_chose_are_kept_and_reach_the_other_language():
    flag = "-fsanitize=shift,bounds"
    found = variables({"sanitizer": "undefined", "build-env": {"CFLAGS": flag, "LDFLAGS": flag}})
    assert found == {"CXXFLAGS": f"{flag} {STACKS}"}


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        (groups("address", "address"), "-fsanitize=address"),
        (groups("address", "undefined"), "-fsanitize=address,undefined"),
        ({"sanitizer": "thread", **groups("none", "thread")}, "-fsanitize=thread"),
        (groups("address", "none"), None),
        (groups("address", "thread"), None),
    ],
)
def test_groups_with_different_sanitizers_share_one_build(settings, flag):
    assert variables(settings).get("LDFLAGS") == flag


def test_a_report_is_found_whatever_its_path_holds():
    line = "My Projects/a: b/ext.c:3:9: runtime error: signed integer overflow"
    assert parse("undefined", f"{line}\n").headline == f"UndefinedBehaviorSanitizer: {line}"


@pytest.mark.parametrize(
    "remark",
    [
        "",
        "ThreadSanitizer: reported 2 warnings\n",
        "ThreadSanitizer: Matched 2 suppressions (pid=7):\n2 race:count\n",
        "-----\nSuppressions used:\n  count      bytes template\n      1    24 leaky\n-----\n\n",
        "==7==WARNING: AddressSanitizer failed to allocate 0xffffffffffff bytes\n",
    ],
)
def test_a_log_is_a_report_unless_all_of_it_is_known_to_be_harmless(remark):
    assert parse("address", remark) is None
    assert parse("address", f"{remark}==7==a new wording\n").headline.endswith("a new wording")
