"""Run generated pipelines on act and gitlab-ci-local. ci/install-engines.sh installs them."""

import json
import os
import shutil
import sys
import textwrap

import pytest
import yaml
from harness import REPOSITORY

from orchestrator.environments.uv.tools import uv_path

SEARCH_PATH = os.pathsep.join(
    [
        os.path.dirname(uv_path()),
        str(REPOSITORY / ".nox/engines/bin"),
        os.environ["PATH"],
        "/usr/sbin",
    ]
)


def require(*programs):
    missing = [name for name in programs if not shutil.which(name, path=SEARCH_PATH)]
    if sys.platform != "linux":
        pytest.skip("the engines run on Linux")
    if missing:
        outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        outcome(f"needs {', '.join(missing)}; run ci/install-engines.sh")


def merged_cells(folder):
    record = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    return {cell["id"]: cell for cell in record["cells"]}


# The real actions need GitHub's servers. These have the inputs that we use, and a folder as store.
STAND_INS = {
    "astral-sh/setup-uv@v9.0.0": (
        "enable-cache cache-suffix cache-dependency-glob",
        "uv --version",
    ),
    "actions/upload-artifact@v7": (
        "name path include-hidden-files",
        """
        IFS=; files=($IN_path)
        [ -e "${files[0]}" ] || exit 0
        mkdir "$ARTIFACTS/$IN_name"  # a name can be used once
        [ ! -d "$IN_path" ] || files=("$IN_path/.")
        cp -r "${files[@]}" "$ARTIFACTS/$IN_name"
        """,
    ),
    "actions/download-artifact@v8": (
        "pattern path merge-multiple",
        """
        IFS=; shopt -s nullglob; found=("$ARTIFACTS"/$IN_pattern/)
        for one in "${found[@]}"; do
          into=$IN_path
          [ "$IN_merge_multiple" = true ] || [ ${#found[@]} = 1 ] || into+=/$(basename "$one")
          mkdir -p "$into" && cp -r "$one." "$into"
        done
        """,
    ),
    "actions/cache/restore@v6": (
        "path key restore-keys",
        """
        newest=$(ls -td "$CACHES/$IN_restore_keys"* 2>/dev/null | head -1) || true
        [ -z "$newest" ] || tar -xf "$newest"
        """,
    ),
    "actions/cache/save@v6": (
        "path key",
        'tar -cf "$CACHES/$IN_key-$RANDOM" --ignore-failed-read -T - <<< "$IN_path"',
    ),
}


class Act:
    """One workflow run, with each job in a folder of its own on this machine."""

    def __init__(self, project, install):
        require("act")
        home = project.new_out()
        self.artifacts = home / "artifacts"
        self.artifacts.mkdir(parents=True)
        caches = project.root.with_name("caches")  # they outlast the run
        caches.mkdir(exist_ok=True)
        command = [
            "act",
            "push",
            "--json",
            "--concurrent-jobs=1",
            "-P",
            "ubuntu-latest=-self-hosted",
        ]
        command += ["--action-offline-mode", "--no-cache-server", "--container-daemon-socket=-"]
        command += ["--artifact-server-addr=127.0.0.1", "--cache-server-addr=127.0.0.1"]
        command += [f"--action-cache-path={home / 'cache'}", f"--env=ARTIFACTS={self.artifacts}"]
        command += [f"--var=ORCHESTRATOR_INSTALL={install}", f"--env=CACHES={caches}"]
        for action, (inputs, script) in STAND_INS.items():
            name, version = action.split("@")
            _write_action(home / name, inputs.split(), script)
            repository = "/".join(name.split("/")[:2])
            command.append(f"--local-repository={repository}@{version}={home / repository}")
        env = {"PATH": SEARCH_PATH, "ACT_DISABLE_VERSION_CHECK": "1"}
        result = project.call(*command, env=env)
        events = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
        self.log = "\n".join(event["msg"].rstrip() for event in events) + result.stderr
        # An allowed failure makes act itself exit with 1, so only the jobs' results tell.
        self.results = {
            event["job"].rpartition("/")[2].strip(): event["jobResult"]
            for event in events
            if "jobResult" in event
        }

    @property
    def cells(self):
        reports = list(self.artifacts.glob("*report-attempt1"))
        assert len(reports) == 1, self.log
        return merged_cells(reports[0])


def _write_action(folder, inputs, script):
    env = {f"IN_{name.replace('-', '_')}": f"${{{{ inputs.{name} }}}}" for name in inputs}
    step = {"shell": "bash", "working-directory": "${{ github.workspace }}", "env": env}
    runs = {"using": "composite", "steps": [{**step, "run": textwrap.dedent(script)}]}
    folder.mkdir(parents=True)
    action = {"inputs": {name: {"default": ""} for name in inputs}, "runs": runs}
    (folder / "action.yml").write_text(yaml.safe_dump(action))


class GitLabLocal:
    """One run of a child pipeline, with each job in a folder of its own on this machine.

    The engine has no containers here, and ignores what a job needs from another pipeline. So the
    images are taken out, and the parent's jobs run as an earlier stage of the child.
    """

    def __init__(self, project, child, install, parent_jobs=None, folder=""):
        require("gitlab-ci-local", "rsync")
        pipeline = yaml.safe_load(child)
        pipeline["stages"].insert(0, "build")
        for job in filter(lambda one: "script" in one, pipeline.values()):
            job.pop("image", None)
            for need in job.get("needs", [])[1:]:
                assert need.pop("pipeline") == "$PARENT_PIPELINE_ID"
        for name, job in (parent_jobs or {}).items():
            pipeline[name] = {**job, "inherit": {"default": False, "variables": False}}
        project.write("flat.yml", yaml.safe_dump(pipeline))
        # A project's variables outrank the file's. This one spares each job a cold cache.
        cache = project.call(uv_path(), "cache", "dir").expect(0).stdout.strip()
        command = ["gitlab-ci-local", "--file=flat.yml", "--shell-isolation", "--concurrency=1"]
        command += ["--no-artifacts-to-source", f"--home={project.new_out()}"]
        command += [
            f"--variable=UV_CACHE_DIR={cache}",
            f"--variable=ORCHESTRATOR_INSTALL={install}",
        ]
        result = project.call(*command, env={"PATH": SEARCH_PATH, "NO_COLOR": "1"})
        self.code, self.log = result.code, result.stdout + result.stderr
        self.artifacts = project.root / ".gitlab-ci-local/artifacts"
        self._merged = self.artifacts / "merge" / folder / ".orchestrator/ci/merged"

    @property
    def cells(self):
        assert self._merged.exists(), self.log
        return merged_cells(self._merged)
