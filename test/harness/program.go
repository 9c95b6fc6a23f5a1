package harness

import (
	"context"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
)

// A Program is a main package of the checkout, named by its directory relative
// to the root, such as "cmd/demo-operator". It may be in either module. An
// absolute directory names a program of another checkout.
type Program string

// The programs that do the mirror job.
const (
	DemoOperator      Program = "cmd/demo-operator"
	ControllerRuntime Program = "examples/controller-runtime"

	// These two do the job without stepdown. They poll the Lease, and so neither
	// watch it nor log "Waiting for the lock". StockManager runs on the adapter
	// instead if it is given --adapter.
	ClientGo     Program = "test/bench/clientgo"
	StockManager Program = "test/parity/manager"
)

// Name returns the last element of the program's directory.
func (p Program) Name() string { return filepath.Base(string(p)) }

var builds sync.Map

// Build returns the path of the program's executable. It is compiled once in
// each process, under the context of the first caller, and with the race
// detector if the calling program has it.
func (p Program) Build(ctx context.Context) (string, error) {
	once, _ := builds.LoadOrStore(p, sync.OnceValues(func() (string, error) {
		info, ok := debug.ReadBuildInfo()
		race := ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
		return build(ctx, string(p), race)
	}))
	return once.(func() (string, error))()
}
