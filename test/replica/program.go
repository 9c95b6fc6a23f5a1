package replica

import (
	"context"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/stepdown/stepdown/test/internal/gobuild"
)

// A Program is a main package of the checkout, named by its directory relative
// to the root, such as "cmd/demo-operator". It may be in either module.
type Program string

// The programs that do the mirror job.
const (
	DemoOperator      Program = "cmd/demo-operator"
	ControllerRuntime Program = "examples/controller-runtime"
)

// Name returns the last element of the program's directory.
func (p Program) Name() string { return filepath.Base(string(p)) }

var builds sync.Map

// Build returns the path of the program's executable. It is compiled once in
// each process, under the context of the first caller, and with the race
// detector if the calling program has it.
func (p Program) Build(ctx context.Context) (string, error) {
	build, _ := builds.LoadOrStore(p, sync.OnceValues(func() (string, error) {
		info, ok := debug.ReadBuildInfo()
		race := ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
		return gobuild.Build(ctx, string(p), race)
	}))
	return build.(func() (string, error))()
}
