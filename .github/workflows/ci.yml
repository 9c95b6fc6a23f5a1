name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# A new push to a pull request cancels the run for its previous commit.
concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: Lint and test
    runs-on: ubuntu-24.04
    # With empty caches, most of a run is spent compiling.
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      # This action also caches Go's modules and build results.
      - uses: actions/setup-go@v6
        with:
          go-version: 1.26.x
          cache-dependency-path: |
            go.sum
            test/go.sum

      # The Makefile and the tests fetch the linters and kube-apiserver with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Cache the fetched programs and the linter's results
        uses: actions/cache@v5
        with:
          path: |
            ~/.cache/stepdown/actionlint-*
            ~/.cache/stepdown/conda-forge-*
            ~/.cache/stepdown/etcd-*
            ~/.cache/stepdown/golangci-lint-*
            ~/.cache/stepdown/lint
            ~/.cache/stepdown/promtool
          # The first two files name the programs' versions.
          key: tools-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('Makefile', 'test/harness/fetch.go', 'go.sum', 'test/go.sum') }}

      # The tests download promtool with apt. .ci/run would refresh apt's lists
      # itself, but here that needs sudo.
      - run: sudo apt-get update -qq

      - run: .ci/run
