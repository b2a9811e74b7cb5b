"""A misspelt event, key or value fails mypy."""

import re
import subprocess
import sys

from harness import REPOSITORY

RIGHT = """
from orchestrator.matrix.model import Group
from orchestrator.record.types import Cell
from orchestrator.runner.core.actions import Send, Signal
from orchestrator.runner.core.work import CellWork
from orchestrator.worker.link import Link
from orchestrator.protocol.messages import WorkerEvent, unreachable

def use(run: CellWork, link: Link, event: WorkerEvent, group: Group, cell: Cell) -> None:
    run.note({"e": "set", "narrowed": True})
    link.emit({"e": "retire", "reason": ""})
    Send("worker", {"do": "exit"})
    Signal("worker", "kill")
    print(event["e"] == "collected")
    print(group.split == "module")
    print(cell["verdict"] == "partial")
    print(cell["tests"][0]["outcome"] == "crashed")
"""
WORDS = ("set", "narrowed", "retire", "reason", "exit", "kill", "collected", "module")
WORDS += ("verdict", "partial", "crashed")
INCOMPLETE_MATCH = """
def hear(event: WorkerEvent) -> None:
    match event["e"]:
        case "begin" | "result":
            pass
        case _:
            unreachable(event)
"""


def test_each_misspelling_is_an_error(tmp_path):
    texts = {word: RIGHT.replace(f'"{word}"', f'"{word}x"') for word in WORDS}
    texts["match_"] = RIGHT + INCOMPLETE_MATCH
    for name, text in {**texts, "right": RIGHT}.items():
        (tmp_path / f"use_{name}.py").write_text(text)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", *tmp_path.glob("*.py")]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert set(re.findall(r"use_(\w+)\.py:\d+: error", done.stdout)) == set(texts), done
