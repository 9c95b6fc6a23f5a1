GOLANGCI_LINT_VERSION := 2.12.2
ACTIONLINT_VERSION := 1.7.12
APIDIFF := go run golang.org/x/exp/cmd/apidiff@v0.0.0-20261009195045-ca0d7ba23607
MODULE := github.com/stepdown/stepdown
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/stepdown
ACTIONLINT ?= $(TOOLS)/actionlint-$(ACTIONLINT_VERSION)/bin/actionlint
GOLANGCI_LINT ?= $(TOOLS)/golangci-lint-$(GOLANGCI_LINT_VERSION)/bin/golangci-lint
# The linter's cache holds paths, and gives false reports if two checkouts share it.
export GOLANGCI_LINT_CACHE := $(TOOLS)/lint$(CURDIR)

# go.mod asks for the oldest supported client-go and controller-runtime, and
# test/go.mod for the newest. This workspace builds everything with the newest.
export GOWORK := $(CURDIR)/test/newest.work

.PHONY: help demo cluster test lint api baseline bench soak e2e

help: ## List these targets.
	@awk -F ':.*## ' '/^[a-z0-9]+:.*## / { printf "%-9s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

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

lint: $(ACTIONLINT) $(GOLANGCI_LINT) api ## Run actionlint, go vet, golangci-lint and the API check, and build for macOS and Windows.
	$(ACTIONLINT) .github/workflows/*.yml
	GOWORK=off go mod tidy -diff && go vet ./... && $(GOLANGCI_LINT) run
	cd test && GOWORK=off go mod tidy -diff && go vet -tags soak,e2e ./... && $(GOLANGCI_LINT) run
	GOOS=darwin go build ./...
	GOOS=windows go build ./...

# The baseline has a file for each public package. apidiff's mode for a whole module
# would also record the internal packages and the module in test/.
api: ## Fail if the exported API breaks the recorded one.
	@breaks=$$(for file in .ci/api-baseline/*; do package=$(MODULE)/$${file##*/}; \
		$(APIDIFF) -incompatible $$file $${package%/stepdown} || exit; done) && test -z "$$breaks" || \
		{ echo "The exported API has changed incompatibly:"; echo "$$breaks"; exit 1; }

baseline: api ## Record additions to the exported API.
	@for package in $$(go list -f '{{if and .GoFiles (ne .Name "main")}}{{.ImportPath}}{{end}}' ./... | grep -v /internal/); do \
		GOFLAGS="$(GOFLAGS) -trimpath" $(APIDIFF) -w .ci/api-baseline/$${package##*/} $$package || exit; done

bench: ## Measure against client-go and controller-runtime. Try ARGS=-quick.
	@go -C test build -o ../bin/ ./bench && exec bin/bench $(ARGS)

soak: ## Run 100,000 simulated elections, the slow parity faults, every drill, and real replicas under random faults.
	go test -count=1 -timeout 1h -run Simulation ./lease -schedules 100000
	cd test && go test -count=1 -timeout 1h -tags soak -parallel 4 -v ./parity -run SlowFaults
	cd test && go test -count=1 -timeout 1h -tags soak -parallel 4 -v ./drill -run EveryDrill
	cd test && go test -count=1 -timeout 2h -tags soak -v ./soak -handovers 1000 -rejoins 1000 $(ARGS)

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
