GOLANGCI_LINT_VERSION := 2.12.2
APIDIFF := go run golang.org/x/exp/cmd/apidiff@v0.0.0-20261009195045-ca0d7ba23607
MODULE := github.com/stepdown/stepdown
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/stepdown
GOLANGCI_LINT ?= $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint
# Its cache holds paths, and gives false reports if two checkouts share it.
export GOLANGCI_LINT_CACHE := $(TOOLS)/lint$(CURDIR)

# go.mod asks for the oldest supported client-go and controller-runtime, and
# test/go.mod for the newest. This workspace builds everything with the newest.
export GOWORK := $(CURDIR)/test/newest.work

.PHONY: help demo cluster test lint api baseline bench soak

help: ## List these targets.
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "%-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: ## Watch two operators hand over, on a real API server.
	@go -C test build -o ../bin/ ./cmd/demo && exec bin/demo

cluster: ## Keep a control plane up until Ctrl-C, and print its kubeconfig.
	@go -C test build -o ../bin/ ./cmd/cluster && exec bin/cluster

# The integration tests mostly wait, so more of them run at once than there are
# cores. Their packages take turns, since each has an API server of its own.
# With the workspace off, they run the demo and the examples on the oldest versions,
# and their own programs on the newest.
test: ## Run the unit and integration tests, on the oldest and the newest client-go.
	GOWORK=off go test -race -count=1 ./...
	go test -race -count=1 . ./ctrlruntime/... ./informers ./internal/catchup ./workers
	cd test && GOWORK=off go test -race -count=1 -p 1 -parallel 8 -timeout 20m ./...

lint: $(GOLANGCI_LINT) api ## Run go vet, golangci-lint and the API check, and build for macOS and Windows.
	GOWORK=off go mod tidy -diff && go vet ./... && $(GOLANGCI_LINT) run
	cd test && GOWORK=off go mod tidy -diff && go vet -tags soak ./... && $(GOLANGCI_LINT) run
	GOOS=darwin go build ./...
	GOOS=windows go build ./...

api: ## Fail if the exported API breaks the recorded one.
	@breaks=$$($(APIDIFF) -m -incompatible .ci/api-baseline $(MODULE)) && test -z "$$breaks" || \
		{ echo "The exported API has changed incompatibly:"; echo "$$breaks"; exit 1; }

baseline: api ## Record additions to the exported API.
	GOFLAGS="$(GOFLAGS) -trimpath" $(APIDIFF) -m -w .ci/api-baseline $(MODULE)

bench: ## Measure against client-go and controller-runtime. Try ARGS=-quick.
	@go -C test build -o ../bin/ ./bench && exec bin/bench $(ARGS)

soak: ## Run 100,000 simulated elections, the slow parity faults, and real replicas under random faults.
	go test -count=1 -timeout 1h -run Simulation ./lease -schedules 100000
	cd test && go test -count=1 -timeout 1h -tags soak -parallel 4 -v ./parity -run SlowFaults
	cd test && go test -count=1 -timeout 2h -tags soak -v ./soak -handovers 1000 -rejoins 1000 $(ARGS)

$(TOOLS)/golangci-lint-%/bin/golangci-lint:
	@conda=$$(command -v micromamba || command -v mamba || command -v conda) || \
		{ echo "Install micromamba, or set GOLANGCI_LINT to a golangci-lint $*."; exit 1; }; \
	"$$conda" create --yes --quiet --prefix $(TOOLS)/golangci-lint-$* --override-channels --channel conda-forge golangci-lint=$*
