"""`rows`, and the keys for what is not a pytest run: commands, set-up and CI steps."""

import json
import subprocess
import textwrap

import pytest
from _pytest.mark.expression import Expression
from harness import posix_only
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orchestrator.cli.main import main
from orchestrator.errors import UsageError
from orchestrator.matrix import placeholders
from orchestrator.matrix.keys import ALSO_AXIS_NAMES
from orchestrator.matrix.markers import mistake_in
from orchestrator.matrix.project import load_project

ONE_CELL = '\n[axes]\npython = "3.14t"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **others):
        (tmp_path / "matrices").mkdir(exist_ok=True)
        for name, content in {"m": text, **others}.items():
            (tmp_path / f"matrices/{name}.toml").write_text(textwrap.dedent(content), "utf-8")
        return load_project(tmp_path)

    return load


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *words: (main(words), "".join(capsys.readouterr()))


def test_rows_multiply_with_the_axes_and_obey_exclude(load):
    project = load("""
        rows = [
          { python = "3.12", gpu = "t4", env.A = "1" },
          { python = "3.14t", gpu = "l4", id = "new", vars.n = "2" },
          { python = "3.10", suite = "core" },
        ]
        exclude = [{ gpu = "t4", suite = "core" }]
        include = [{ python = "3.13", gpu = "t4", suite = "core" }]
        vars.n = "1"
        gpus = "{n}"
        axes.suite = ["base", "core"]
    """)
    assert [(cell.id, dict(cell.env), cell.groups[0].gpus) for cell in project.cells] == [
        ("m-py3.12-t4-base", {"A": "1"}, 1),
        ("m-new-base", {}, 2),
        ("m-new-core", {}, 2),
        ("m-py3.10-core", {}, 1),
        ("m-py3.13-t4-core", {}, 1),
    ]


def test_rows_append_and_may_take_python_from_the_axes(load):
    own = 'extends = "_base.toml"\nrows = [{ gpu = "l4" }]\naxes.python = ["3.12", "3.14"]'
    cells = load(own, _base='rows = [{ gpu = "t4" }]').cells
    assert [cell.id for cell in cells] == [
        f"m-py{python}-{gpu}" for gpu in ("t4", "l4") for python in ("3.12", "3.14")
    ]
    assert [cell.id for cell in load('rows = [{ python = "3.12" }]').cells] == ["m-py3.12"]


def test_check_objects_to_an_exclude_that_drops_nothing_anywhere(load, command):
    base = 'exclude = [{ python = "3.12" }, { python = "3.10" }]'
    own = 'extends = "_base.toml"\ninclude = [{ python = "3.10" }]\naxes.python = "3.14"'
    load(own, _base=base, other='extends = "_base.toml"\naxes.python = ["3.12", "3.14"]')
    code, output = command("check")
    assert (code, output.count("error:")) == (2, 1)
    assert "matrices/_base.toml: exclude[2]: drops no cell" in output
    assert command("list")[0] == 0


@pytest.mark.parametrize("name", sorted(ALSO_AXIS_NAMES))
def test_names_that_the_first_release_left_free_still_are(load, name):
    project = load(f"""
        include = [{{ python = "3.12", {name} = "b" }}]
        env.{name} = "x"
        vars.{name} = "y"
        axes = {{ python = "3.14", {name} = "a" }}
    """)
    assert [cell.axes[name] for cell in project.cells] == ["a", "b"]
    assert load(f'include = [{{ python = "3.12", {name} = "b" }}]').cells[0].axes[name] == "b"


def test_check_warns_of_a_newer_setting_that_slid_under_the_axes(load, command):
    load(ONE_CELL + 'sanitizer = "thread"')
    code, output = command("check")
    assert code == 0
    assert "warning: matrices/m.toml: axes.sanitizer: is not read as the setting" in output
    [cell] = load('sanitizer = "{sanitizer}"' + ONE_CELL + 'sanitizer = "thread"').cells
    assert cell.groups[0].sanitizer == "thread"
    assert "warning" not in command("check")[1]


def test_a_path_that_a_step_may_make_is_only_a_warning(load, command):
    load('tests = "generated"' + ONE_CELL)
    assert command("check")[0] == 2
    load('tests = "generated"\nsetup = [{ run = "make" }]' + ONE_CELL)
    code, output = command("check")
    assert (code, "warning: matrices/m.toml: tests: generated" in output) == (0, True)


def test_wheels_that_a_job_downloads_need_not_be_here(load, command):
    load('indexes = "dist"\nci.download = { pattern = "wheels", path = "dist" }' + ONE_CELL)
    assert command("check")[0] == 0
    load('indexes = "dist"\nci.download = { pattern = "wheels", path = "other" }' + ONE_CELL)
    assert command("check")[0] == 2


def test_check_says_when_steps_split_a_batch(load, command):
    suites = ONE_CELL + 'suite = ["a", "b"]'
    load('ci = { batch = "suite", before = "prepare {suite}" }' + suites)
    assert "m-py3.14t-a and m-py3.14t-b get separate jobs" in command("check")[1]
    load('ci = { batch = "suite", before = "prepare {python}" }' + suites)
    assert "warning" not in command("check")[1]


def test_steps_append_take_placeholders_and_are_shown(load, command):
    base = """
        threads = 8
        setup = [{ run = ["make", "{python}"], inputs = "*.pyx" }]
        ci = { before = "echo one", download = { pattern = "wheels-{python}", path = "dist" } }
    """
    own = """
        extends = "_base.toml"
        groups.smoke = { command = ["bench", "{python}"], retries = 1 }
        [[overrides]]
        when.python = "3.14t"
        setup = { run = "generate", cwd = "sub" }
        ci.before = [{ uses = "./setup", with.python = "{python}" }]
        ci.download = [{ pattern = "more" }]
    """
    [cell] = load(own + ONE_CELL, _base=base).cells
    assert [step.run for step in cell.setup] == [("make", "3.14t"), ("generate",)]
    assert cell.ci.before == ({"run": "echo one"}, {"uses": "./setup", "with": {"python": "3.14t"}})
    assert [one["pattern"] for one in cell.ci.download] == ["wheels-3.14t", "more"]
    assert (cell.group("smoke").threads, cell.group("parallel").threads) == (1, 8)
    lines = command("show", cell.id)[1].splitlines()
    for key in ("setup", "ci.before", "ci.download"):
        [line] = [line for line in lines if line.startswith(f"{key} = ")]
        assert line.endswith("# matrices/_base.toml, matrices/m.toml overrides[1]")
    assert any(line.startswith('command = ["bench", "3.14t"]') for line in lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('groups.a = { command = "x", paths = "t" }', "`paths` can give it no tests"),
        (
            'groups.a.uses = "gpu"\noverrides = [{ when = {}, groups.a.command = "x" }]',
            "`uses` can give it no tests",
        ),
        ("groups.a.command = []", "groups.a.command: is empty"),
        ("groups.a.uses = []", "groups.a.uses: is empty"),
        ('groups.a.command = "make tests"', "write a list of words"),
        ('groups.a = { command = "x", threads = 4 }', "groups.a.threads: has no effect"),
        ('groups.a = { paths = "x", junit = "x" }', "has `junit` but no `command`"),
        ('groups.a = { paths = "x", env.A = "{out}" }', "groups.a.env.A: {out} is a command's"),
        ('pytest-args = "{out}"', "pytest-args: {out} is a command's"),
        ('command = "x"', r"move it under \[groups.NAME\]"),
        ('setup = [{ cwd = "x" }]', r"setup\[1\]: add the key 'run'"),
        ("setup = [{ run = [] }]", r"setup\[1\].run: is empty"),
        ('[[setup]]\nrun = "x"\ngpus = 1', r"setup\[1\].gpus: belongs at the top"),
        ("tests = false", "add a group with a `command`"),
        ("rows = []", "rows: is empty"),
        ('rows = [{ deps = "x" }]', "a row holds only axis values"),
        ('ci.download = [{ path = "dist" }]', "add the key 'pattern'"),
        ("ci.before = [{}]", "either `run` or `uses`"),
        ("ci.before = [7]", "expected a shell line"),
        ('ci.before = [{ run = "x", with.a = 1 }]', "are for `uses`"),
        ('ci.before = [{ uses = "${{ x }}" }]', "expected an action"),
        ('ci.before = ["cd {root}"]', "ci.before.run: {root} has no value before a job starts"),
        ('ci.before = ["echo {pyton}"]', "unknown placeholder"),
        ('vars.m = "a b"\ngroups.a.markers = "{m}"', "`and` or `or` should come before 'b'"),
    ],
)
def test_errors_name_the_key_and_the_fix(load, text, message):
    with pytest.raises(UsageError, match=f"^matrices/m.toml: .*{message}"):
        load(text + ONE_CELL)


def test_a_cell_without_tests_has_only_its_commands(load):
    groups = 'groups = { ipc.paths = "ipc", unit.command = ["python", "-m", "unittest"] }'
    [cell] = load(f"tests = false\n{groups}{ONE_CELL}").cells
    assert (cell.group_names, cell.tests) == (["unit"], ())


def test_a_var_may_be_named_cell_or_out_and_files_outside_out_are_written_in_turn(load):
    group = 'groups.a = { command = ["{cell}", "{out}"], junit = "{out}/a.xml" }'
    [usual] = load(group + ONE_CELL).cells
    assert (usual.group("a").command, usual.group("a").exclusive) == ((usual.id, "{out}"), False)
    [own] = load(f'vars = {{ cell = "c", out = "o" }}\n{group}{ONE_CELL}').cells
    assert (own.group("a").command, own.group("a").exclusive) == (("c", "o"), True)


def test_rows_need_python_a_place_at_the_top_and_a_limit(load):
    with pytest.raises(UsageError, match=r"rows\[1\]: add the key 'python'"):
        load('rows = [{ gpu = "t4" }]')
    with pytest.raises(UsageError, match=r"axes\.rows: belongs at the top"):
        load(ONE_CELL + 'rows = [{ gpu = "t4" }]')
    with pytest.raises(UsageError, match="10,002 cells"):
        load(f"rows = [{{ a = 1 }}, {{ a = 2 }}]{ONE_CELL}b = {list(range(5001))}")


@posix_only
def test_a_value_in_a_shell_line_stays_text_inside_any_quotes(load):
    odd = 'it\'s "$HOME" `id` $(id) {a}} \\\n*'
    places = ["{v}", '"{v}"', "'{v}'", '"$(printf %s {v})"', '"$(printf %s "{v}")"']
    line = "# don't\nprintf '%s\\0' " + " ".join(places) + " \\'{v} ${A:-${B}} '${{{{ b }} {{v}}'"
    text = f'ci.before = {json.dumps(line)}\naxes = {{ python = "3.14", v = {json.dumps(odd)} }}'
    [step] = load(text).cells[0].ci.before
    output = subprocess.check_output(["/bin/sh", "-c", step["run"]], env={"B": "b"}, text=True)
    assert output.split("\0") == [*[odd] * len(places), f"'{odd}", "b", "${{ b }} {v}", ""]


@given(st.text("{}a:$", max_size=10))
@example("{a}}")
def test_escaped_text_comes_out_as_it_went_in(text):
    filled = placeholders.fill(placeholders.escaped(text), {})
    assert placeholders.finish(filled, "/root", {}) == text


WORDS = ["a", "a.b-c", "and", "or", "not", "(", ")", "=", ",", "1", "-1", "'x y'", '"', "True"]
WORDS += ["if", "k", " ", " ", "\n", "!", "'\\'", "a(k=", "k=1", "{"]


@settings(max_examples=400, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=7).map("".join).filter(str.strip))
@example("a(k=1, j='x)') and not (b or c[0]/d)")
@example("a(k=1, k=2)")
@example("a(1)")
@example("a()")
@example("a(k=x)")
@example("a, b")
@example("a == b")
@example("'a'")
@example("a\nor b")
@example("a\tor b")
def test_markers_are_judged_as_pytest_judges_them(text):
    try:
        Expression.compile(text)
    except SyntaxError:
        assert mistake_in(text)
    else:
        assert mistake_in(text) is None


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        ('paths = "t/test_a.py"', 'paths = "./t/test_a.py"', "error"),
        ('paths = "t/"', 'paths = ["t/sub", "t/*.py::test_x"]', "error"),
        ('paths = "t/**/test_*.py"', 'paths = "t/*/test_[bc].py"', "error"),
        ('paths = "t/test_a.py::TestA"', 'paths = "t/test_a.py::TestA::test_*"', "error"),
        ('markers = "a or b and c"', 'markers = "c and (b or a)"', "error"),
        ('uses = ["db", "net"]', 'uses = "db"', "error"),
        ('paths = "."', 'markers = "slow"', "error"),
        ('paths = "t"', "env.EXACT = 1", "error"),
        ('markers = "a or not a"', 'uses = "db"', "error"),
        ('paths = "t/sub/test_*.py"', 'paths = "t/sub"', "warning"),
        ('paths = "t/sub"', 'paths = "t"', "ok"),
        ('paths = "t/*/test_*.py"', 'paths = "t/**/test_*.py"', "ok"),
        ('paths = "t/test_a.py::test_?"', 'paths = "t/test_a.py::test_*"', "ok"),
        ('paths = "t/test_a.py::test_x"', 'paths = "t/test_a.py"', "ok"),
        ('paths = "t/sub"', 'paths = "t/sub", markers = "slow"', "ok"),
        ('markers = "a and b"', 'markers = "a"', "ok"),
        ('markers = "gpu(n=1)"', 'markers = "gpu(n=2)"', "ok"),
        ('command = ["true"]', 'paths = "t"', "ok"),
    ],
)
def test_check_finds_a_group_that_can_get_no_test(load, command, tmp_path, first, second, verdict):
    (tmp_path / "t/sub").mkdir(parents=True)
    for name in ("test_a", "sub/test_b", "sub/conftest"):
        (tmp_path / f"t/{name}.py").touch()
    load(f'tests = "t"\ngroups.first = {{ {first} }}\ngroups.second = {{ {second} }}{ONE_CELL}')
    code, output = command("check")
    assert (code, output.partition(":")[0]) == (2 if verdict == "error" else 0, verdict)
    assert ("groups.second: can get no test" in output and "axis" in output) == (verdict != "ok")


def test_a_group_may_give_way_to_one_of_another_file_or_in_some_cells(load, command):
    base = 'groups.old.markers = "slow"\n[axes]\npython = ["3.14", "3.14t"]'
    load('extends = "_base.toml"\ngroups.new.markers = "slow"', _base=base)
    code, output = command("check")
    assert (code, "warning: matrices/_base.toml: groups.old: can get" in output) == (0, True)
    load(f'{base}\n[[overrides]]\nwhen.python = "3.14t"\ngroups.new.markers = "slow"')
    assert command("check") == (0, "ok: 2 cells in m\n")
