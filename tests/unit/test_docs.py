import re
import shlex

import pytest
from harness import REPOSITORY

from orchestrator.cli.main import COMMANDS, command_parser, split_at_dashes
from orchestrator.matrix.keys import MATRIX_FILE, SELECTORS
from orchestrator.matrix.project import load_project
from orchestrator.runner.run import RECORDED_VARIABLES

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md")))
}
EVERYTHING = "\n".join(PAGES.values())
SHOWN = set(re.findall(r"(?m)^\$ orchestrator (.*)", EVERYTHING.replace("\\\n", " ")))


def anchors(text):
    headings = re.findall(r"^#+ (.+)", re.sub(r"(?s)```.*?```", "", text), re.MULTILINE)
    names = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return {*names, *(f"{name}-1" for name in names if names.count(name) > 1)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(PAGES[target])


@pytest.mark.parametrize(
    "example", re.findall(r"(?s)```toml\n(?!\[tool\.)(.*?)```", EVERYTHING), ids=len
)
def test_each_example_is_a_valid_matrix(tmp_path, example):
    (tmp_path / "matrices").mkdir()
    (tmp_path / "matrices/_example.toml").write_text(example, encoding="utf-8")
    has_cells = "[axes]" in example or "include" in example
    axes = '[axes]\npython = "3.14t"\ncuda = "13"' * (not has_cells)
    (tmp_path / "matrices/m.toml").write_text(f'extends = "_example.toml"\n{axes}')
    assert load_project(tmp_path).cells


@pytest.mark.parametrize("line", sorted(SHOWN))
def test_each_command_shown_takes_its_options(line):
    name, *words = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
    ours, _ = split_at_dashes(words)
    assert command_parser(name).parse_known_intermixed_args(ours)[1] == []


def test_every_key_option_and_recorded_variable_is_documented():
    options = {
        option
        for name in COMMANDS
        for option in re.findall(r"--[a-z-]+", command_parser(name).format_usage())
    }
    words = {*MATRIX_FILE.schema["properties"], *SELECTORS, *RECORDED_VARIABLES, *options}
    assert [word for word in words if not re.search(rf"[` \[]{word}\b", EVERYTHING)] == []
