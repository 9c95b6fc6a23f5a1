# The adapter reads parts of controller-runtime that are not its public API. This
# workflow finds out that a new release has moved one, before a user does.
name: Upstream

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  adapter:
    name: Test the adapter on the newest controller-runtime and client-go
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # In this workspace, the versions in test/go.mod apply to the library too.
      GOWORK: ${{ github.workspace }}/test/newest.work
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: actions/setup-go@v6
        with:
          # A new Kubernetes release may need a new Go.
          go-version: stable
          cache: false

      # The tests fetch kube-apiserver with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      - name: Upgrade
        working-directory: test
        env:
          GOWORK: "off"
        run: |
          go get sigs.k8s.io/controller-runtime@latest k8s.io/{api,apiextensions-apiserver,apimachinery,client-go}@latest
          go mod tidy
          go work edit -go="$(go list -m -f '{{.GoVersion}}')" newest.work
          git diff go.mod

      - name: Unit tests
        run: go test -race -count=1 ./ctrlruntime/... ./informers/... ./internal/...

      - name: Tests on a real API server
        run: go test -race -count=1 -p 1 -parallel 8 -timeout 30m ./test/library ./test/parity
