# Generated; do not edit. To write it again:
#   orchestrator ci gitlab gpu-ft gpu-gil --install .

workflow:
  rules:
    - when: always

stages:
  - timings
  - test
  - merge

variables:
  UV_CACHE_DIR: $CI_PROJECT_DIR/.orchestrator/ci/uv-cache
  UV_TOOL_DIR: $CI_PROJECT_DIR/.orchestrator/ci/tool
  UV_TOOL_BIN_DIR: $CI_PROJECT_DIR/.orchestrator/ci/bin
  ORCHESTRATOR_REQUIREMENT: "."
  ORCHESTRATOR_FOLDER: "."

default:
  interruptible: true
  cache:
    key: $CI_JOB_NAME_SLUG
    paths:
      - ".orchestrator/ci/uv-cache"
    when: always
  before_script:
    - export PATH="$UV_TOOL_BIN_DIR:$PATH"
    - command -v uv || curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$UV_TOOL_BIN_DIR" sh
    - cd "./$ORCHESTRATOR_FOLDER"
    - uv tool install --python '>=3.10' --reinstall-package nox-orchestrator "$ORCHESTRATOR_REQUIREMENT"

timings:
  stage: timings
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  variables:
    GIT_STRATEGY: none
  cache:
    key: orchestrator-timings-08be84df
    paths:
      - ".orchestrator/ci/timings"
    policy: pull
  before_script:
    - mkdir -p "./$ORCHESTRATOR_FOLDER"
    - cd "./$ORCHESTRATOR_FOLDER"
  script:
    - |
      mkdir -p .orchestrator/ci/timings
      grep -qs '^{"timings":' .orchestrator/ci/timings/timings.json || echo '{"timings": {}}' > .orchestrator/ci/timings/timings.json
  artifacts:
    paths:
      - ".orchestrator/ci/timings"

gpu-ft-py3.14t-cu12:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-ft-py3.14t-cu12
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-ft-py3.14t-cu12
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-ft-py3.14t-cu12"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-ft-py3.14t-cu12/junit.xml"

gpu-ft-py3.14t-cu13:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-ft-py3.14t-cu13
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-ft-py3.14t-cu13
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-ft-py3.14t-cu13"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-ft-py3.14t-cu13/junit.xml"

gpu-gil-py3.12-cu12:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-gil-py3.12-cu12
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-gil-py3.12-cu12
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-gil-py3.12-cu12"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-gil-py3.12-cu12/junit.xml"

gpu-gil-py3.12-cu13:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-gil-py3.12-cu13
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-gil-py3.12-cu13
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-gil-py3.12-cu13"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-gil-py3.12-cu13/junit.xml"

gpu-gil-py3.14-cu12:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-gil-py3.14-cu12
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-gil-py3.14-cu12
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-gil-py3.14-cu12"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-gil-py3.14-cu12/junit.xml"

gpu-gil-py3.14-cu13:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-gil-py3.14-cu13
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-gil-py3.14-cu13
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-gil-py3.14-cu13"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-gil-py3.14-cu13/junit.xml"

gpu-gil-py3.15-cu12:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-gil-py3.15-cu12
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-gil-py3.15-cu12
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-gil-py3.15-cu12"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-gil-py3.15-cu12/junit.xml"

gpu-gil-py3.15-cu13:
  stage: test
  tags:
    - self-hosted
    - linux
    - gpu
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  timeout: "30 minutes"
  variables:
    ORCHESTRATOR_CELLS: gpu-gil-py3.15-cu13
    ORCHESTRATOR_SHARD: "1/1"
    ORCHESTRATOR_ARTIFACT: record-gpu-gil-py3.15-cu13
  script:
    - orchestrator run $ORCHESTRATOR_CELLS --missing-gpu fail --timings .orchestrator/ci/timings/timings.json --shard "$ORCHESTRATOR_SHARD" --out ".orchestrator/ci/records/$ORCHESTRATOR_ARTIFACT"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/records/record-gpu-gil-py3.15-cu13"
    reports:
      junit: ".orchestrator/ci/records/record-gpu-gil-py3.15-cu13/junit.xml"

merge:
  stage: merge
  when: always
  image: ghcr.io/astral-sh/uv:python3.13-trixie
  variables:
    ORCHESTRATOR_SELECT_1: gpu-ft
    ORCHESTRATOR_SELECT_2: gpu-gil
  cache:
    - key: $CI_JOB_NAME_SLUG
      paths:
        - ".orchestrator/ci/uv-cache"
      when: always
    - key: orchestrator-timings-08be84df
      paths:
        - ".orchestrator/ci/timings"
      policy: push
      when: always
  script:
    - orchestrator merge .orchestrator/ci/records --out .orchestrator/ci/merged --timings .orchestrator/ci/timings/timings.json --allow-failures --expect "$ORCHESTRATOR_SELECT_1" "$ORCHESTRATOR_SELECT_2"
  artifacts:
    when: always
    paths:
      - ".orchestrator/ci/merged"
