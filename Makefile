GOLANGCI_LINT_VERSION := 2.12.2
ACTIONLINT_VERSION := 1.7.12
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/stepdown
ACTIONLINT ?= $(TOOLS)/actionlint-$(ACTIONLINT_VERSION)/bin/actionlint
GOLANGCI_LINT ?= $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint
# The linter's cache holds paths, and gives false reports if two checkouts share it.
export GOLANGCI_LINT_CACHE := $(TOOLS)/lint$(CURDIR)

# go.mod asks for the oldest supported client-go and controller-runtime, and
# test/go.mod for the newest. This workspace builds everything with the newest.
export GOWORK := $(CURDIR)/test/newest.work

# The linter runs go vet's checks, so the tests need not analyse every dependency again.
# Some tests build programs, which takes long if the caches are empty.
GO_TEST := go test -count=1 -vet=off -timeout 30m
# Integration tests mostly wait, so more of them run at once than there are cores.
PARALLEL := -parallel 8
SOAKS := soak-simulation soak-parity soak-drills soak-oldest soak-releases soak-replicas

.PHONY: help demo cluster test test-more test-examples test-oldest test-suites lint api baseline bench soak $(SOAKS) e2e
# Each target keeps the machine busy by itself.
.NOTPARALLEL:

help: ## List these targets.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: ## Watch two operators hand over, on a real API server.
	@go -C test build -o ../bin/ ./cmd/demo && exec bin/demo

cluster: ## Keep a control plane up until Ctrl-C, and print its kubeconfig.
	@go -C test build -o ../bin/ ./cmd/cluster && exec bin/cluster

# The integration tests come first, so that the unit tests run while they wait.
test: ## Run the unit tests, and the step-down and the faults on a real API server.
	$(GO_TEST) -race $(PARALLEL) ./test/integration $$(go list ./... | grep -v '/examples$$')

test-more: test-examples test-oldest test-suites ## Run the rest of what CI tests.

test-examples: ## Build the examples and the tutorial in a module of their own.
	$(GO_TEST) -race ./examples

# The simulation and the drill gain nothing from a second run, and neither does a
# package that imports no client.
test-oldest: ## Run the unit tests on the oldest client-go and controller-runtime.
	export GOWORK=off && $(GO_TEST) -race -skip Simulation ./examples \
		$$(go list -f '{{.ImportPath}} {{.Imports}}' ./... | awk '/client-go|controller-runtime/ && $$1 !~ /drill/ { print $$1 }')

# With the workspace off, the demo and the examples are built on the oldest versions, and
# the suites' own programs on the newest. Each suite has an API server, so two run at a time.
test-suites: ## Run the other suites on a real API server.
	cd test && export GOWORK=off && $(GO_TEST) -race -p 2 $(PARALLEL) $$(go list ./... | grep -v /integration)

# With -race, the linter finds the dependencies that the tests compile in Go's cache.
lint: $(ACTIONLINT) $(GOLANGCI_LINT) api ## Run actionlint, golangci-lint and the API check.
	$(ACTIONLINT) .github/workflows/*.yml
	GOWORK=off go mod tidy -diff && cd test && GOWORK=off go mod tidy -diff
	GOFLAGS="$$(go env GOFLAGS) -race" $(GOLANGCI_LINT) run ./... ./test/...

api: ## Check that the module builds for Linux, macOS and Windows, with the recorded API.
	@for os in linux darwin windows; do \
		api=$$(go run ./test/cmd/api -os $$os) && echo "$$api" | diff -u .ci/api.txt - || \
		{ echo "If this change to the API is meant, record it with: make baseline"; exit 1; }; done

baseline: ## Record the exported API in .ci/api.txt.
	@api=$$(go run ./test/cmd/api) && echo "$$api" >.ci/api.txt

bench: ## Measure against client-go and controller-runtime. Try ARGS=-quick or ARGS=-h.
	@go -C test build -o ../bin/ ./bench && exec bin/bench $(ARGS)

soak: $(SOAKS) ## Run all the tests that are too slow for CI.

SOAK_TEST := $(GO_TEST) -timeout 2h -tags soak -v

soak-simulation: ## Simulate 100,000 elections.
	$(GO_TEST) -timeout 1h -run Simulation ./lease -schedules 100000

soak-parity: ## Run the slow faults on the adapter, and every fault on the stock manager.
	$(SOAK_TEST) -parallel 4 ./test/parity -skip '^TestFaults$$'

soak-drills: ## Run every drill on two operators with stepdown and two without.
	$(SOAK_TEST) -parallel 4 ./test/drill -run EveryDrill

soak-oldest: ## Run the step-down and the faults on the oldest client-go and controller-runtime.
	cd test && GOWORK=off $(SOAK_TEST) -race $(PARALLEL) ./integration

soak-releases: ## Share a Lease with replicas of earlier releases.
	$(SOAK_TEST) ./test/soak -run Release

soak-replicas: ## Run real replicas through random faults, 1,000 handovers and 1,000 rejoins.
	$(SOAK_TEST) ./test/soak -skip Release -handovers 1000 -rejoins 1000 $(ARGS)

# The test runs without the go command in between, so that it gets every signal
# and can clean up. ARGS takes its flags, such as -test.run=KILL.
E2E_IMAGE ?= demo-operator:dev
e2e: ## Crash, evict and roll the demo on the cluster in E2E_KUBECONFIG, such as kind.
	@go -C test test -c -race -tags e2e -o ../bin/ ./e2e && \
		exec bin/e2e.test -test.v -manifests=deploy/base -cluster="$(E2E_KUBECONFIG)" -image="$(E2E_IMAGE)" $(ARGS)

# Installs version $* of the conda-forge package $(1), whose path is in the variable $(2).
install = conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
		{ echo "Install micromamba, or set $(2) to the path of $(1) $*."; exit 1; }; \
	"$$conda" create --yes --quiet --prefix $(TOOLS)/$(1)-$* --override-channels --channel conda-forge $(1)=$*

$(TOOLS)/actionlint-%/bin/actionlint:
	@$(call install,actionlint,ACTIONLINT)

$(TOOLS)/golangci-lint-%/bin/golangci-lint:
	@$(call install,golangci-lint,GOLANGCI_LINT)
