"""No value from `{env:NAME}` reaches a run's folder, and paths stay readable."""

import json
import sys

from harness import wait_for

SECRET = "hunter2-of-the-run"


def stored(folder):
    return "".join(path.read_text("utf-8") for path in folder.rglob("*") if path.is_file())


def test_a_secret_is_masked_whichever_way_it_comes(project):
    project.matrix(
        """
        env.TOKEN = "{env:SOURCE}"
        env.HOME_OF_CUDA = "{env:FOLDER}"
        pytest-args = "-s"
        threads = 1
        setup = [{ run = ["python", "-c", "import os; print('set up', os.environ['TOKEN'])"] }]
        groups.smoke.command = ["python", "-c", "import os; exit(os.environ['TOKEN'])"]
        ci.container = { image = "an/image", env.HANDED_ON = "{env:HANDED_ON}" }
        """
    )
    project.write(
        "test_a.py",
        """
        import os, subprocess, sys, warnings, pytest
        TOKEN = os.environ["TOKEN"]
        def test_fails():
            print(TOKEN)
            raise OSError(TOKEN, os.environ["HOME_OF_CUDA"])
        def test_subtest(subtests):
            with subtests.test(TOKEN, token=TOKEN):
                assert False
        def test_warns(record_property):
            record_property("token", TOKEN)
            warnings.warn(TOKEN)
            pytest.skip(TOKEN)
        def test_leaves_a_process():
            subprocess.Popen([sys.executable, "-Sc", "import time; time.sleep(99)", TOKEN])
        def test_crashes():
            print(TOKEN, flush=True)
            os._exit(1)
        """,
    )
    env = {"SOURCE": SECRET, "FOLDER": str(project.root), "UNRELATED": "swordfish"}
    result = project.run(env={**env, "HANDED_ON": "raise OSError"}).expect(1)
    assert "raise OSError" in result.tests["test_fails"]["details"]
    everything = stored(result.out) + result.stdout + result.stderr
    assert (SECRET in everything, "swordfish" in everything) == (False, False)
    for name in ("test_fails", "test_subtest", "test_warns", "test_crashes", "smoke"):
        assert "{env:SOURCE}" in json.dumps(result.tests[name]), name
    assert "{env:SOURCE}" in result.cell["setup"][0]["output"]
    assert str(project.root) in result.tests["test_fails"]["message"]
    assert "export SOURCE" in project.reporting("repro", result.out).expect(2).stderr


def test_the_logs_of_a_killed_run_hold_no_secret(project, tmp_path):
    project.matrix('env.TOKEN = "{env:SOURCE}"\npytest-args = "-s"\nthreads = 1')
    project.write(
        "test_a.py",
        """
        import os, pathlib, time
        def test_hangs():
            print("token", os.environ["TOKEN"], flush=True)
            pathlib.Path("printed").touch()
            time.sleep(99)
        """,
    )
    private = tmp_path / "private"
    private.mkdir()
    temporary = {"TEMP" if sys.platform == "win32" else "TMPDIR": str(private)}
    process, out = project.start(env={"SOURCE": SECRET, **temporary})
    wait_for((project.root / "printed").exists)
    assert SECRET not in stored(out)
    process.kill()
    project.finish(process, out)
    wait_for(lambda: not any(private.glob("orchestrator-*")))
    assert "token {env:SOURCE}" in stored(out)
    assert SECRET not in stored(out)
