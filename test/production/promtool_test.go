package production

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/test/harness"
)

// promtool fails the test unless Prometheus's own checker succeeds.
func promtool(t *testing.T, input io.Reader, args ...string) {
	t.Helper()
	path, err := locatePromtool()
	if err != nil {
		t.Fatalf("cannot find or fetch promtool. Put it on PATH: it is in every release of Prometheus, "+
			"and in most systems' package prometheus or promtool. Tried:\n%v", err)
	}
	cmd := exec.Command(path, args...)
	cmd.Stdin = input
	must(t, execute(t.Context(), cmd))
}

// locatePromtool looks on PATH, then in the cache, and then unpacks a Debian
// package, which needs no privileges. conda-forge's prometheus has no promtool.
var locatePromtool = sync.OnceValues(func() (string, error) {
	if path, err := exec.LookPath("promtool"); err == nil {
		return path, nil
	}
	cache, err := harness.CacheDir()
	if err != nil {
		return "", err
	}
	path := filepath.Join(cache, "promtool")
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}

	var failures []error
	// Later releases of Debian have split it off.
	for _, pkg := range []string{"promtool", "prometheus"} {
		err := unpackPromtool(pkg, path)
		if err == nil {
			return path, nil
		}
		failures = append(failures, err)
	}
	return "", errors.Join(failures...)
})

// unpackPromtool ends with a rename, so a file at path is whole.
func unpackPromtool(pkg, path string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	staging, err := os.MkdirTemp(filepath.Dir(path), "staging-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(staging)

	download := exec.Command("apt-get", "download", pkg)
	download.Dir = staging
	if err := execute(ctx, download); err != nil {
		return err
	}
	archives, _ := filepath.Glob(filepath.Join(staging, "*.deb"))
	if len(archives) != 1 {
		return fmt.Errorf("%v left %d packages", download, len(archives))
	}
	if err := execute(ctx, exec.Command("dpkg-deb", "--extract", archives[0], staging)); err != nil {
		return err
	}
	return os.Rename(filepath.Join(staging, "usr", "bin", "promtool"), path)
}

// execute puts the command's output in its error.
func execute(ctx context.Context, cmd *exec.Cmd) error {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := process.Run(ctx, cmd); err != nil {
		return fmt.Errorf("%v: %w: %s", cmd.Args, err, bytes.TrimSpace(output.Bytes()))
	}
	return nil
}
