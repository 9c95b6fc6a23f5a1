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
	programs, _ := filepath.Glob("*/main.go")
	if len(programs) == 0 {
		t.Fatal("found no examples")
	}
	outside := newModule(t)
	for _, main := range append(programs, "../cmd/demo-operator/main.go") {
		dir := filepath.Dir(main)
		if err := os.CopyFS(filepath.Join(outside, filepath.Base(dir)), os.DirFS(dir)); err != nil {
			t.Fatal(err)
		}
	}
	// Given several packages, go build compiles them and links nothing.
	runGo(t, outside, "build", raceFlag(), "./...")
}

// newModule returns the directory of an empty module that uses this checkout.
func newModule(t *testing.T) string {
	t.Helper()
	root, err := filepath.Abs("..")
	if err != nil {
		t.Fatal(err)
	}
	// The same requirements let the go command work from its caches alone. In the
	// workspace they are the newest, which the module in test/ has.
	dir, requirements := t.TempDir(), root
	if workspace := os.Getenv("GOWORK"); workspace != "" && workspace != "off" {
		requirements = filepath.Join(root, "test")
	}
	for _, name := range []string{"go.mod", "go.sum"} {
		content, err := os.ReadFile(filepath.Join(requirements, name))
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, name), content, 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	const module = "github.com/stepdown/stepdown"
	runGo(t, dir, "mod", "edit", "-module=example.com/operator", "-require="+module+"@v0.0.0", "-replace="+module+"="+root)
	return dir
}

// runGo runs the go command in dir without the network, and returns its output.
func runGo(t *testing.T, dir string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOPROXY=off", "GOWORK=off")
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", args[0], err, output)
	}
	return string(output)
}

// raceFlag returns this test's own race setting, with which the go command finds the
// dependencies in its build cache.
func raceFlag() string {
	info, _ := debug.ReadBuildInfo()
	race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	return "-race=" + strconv.FormatBool(race)
}
