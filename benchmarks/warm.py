"""one test in a cell that is already built"""

import shutil

from benchmarks.bench import NOX, NOXFILE, ORCHESTRATOR, fastest, show_all, show_ratio

FIRST = "orchestrator run, a first command"
PEERS = ("hatch run", "nox -r", "tox-uv")


def measure(bench):
    bench.small_tests("tests", 1, each=1)
    bench.matrix("threads = 1")
    bench.write("noxfile.py", NOXFILE)
    bench.write(
        "peer.py",
        """
        import nox

        @nox.session(venv_backend="uv")
        def tests(session):
            session.install("pytest")
            session.run("pytest")

        @nox.session(python=False)
        def nothing(session):
            pass
        """,
    )
    bench.write("tox.ini", "[testenv:t]\nskip_install = true\ndeps = pytest\ncommands = pytest\n")
    bench.write(
        "hatch.toml",
        """
        [envs.default]
        detached = true
        installer = "uv"
        path = ".hatch"
        dependencies = ["pytest"]
        """,
    )
    peers = bench.install("peers", "hatch", "tox-uv")

    def forget_earlier_runs(name):
        if name == FIRST:
            for folder in ("history", "runs"):
                shutil.rmtree(bench.root / ".orchestrator" / folder)

    seconds = bench.race(
        {
            "bare pytest": [bench.install("bare", "pytest") / "pytest"],
            "orchestrator run": [ORCHESTRATOR, "run", "m"],
            FIRST: [ORCHESTRATOR, "run", "m"],
            "nox -s": [NOX, "-s", "m"],
            "nox's own start": [NOX, "-f", "peer.py", "-s", "nothing"],
            "hatch run": [peers / "hatch", "run", "pytest"],
            "nox -r": [NOX, "-f", "peer.py", "-r", "-s", "tests"],
            "tox-uv": [peers / "tox", "-e", "t"],
        },
        rounds=21,
        before=forget_earlier_runs,
    )
    show_all(seconds, "bare pytest")
    net = [a - b for a, b in zip(seconds["nox -s"], seconds["nox's own start"], strict=True)]
    show_ratio("nox -s less nox's own start", net, "bare pytest", seconds["bare pytest"])
    best = fastest(seconds, PEERS)
    for name in ("orchestrator run", FIRST, "nox -s"):
        show_ratio(name, seconds[name], f"{best}, the fastest peer", seconds[best])
