import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from benchmarks.bench import Bench
from orchestrator.machine.host import available_cpus

ON_ANY_MACHINE = (
    *("warm", "small_tests", "cold_cells", "edit_loop", "listing", "scale", "simulated"),
    *("teardown", "triage", "thread_clean", "races"),
)

parser = argparse.ArgumentParser("nox -s bench --")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join((*ON_ANY_MACHINE, "gpu")))
parser.add_argument("--rounds", type=int, help="in place of each benchmark's own number")
args = parser.parse_args()
if unknown := set(args.names) - {*ON_ANY_MACHINE, "gpu"}:
    parser.error(f"no benchmark is named {unknown.pop()}")

# Without bytecode files every start would be three times as slow, for all contestants alike.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
print(f"Python {platform.python_version()}, {platform.machine()}, {available_cpus()} CPUs")
for name in args.names or ON_ANY_MACHINE:
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__.strip()}", flush=True)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        module.measure(Bench(Path(folder).resolve(), args.rounds))
