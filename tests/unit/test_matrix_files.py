import itertools
import json
import textwrap

import jsonschema
import pytest
from harness import REPOSITORY
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.cli.main import main
from orchestrator.errors import UsageError
from orchestrator.matrix.files import read_toml
from orchestrator.matrix.keys import json_schema
from orchestrator.matrix.model import bind
from orchestrator.matrix.project import load_project
from orchestrator.matrix.selection import select

AXES = '\n[axes]\npython = ["3.14", "3.14t"]\ncuda = ["12", "13.0.2"]\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **others):
        (tmp_path / "matrices").mkdir(exist_ok=True)
        for name, content in {"m": text, **others}.items():
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            (tmp_path / f"matrices/{name}.toml").write_bytes(data)
        return load_project(tmp_path)

    return load


def ids(project):
    return [cell.id for cell in project.cells]


def test_ids_follow_the_design(load):
    project = load("""
        exclude = [{ cuda = "13", python = "3.14" }, { nodes = 2, blas = "m*" }]
        include = [{ python = "3.12" }, { python = "3.12", cuda = 12, id = "old" }]
        [axes]
        nodes = [2]
        cuda = ["13.0.2"]
        blas = ["mkl", "open"]
        python = ["3.14", "3.14t"]
        arch = "amd64"
    """)
    assert ids(project) == ["m-py3.14t-cu13.0.2-nodes2-open-x86_64", "m-py3.12", "m-old"]


def test_layers_merge_append_and_replace(load):
    base = """
        deps = ["a"]
        tests = ["old"]
        env = { A = "1", B = "1" }
        groups.ipc = { paths = "ipc", threads = 1 }
        groups.rest = {}
        groups.slow = { markers = "slow" }
        overrides = [{ when = { cuda = 13 }, deps = "c", groups.slow.timeout = 9 }]
    """
    own = """
        extends = "_base.toml"
        deps = ["b"]
        tests = ["new"]
        env.B = "2"
        retries = 2
        groups.slow.env.C = "3"
        groups.mine.paths = "mine"
        include = [{ python = "3.14t", cuda = "13.0", env = { A = "row" } }]
    """
    [cell] = load(own, _base=base).cells
    assert (cell.install.deps, cell.tests) == (("a", "b", "c"), ("new",))
    assert cell.group_names == ["mine", "ipc", "slow", "rest"]
    slow = cell.group("slow")
    assert (slow.timeout, slow.retries, slow.threads, slow.workers) == (9, 2, 4, 1)
    assert slow.env == {"A": "row", "B": "2", "C": "3"}
    assert cell.group("rest").workers is None


def test_placeholders(load, tmp_path):
    [cell] = load("""
        gpus = "{count}"
        vars = { count = 2, tag = "cu{cuda_major}{cuda_minor}" }
        pytest-args = ["{tag}", "{{tag}}", "{{root}", "a{2}", '{"a": {"b": 1}}', "{root}/{env:X}"]
        include = [{ python = "3.14", cuda = "13.0" }]
    """).cells
    bound = bind(cell, tmp_path, {"X": "secret"})
    filled = (
        "cu130",
        "{tag}",
        "{root}",
        "a{2}",
        '{"a": {"b": 1}}',
        f"{tmp_path.as_posix()}/secret",
    )
    assert (bound.pytest_args, bound.groups[0].gpus) == (filled, 2)
    assert "secret" not in json.dumps(bound.settings)
    with pytest.raises(UsageError, match=r"matrices/m.toml: pytest-args: .*export X"):
        bind(cell, tmp_path, {})


CLEAN = """pytest-args = ["-x"]
description = "café"
missing-gpu = "skip"
tests = ["tests/gpu"]
[axes]
python = ["3.10", "3.14t"]
cuda = ["13"]
"""


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace('"3.10"', "3.10").replace('["13"]', "13"),
        CLEAN.replace("3.14t", "3.14T"),
        CLEAN.replace('["-x"]', '"-x"'),
        CLEAN.replace("pytest-args", "pytest_args").replace("missing-gpu", "missing_gpu"),
        CLEAN.replace('"tests/gpu"', r"'tests\gpu'"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-be", "bare", "T", "string", "underscore", "backslash"],
)
def test_files_as_people_save_them(load, saved):
    def meaning(project):
        return [(cell.id, cell.settings) for cell in project.cells], project.matrices[0].description

    assert meaning(load(saved)) == meaning(load(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depz = []" + AXES, "depz: unknown key; did you mean 'deps'"),
        ("groups.a.thread = 1" + AXES, "groups.a.thread: unknown key; did you mean 'threads'"),
        (AXES + 'deps = ["x"]', "axes.deps: belongs at the top"),
        (AXES + "threads = 2", "axes.threads: belongs at the top"),
        (AXES + '[groups.a]\ndeps = "x"', "groups.a.deps: belongs at the top"),
        (AXES + 'paths = ["x"]', "axes.paths: selects a group's tests"),
        (AXES + "[env]\ngpus = 1", "env.gpus: belongs at the top"),
        (AXES + "[vars]\ngpus = 1", "vars.gpus: belongs at the top"),
        ('[[include]]\npython = "3.14"\ngpus = 1', "gpus: is a setting"),
        ("groups.a.paths = []" + AXES, "groups.a.paths: is empty"),
        ('overrides = [{ when.cuda = "cu13" }]' + AXES, "when.cuda: 'cu13' is not a CUDA"),
        ("overrides = [{ when = {}, groups.icp.threads = 1 }]" + AXES, "is not a group yet"),
        ('xfail = [{ error = "e", reason = "r", machine.os = "linx" }]' + AXES, "'linux'"),
        ('python = "3.14"', "python: is an axis"),
        ('extends = "m.toml"' + AXES, "extends: a cycle, m.toml -> m.toml"),
        ('extends = "_none.toml"' + AXES, "extends: no file"),
        ('[axes]\npython = ["3.14t", "3.14T"]', "axes.python: duplicate value '3.14t'"),
        ('[axes]\npython = ["3.12t"]', "free-threaded builds start with 3.13t"),
        ("[axes]\npython = []", "axes.python: is empty"),
        ("[axes]\npython = [3.14t]", "in quotes"),
        ('exclude = [{ cdua = "12" }]' + AXES, r"exclude\[1\]: unknown axis 'cdua'; .*'cuda'"),
        ('exclude = [{ python = "*" }]' + AXES, "drops every cell"),
        ('include = [{ cuda = "12" }]', r"include\[1\]: add the key 'python'"),
        ('include = [{ python = "3.14", cuda = 12 }]' + AXES, "two sessions are named"),
        ('deps = "a{cuda_majr}"' + AXES, "deps: unknown placeholder .* 'cuda_major'"),
        ('deps = "{cuda_minor}"' + AXES, "needs a cuda value with a minor version"),
        ('vars.a = "{a}"\ndeps = "{a}"' + AXES, "refers to itself"),
        ("threads = 0" + AXES, "threads: expected a whole number from 1, got 0"),
        ("timeout = nan" + AXES, "timeout: expected a number of seconds"),
        ("max-memory = 512" + AXES, "with its unit"),
        ('gil = "of"' + AXES, "gil: 'of' is not known"),
        ("groups = { a = {}, b = {} }" + AXES, "each take all the rest"),
        ('groups.a.markers = "slow and"' + AXES, "groups.a.markers: expected a pytest -m"),
        ('xfail = [{ error = "(", reason = "r" }]' + AXES, "not a regular expression"),
        ('tests = "tests\\gpu"' + AXES, "forward slashes"),
        ('tests = "a\\test"' + AXES, "forward slashes"),
        ("format = 2" + AXES, "upgrade nox-orchestrator"),
        (AXES + "".join(f"a{n} = {list(range(99))}\n" for n in range(9)), "limit of 10,000"),
        (AXES + "#" * 2**20, "larger than 1 MiB"),
        (b'description = "caf\xe9"', "save the file as UTF-8"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_errors_name_the_file_the_key_and_the_fix(load, text, message):
    with pytest.raises(UsageError, match=f"(?s)^matrices/m.toml: .*{message}"):
        load(text)


def test_show_gives_a_share_as_a_matrix_takes_it(load, monkeypatch, capsys):
    monkeypatch.chdir(load('groups.parallel.min-threaded = "80%"' + AXES).root)
    assert main(["show", "m-py3.14t-cu12"]) == 0
    assert 'min-threaded = "80%"' in capsys.readouterr().out


def test_all_errors_come_at_once(load):
    with pytest.raises(UsageError) as caught:
        load('depz = 1\nthreads = "x"\nenv.A = "{nope}"' + AXES, other="gil = 1" + AXES)
    assert len(caught.value.messages) == 4


def test_selection_runs_nothing_twice(load):
    project = load('groups.ipc.paths = "ipc"' + AXES)

    def names(*args, **options):
        return [name for one in select(project, args, **options) for name in one.names]

    assert names("m-py3.14-cu12-ipc", "m", "m-py3.14-cu12") == ids(project)
    assert names("*t-cu12") == ["m-py3.14t-cu12"]
    assert names("*-ipc", where=["cuda=13", "python=3.14"]) == ["m-py3.14-cu13.0.2-ipc"]
    assert names("m", where=["python=*t", "cuda=12"], groups=["ipc"]) == ["m-py3.14t-cu12-ipc"]
    for bad, message in (({"where": ["cda=1"]}, "'cuda'"), ({"where": ["cuda=1"]}, "is empty")):
        with pytest.raises(UsageError, match=message):
            names(**bad)


words = st.lists(st.sampled_from("pqrs"), min_size=1, unique=True)
rewrites_its_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@rewrites_its_file
@given(
    a=words, b=words, dropped=st.lists(st.dictionaries(st.sampled_from("ab"), words, min_size=1))
)
def test_expansion_is_the_product_less_exclude_plus_include(load, a, b, dropped):
    text = "".join(
        "[[exclude]]\n" + "".join(f"{axis} = {values}\n" for axis, values in rule.items())
        for rule in dropped
    )
    project = load(f'{text}[[include]]\npython = "3.12"\n[axes]\npython = "3.14"\na = {a}\nb = {b}')
    product = [{"python": "3.14", "a": x, "b": y} for x, y in itertools.product(a, b)]
    kept = [
        axes
        for axes in product
        if not any(all(axes[axis] in values for axis, values in rule.items()) for rule in dropped)
    ]
    assert [cell.axes for cell in project.cells] == [*kept, {"python": "3.12"}]
    assert len(set(ids(project))) == len(kept) + 1


SCHEMA = json.loads(json_schema())
KEYS = [*SCHEMA["properties"], "when", "paths", "python", "cuda", "error", "reason", "id", "batch"]
KEYS += ["command", "uses", "markers", "run", "before", "download", "pattern", "with"]
scalars = st.sampled_from(["1", "0", "1.5", "true", '"a"', '""', '"{a}"', '"3.14"', "2020-01-01"])
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3).map(
            lambda table: "{" + ", ".join(f"{key} = {item}" for key, item in table.items()) + "}"
        )
    ),
)


@settings(rewrites_its_file, max_examples=500)
@given(key=st.sampled_from(KEYS), value=values)
def test_any_toml_gives_cells_or_a_message(load, key, value):
    try:
        assert load(f"{key} = {value}{'' if key == 'axes' else AXES}").cells
    except UsageError as error:
        assert all(message.startswith("matrices/m.toml") for message in error.messages)


def test_the_shipped_schema_is_the_readers_own():
    shipped = (REPOSITORY / "orchestrator/matrix/schema.json").read_text()
    assert shipped == json_schema(), "orchestrator check --schema > orchestrator/matrix/schema.json"
    jsonschema.Draft7Validator.check_schema(SCHEMA)


def test_the_schema_takes_the_shipped_matrices_and_refuses_mistakes():
    validator = jsonschema.Draft7Validator(SCHEMA)
    for path in (*REPOSITORY.glob("matrices/*.toml"), *REPOSITORY.glob("examples/*/matrices/*")):
        validator.validate(read_toml(path, path.name))
    mistakes = [{"depz": []}, {"threads": 0}, {"axes": {"deps": ["a"]}}, {"xfail": [{}]}]
    mistakes += [{"groups": {"a": {"split": "file"}}}, {"overrides": [{"when": {}, "gil": 1}]}]
    mistakes += [{"rows": []}, {"setup": [{"cwd": "a"}]}, {"ci": {"download": [{"path": "a"}]}}]
    assert [mistake for mistake in mistakes if validator.is_valid(mistake)] == []
