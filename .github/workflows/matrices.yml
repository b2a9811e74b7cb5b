# Generated; do not edit. To write it again:
#   orchestrator ci workflow gpu-ft gpu-gil self --install . --branch main --name merge

name: gpu-ft gpu-gil self

"on":
  push:
    branches:
      - main
  pull_request: {}
  workflow_dispatch: {}

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow_ref }}-${{ github.event.number || github.run_id }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      timings: timings-attempt${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v9.0.0
        with:
          enable-cache: auto
          cache-suffix: orchestrator
          cache-dependency-glob: |
            matrices/**/*.toml
            pyproject.toml
      - name: Install nox-orchestrator
        env:
          ORCHESTRATOR_INSTALL: "."
        run: |
          export UV_TOOL_DIR="$RUNNER_TEMP/orchestrator" UV_TOOL_BIN_DIR="$RUNNER_TEMP/orchestrator-bin"
          uv tool install --python '>=3.10' --reinstall-package nox-orchestrator "$ORCHESTRATOR_INSTALL"
          echo "$UV_TOOL_BIN_DIR" >> "$GITHUB_PATH"
      - uses: actions/cache/restore@v6
        with:
          path: ".orchestrator/ci/timings"
          key: orchestrator-timings-a3bb4491@${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: orchestrator-timings-a3bb4491@
      - name: Start with no timings if none came
        run: |
          mkdir -p .orchestrator/ci/timings
          grep -qs '^{"timings":' .orchestrator/ci/timings/timings.json || echo '{"timings": {}}' > .orchestrator/ci/timings/timings.json
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: timings-attempt${{ github.run_attempt }}
          path: ".orchestrator/ci/timings"
          include-hidden-files: true
      - name: List the jobs
        id: plan
        env:
          ORCHESTRATOR_SELECT_1: gpu-ft
          ORCHESTRATOR_SELECT_2: gpu-gil
          ORCHESTRATOR_SELECT_3: self
          ORCHESTRATOR_SLOTS: slots-1b2a4e9f
        run: orchestrator ci github --github-output "$ORCHESTRATOR_SELECT_1" "$ORCHESTRATOR_SELECT_2" "$ORCHESTRATOR_SELECT_3"
  test:
    name: ${{ matrix.name }}
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runs-on }}
    container: ${{ matrix.container }}
    timeout-minutes: ${{ matrix.timeout-minutes }}
    continue-on-error: ${{ matrix.allow-failure }}
    steps:
      - name: Provide git
        if: ${{ matrix.container }}
        working-directory: "."
        run: |
          if ! command -v git >/dev/null; then
            { apt-get update -q && apt-get install -qy --no-install-recommends git ca-certificates; } ||
              dnf install -qy git-core || zypper -qn install git-core || apk add -q git ||
              echo "could not install git, so the record will name no commit; add git to the image"
          fi
          [ -O . ] || git config --global --add safe.directory "$PWD" || true
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v9.0.0
        with:
          enable-cache: auto
          cache-suffix: ${{ matrix.artifact }}
          cache-dependency-glob: |
            matrices/**/*.toml
            pyproject.toml
      - name: Install nox-orchestrator
        env:
          ORCHESTRATOR_INSTALL: "."
        run: |
          export UV_TOOL_DIR="$RUNNER_TEMP/orchestrator" UV_TOOL_BIN_DIR="$RUNNER_TEMP/orchestrator-bin"
          uv tool install --python '>=3.10' --reinstall-package nox-orchestrator "$ORCHESTRATOR_INSTALL"
          echo "$UV_TOOL_BIN_DIR" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: ${{ needs.plan.outputs.timings }}
          path: ".orchestrator/ci/timings"
          merge-multiple: true
      - name: Run the cells
        env:
          ORCHESTRATOR_CELLS: ${{ join(matrix.cells, ' ') }}
          ORCHESTRATOR_SHARD: ${{ matrix.shard }}
          ORCHESTRATOR_ARTIFACT: ${{ matrix.artifact }}
        run: |
          read -ra cells <<< "$ORCHESTRATOR_CELLS"
          orchestrator run "${cells[@]}" --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.artifact }}-attempt${{ github.run_attempt }}
          path: ".orchestrator/ci/records/${{ matrix.artifact }}"
          include-hidden-files: true
  merge:
    name: merge
    needs:
      - plan
      - test
    if: ${{ always() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v9.0.0
        with:
          enable-cache: auto
          cache-suffix: orchestrator
          cache-dependency-glob: |
            matrices/**/*.toml
            pyproject.toml
      - name: Install nox-orchestrator
        env:
          ORCHESTRATOR_INSTALL: "."
        run: |
          export UV_TOOL_DIR="$RUNNER_TEMP/orchestrator" UV_TOOL_BIN_DIR="$RUNNER_TEMP/orchestrator-bin"
          uv tool install --python '>=3.10' --reinstall-package nox-orchestrator "$ORCHESTRATOR_INSTALL"
          echo "$UV_TOOL_BIN_DIR" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v8
        with:
          pattern: record-*
          path: ".orchestrator/ci/records"
      - uses: actions/cache/restore@v6
        with:
          path: ".orchestrator/ci/timings"
          key: orchestrator-timings-a3bb4491@${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: orchestrator-timings-a3bb4491@
      - name: Start with no timings if none came
        run: |
          mkdir -p .orchestrator/ci/timings
          grep -qs '^{"timings":' .orchestrator/ci/timings/timings.json || echo '{"timings": {}}' > .orchestrator/ci/timings/timings.json
      - name: Merge the records
        env:
          ORCHESTRATOR_SELECT_1: gpu-ft
          ORCHESTRATOR_SELECT_2: gpu-gil
          ORCHESTRATOR_SELECT_3: self
        run: orchestrator merge .orchestrator/ci/records --out .orchestrator/ci/merged --timings .orchestrator/ci/timings/timings.json --allow-failures --expect "$ORCHESTRATOR_SELECT_1" "$ORCHESTRATOR_SELECT_2" "$ORCHESTRATOR_SELECT_3"
      - if: ${{ always() }}
        uses: actions/upload-artifact@v7
        with:
          name: report-attempt${{ github.run_attempt }}
          path: ".orchestrator/ci/merged"
          include-hidden-files: true
      - if: ${{ always() }}
        uses: actions/cache/save@v6
        with:
          path: ".orchestrator/ci/timings"
          key: orchestrator-timings-a3bb4491@${{ github.run_id }}-${{ github.run_attempt }}
