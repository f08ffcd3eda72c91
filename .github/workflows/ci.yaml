name: CI

on:
  push:
    branches: [main]
  pull_request:
  # The images follow conda-forge's patch releases, so they can break without a commit.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - command: .ci/run
          - command: scripts/deploy-check image suite
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      # The deployment checks make namespaces, and buildah's overlay driver needs a real volume.
      options: --privileged --volume /root/.cache
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates git zstd
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: ${{ matrix.command }}
        env:
          XDG_CACHE_HOME: /root/.cache
