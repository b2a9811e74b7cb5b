#!/usr/bin/env bash
# Install the engines that tests/integration/ runs the generated pipelines on: act, gitlab-ci-local
# and Slurm, and pixi and micromamba beside them. It needs Debian or Ubuntu, and the .venv that ci/bootstrap.py makes.
set -euo pipefail
cd "$(dirname "$0")/.."
engines=$PWD/.nox/engines # the tests look in its bin/

if ! command -v slurmctld slurmd sbatch munged rsync | [ "$(wc -l)" = 5 ]; then
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge rsync >/dev/null
fi

from_conda_forge() { # SPEC PROGRAM
  [ -x "$engines/$2/bin/$2" ] || .venv/bin/python orchestrator/environments/uv/conda_forge.py "$1" "$engines/$2"
}

mkdir -p "$engines/bin"
from_conda_forge "act >=0.2.87,<0.3" act
ln -sf ../act/bin/act "$engines/bin/act"

for program in pixi micromamba; do
  from_conda_forge $program $program
  ln -sf ../$program/bin/$program "$engines/bin/$program"
done

from_conda_forge "nodejs 24.*" node
ln -sf ../node/bin/node "$engines/bin/node"
if [ ! -x "$engines/bin/gitlab-ci-local" ]; then
  PATH=$engines/node/bin:$PATH npm install --silent --global --prefix "$engines" gitlab-ci-local@4.75
fi
