set -euo pipefail

fail() {
  echo "error: $2" >&2
  exit "$1"
}

usage='[--wait] [--out DIR] [-- SBATCH_OPTION...]'
waits=false out=''
while [ $# -gt 0 ]; do
  case $1 in
    --wait) waits=true ;;
    --out) [ -n "${2-}" ] || fail 2 '--out needs a folder'; out=$2; shift ;;
    -h | --help) echo "usage: $0 $usage"; exit 0 ;;
    --) shift; break ;;
    *) fail 2 "unknown option $1; this script takes $usage" ;;
  esac
  shift
done
site_options=("$@")

# The merge gets the site's options, less those that ask for GPUs.
merge_options=()
while [ $# -gt 0 ]; do
  case $1 in
    --exclusive | --exclusive=* | -G?*) ;;
    -G | --gpu* | --gres* | --tres-* | --*-per-gpu*) [[ $1 == *=* || $# == 1 ]] || shift ;;
    *) merge_options+=("$1") ;;
  esac
  shift
done
case $out in /* | '') ;; *) out=$PWD/$out ;; esac

command -v sbatch >/dev/null || fail 3 'sbatch is not on PATH; run this on a login node'
until compgen -G 'matrices/*.toml' >/dev/null; do
  [ "$PWD" != / ] || fail 2 'no matrices/NAME.toml here or above; run this inside the project'
  cd ..
done

commit=''
! @NEEDS_COMMIT@ || commit=$(git rev-parse HEAD) || fail 2 '{commit} needs a git checkout'

mkdir -p .orchestrator/slurm
[ -e .orchestrator/.gitignore ] || echo '*' >.orchestrator/.gitignore
# The merge takes every record that it finds, so the folder must hold none of an earlier run.
[ -n "$out" ] || out=$PWD/.orchestrator/slurm/$(date +%Y%m%d-%H%M%S)-$$
mkdir -p "$out"
[ -z "$(ls -A "$out")" ] || fail 2 "--out $out: is not empty; name a new folder"
mkdir "$out/jobs" "$out/logs" "$out/records" "$out/copies"
touch "$out/.slurm-run" # a job that copies the project leaves out folders with this mark
# Shards must split their modules alike, so they get a copy that no other run's merge can change.
@ENSURE_TIMINGS@cp @TIMINGS@ "$out/timings.json"

# Nodes may have no network, so they run the copy that is here.
if [ -n "$requirement" ]; then
  UV_TOOL_DIR=$out/tool UV_TOOL_BIN_DIR=$out/bin @UV_INSTALL@ "$requirement" ||
    fail 3 'could not install nox-orchestrator'
  program=$out/bin/orchestrator
else
  program=$(command -v orchestrator) || fail 3 'orchestrator is not on PATH; activate its environment'
fi
case $program in /*) ;; *) program=$PWD/$program ;; esac

# queue NAME OPTION...: submit jobs/NAME.sh, and print its id.
queue() {
  local name=$1
  shift
  sbatch --parsable --nodes=1 --chdir="$PWD" --output="${out//%/%%}/logs/$name.log" "$@" \
    "$out/jobs/$name.sh" "$program" "$out" </dev/null | cut -d';' -f1
}

job_ids=()
cancel_jobs() {
  [ ${#job_ids[@]} = 0 ] || scancel --quiet "${job_ids[@]}" || true
}
trap 'cancel_jobs; exit 130' INT TERM HUP

# submit NAME OPTION...: the job's script comes on standard input.
# A job is never requeued, because a second start would replace the first one's results.
submit() {
  local name=$1 id
  shift
  sed "s/@COMMIT@/$commit/g" >"$out/jobs/$name.sh"
  id=$(queue "$name" --no-requeue --kill-on-invalid-dep=yes "$@" ${site_options[@]+"${site_options[@]}"}) ||
    { cancel_jobs; fail 3 "Slurm refused $name, so the jobs before it were cancelled"; }
  job_ids+=("$id")
  echo "$id $name"
}

@JOBS@

unset "${!SBATCH_GPU@}" "${!SBATCH_GRES@}" "${!SBATCH_TRES_@}" SBATCH_{CPUS,MEM}_PER_GPU SBATCH_EXCLUSIVE
merge_options+=(@MERGE_OPTIONS@)
merge_options+=("--dependency=afterany$(printf ':%s' "${job_ids[@]}")")
if ! $waits; then
  id=$(queue merge "${merge_options[@]}") || { cancel_jobs; fail 3 'Slurm refused the merge, so the jobs were cancelled'; }
  echo "$id merge"
  echo "The verdict will be in $out/logs/merge.log, and the reports in $out/merged" >&2
  exit 0
fi

# In the background, so that a signal reaches the trap at once.
queue merge "${merge_options[@]}" --wait >"$out/merge.id" &
wait $! || true
[ -s "$out/merge.id" ] || { cancel_jobs; fail 3 'Slurm refused the merge, so the jobs were cancelled'; }
# sbatch's own exit code does not tell a merge that passed from one that was cancelled in the queue.
if [ -s "$out/exit-code" ]; then
  cat "$out/logs/merge.log" >&2
  exit "$(cat "$out/exit-code")"
fi
echo 'The merge job left no verdict, so the jobs are cancelled and their records merged here.' >&2
cancel_jobs
exec bash "$out/jobs/merge.sh" "$program" "$out"
