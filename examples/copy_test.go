package examples

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"testing"
)

// Users start from a copy of an example. In their module it cannot import this
// module's internal packages.
func TestEachProgramBuildsInAnotherModule(t *testing.T) {
	root, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	programs, _ := filepath.Glob("*/main.go")
	if len(programs) == 0 {
		t.Fatal("found no examples")
	}

	outside := t.TempDir()
	for _, main := range append(programs, "../cmd/demo-operator/main.go") {
		dir := filepath.Dir(main)
		if err := os.CopyFS(filepath.Join(outside, filepath.Base(dir)), os.DirFS(dir)); err != nil {
			t.Fatal(err)
		}
	}
	// The same requirements let the go command work from its module cache alone.
	for _, name := range []string{"go.mod", "go.sum"} {
		content, err := os.ReadFile(filepath.Join(root, name))
		if err == nil {
			err = os.WriteFile(filepath.Join(outside, name), content, 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
	}

	const module = "github.com/stepdown/stepdown"
	run := func(args ...string) {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = outside, append(os.Environ(), "GOPROXY=off", "GOWORK=off")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("go %s: %v\n%s", args[0], err, output)
		}
	}
	run("mod", "edit", "-module=example.com/operator", "-require="+module+"@v0.0.0", "-replace="+module+"="+root)
	// Given several packages, go build compiles them and links nothing. It finds
	// their dependencies in the build cache if it has this test's race setting.
	info, _ := debug.ReadBuildInfo()
	race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	run("build", "-race="+strconv.FormatBool(race), "./...")
}
