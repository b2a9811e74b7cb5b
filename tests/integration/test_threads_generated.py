"""Generated suites that share nothing have the same outcomes with 4 per-thread copies as without.

Each seed gives one folder of tests, and one run takes many of them.
"""

import json
import random
import textwrap
from collections import Counter

import pytest
from harness import FREE_THREADED, PYTHON, REPOSITORY, exhaustive

SCOPES = ["session", "package", "module", "class", "function", "function", "function"]
IMPORTS = "import contextvars, decimal, unittest, warnings, pytest\n"
# Each is repeated to make it likelier.
SET_UPS = [*["pass"] * 14, "pytest.skip('absent')", "pytest.xfail('known')", "raise OSError"]
TEARDOWNS = [*["pass"] * 14, "raise OSError"]
ENDINGS = [
    *["pass"] * 6,
    "assert False",
    "raise KeyError",
    "pytest.skip('no')",
    "pytest.xfail('known')",
    "raise unittest.SkipTest('no')",
    "warnings.warn('careful')",
    "assert len(str(decimal.Decimal(1) / 3)) > 10",
]
MARKS = [
    "skip",
    "skipif(True, reason='no')",
    "skipif(False, reason='no')",
    "xfail",
    "xfail(strict=True)",
    "xfail(raises=KeyError)",
    "xfail(run=False)",
    "filterwarnings('error')",
    *("strict", "coarse", "unwanted"),
]
UNITTEST_MARKS = ["unittest.skip('no')", "unittest.expectedFailure", "unittest.skipIf(False, '')"]
HOOKS = [
    """
    def pytest_runtest_setup(item):
        if item.get_closest_marker("unwanted"): pytest.skip("by a hook")
    """,
    """
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(item):
        with warnings.catch_warnings(), decimal.localcontext() as context:
            if item.get_closest_marker("strict"): warnings.simplefilter("error")
            if item.get_closest_marker("coarse"): context.prec = 3
            return (yield)
    """,
    """
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(item, call):
        report = yield
        if call.when == "call" and report.passed and getattr(item, "soft", None):
            report.outcome, report.longrepr = "failed", "softly"
        return report
    """,
    """
    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(pyfuncitem):
        return (yield)
    """,
]


def block(header, lines, decorators=()):
    body = textwrap.indent("\n".join(lines), "    ")
    return "\n".join([*(f"@{decorator}" for decorator in decorators), f"{header}:", body])


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.scopes = {}  # of each fixture
        self.plain = []  # fixtures with no parameters behind them, which can be asked for by name

    def some(self, choices, chance):
        return [choice for choice in choices if self.random.random() < chance]

    def marks(self):
        return [f"pytest.mark.{mark}" for mark in self.some(MARKS, 0.04)]

    def fixture(self, name):
        scope = self.random.choice(SCOPES)
        wider = [n for n, s in self.scopes.items() if SCOPES.index(s) <= SCOPES.index(scope)]
        needs, options = self.some(wider, 0.25), [f"scope={scope!r}"]
        if self.random.random() < 0.12:
            options.append("params=[1, 2]")
        elif set(needs) <= set(self.plain):
            self.plain.append(name)
            options += self.some(["autouse=True"], 0.1)
        self.scopes[name] = scope
        # The teardown of a wider one fails whichever test is last, and that depends on the order.
        end = self.random.choice(TEARDOWNS) if scope == "function" else "pass"
        lines = [self.random.choice(SET_UPS), "yield []", end]
        header = f"def {name}({', '.join(['request', *needs])})"
        return block(header, lines, [f"pytest.fixture({', '.join(options)})"])

    def use(self, name, value):
        is_own = self.scopes[name] == "function"
        return f"{value}.append(1); assert {value} == [1]" if is_own else f"assert {value} == []"

    def test(self, name, first=(), lines=()):
        names, marks = self.some(self.scopes, 0.2), self.marks()
        lines = [*lines, *(self.use(name, name) for name in names)]
        for late in self.some([name for name in self.plain if name not in names], 0.08):
            lines.append(self.use(late, f"request.getfixturevalue({late!r})"))
        for argument, values, line in self.some(
            [
                ("stack", "[[1], [2]]", "assert stack.pop() == 1"),
                ("flag", "[0, pytest.param(1, marks=pytest.mark.xfail)]", "assert not flag"),
                ("raises", "[pytest.raises(OSError)], ids=['e']", "with raises: raise OSError"),
            ],
            0.12,
        ):
            names.append(argument)
            marks.append(f"pytest.mark.parametrize({argument!r}, {values})")
            lines.append(line)
        lines += self.some(["request.node.soft = True", "(tmp_path / 'x').mkdir()"], 0.1)
        header = f"def {name}({', '.join([*first, 'request', 'tmp_path', *names])})"
        return block(header, [*lines, self.random.choice(ENDINGS)], marks)

    def plain_class(self, name):
        set_up = block("def setup_method(self)", ["self.jobs = [1]", self.random.choice(SET_UPS)])
        tests = [self.test(f"test_{n}", ["self"], ["self.jobs.pop()"]) for n in range(2)]
        return block(f"class {name}", [set_up, *tests], self.marks())

    def test_case(self, name):
        choose = self.random.choice
        members = [
            block("def setUpClass(cls)", [choose(SET_UPS)], ["classmethod"]),
            block("def setUp(self)", ["self.jobs = [1]", choose([*SET_UPS, "self.skipTest('')"])]),
            block("def tearDown(self)", [choose(TEARDOWNS)]),
        ]
        for number in range(3):
            marks = [*self.marks(), *self.some(UNITTEST_MARKS, 0.15)]
            lines = ["self.jobs.pop()", choose(ENDINGS)]
            members.append(block(f"def test_{number}(self)", lines, marks))
        return block(f"class {name}(unittest.TestCase)", members, self.some(UNITTEST_MARKS, 0.15))

    def files(self):
        conftest = [self.fixture(f"shared_{n}") for n in range(3)]
        conftest += map(textwrap.dedent, self.some(HOOKS, 0.6))
        module = [self.fixture(f"local_{n}") for n in range(3)]
        module += [self.test(f"test_{n}") for n in range(4)]
        module += [self.plain_class("TestPlain"), self.test_case("TestCase")]
        texts = {"__init__.py": [], "conftest.py": conftest, "test_it.py": module}
        return {name: "\n".join([IMPORTS, *parts]) for name, parts in texts.items()}


@pytest.mark.parametrize(
    ("python", "version", "iterations", "seeds"),
    [
        (FREE_THREADED, "9", 1, range(20)),
        (PYTHON, "8.4", 2, [*range(40, 53), 268, 321]),
        exhaustive(FREE_THREADED, "8.4", 2, range(200, 280)),
        exhaustive(PYTHON, "9", 1, range(300, 380)),
        exhaustive(FREE_THREADED, "9", 1, range(20, 40)),
    ],
)
def test_the_outcomes_are_those_of_plain_pytest(project, python, version, iterations, seeds):
    for seed in seeds:
        for name, text in Generator(seed).files().items():
            project.write(f"seed_{seed}/{name}", text)
    project.write(
        "pytest.ini", "[pytest]\naddopts = --tb=line\nmarkers =\n strict\n coarse\n unwanted"
    )
    settings = f'deps = ["pytest=={version}.*", "pytest-asyncio"]\niterations = {iterations}'
    project.matrix(
        f'{settings}\nthreads = 4\nfixtures = "per-thread"\nafter-failure = "continue"', python
    )
    found = project.root.with_name("plain.json")
    plainly = ["pytest", "-p", "plain_outcomes", f"--outcomes-file={found}"]
    path = {"PYTHONPATH": str(REPOSITORY / "tests/corpus")}
    project.cli("exec", f"m-py{python}", "--", *plainly, env=path).expect(1)
    plain = json.loads(found.read_text(encoding="utf-8"))["outcomes"]
    counts = Counter(plain.values())
    assert len(counts) == 6 and counts["passed"] > len(seeds), counts

    result = project.run("-j1").expect(1)
    tests = result.cell["tests"]
    assert {test["id"]: test["outcome"] for test in tests} == plain
    assert result.problems == ""
    assert {test["threads"] for test in tests if test["outcome"] == "passed"} == {4}
    print(f"{len(tests)} tests: {dict(counts)}")
