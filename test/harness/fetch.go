package harness

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

const (
	condaVersion   = "1.34.3"
	envtestVersion = "1.34.x"
)

// locate returns the path of a Kubernetes server program, fetching it if need be.
func locate(ctx context.Context, program string, progress io.Writer) (string, error) {
	if dir := os.Getenv("KUBEBUILDER_ASSETS"); dir != "" {
		if path, err := exec.LookPath(filepath.Join(dir, program)); err == nil {
			return filepath.Abs(path)
		}
		fmt.Fprintf(progress, "KUBEBUILDER_ASSETS has no %s; looking elsewhere\n", program)
	}
	if path, err := exec.LookPath(program); err == nil {
		return path, nil
	}

	var failures strings.Builder
	for _, source := range []struct {
		name    string
		install installer
	}{
		{"conda-forge-" + condaVersion, installFromConda},
		{"envtest-" + envtestVersion, installFromEnvtest},
	} {
		dir, err := fetchOnce(ctx, source.name, source.install, progress)
		if ctx.Err() != nil {
			return "", context.Cause(ctx)
		}
		if err == nil {
			var path string
			if path, err = exec.LookPath(filepath.Join(dir, "bin", program)); err == nil {
				return path, nil
			}
		}
		fmt.Fprintf(&failures, "\n  %s: %v", source.name, err)
	}
	return "", fmt.Errorf("cannot find or fetch %s:%s\nInstall micromamba, mamba, conda or setup-envtest, "+
		"or put %[1]s on PATH or in the directory that KUBEBUILDER_ASSETS names", program, &failures)
}

// An installer puts programs into dir/bin. It is given a dir that does not exist.
type installer func(ctx context.Context, dir string, progress io.Writer) error

// fetchOnce returns the named directory of the cache, installing it first if it
// is missing. The directory appears by a rename, so one that exists is whole.
func fetchOnce(ctx context.Context, name string, install installer, progress io.Writer) (string, error) {
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, name)
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}

	lock := flock.New(dir + ".lock")
	defer lock.Close()
	err = announce(progress, "Waiting for another process to install "+name, func() error {
		_, err := lock.TryLockContext(ctx, 100*time.Millisecond)
		return err
	})
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}

	partial := dir + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return "", err
	}
	defer os.RemoveAll(partial)
	if err := install(ctx, partial, progress); err != nil {
		return "", err
	}
	return dir, os.Rename(partial, dir)
}

func installFromConda(ctx context.Context, dir string, progress io.Writer) error {
	var failures []error
	for _, tool := range []string{"micromamba", "mamba", "conda"} {
		if _, err := exec.LookPath(tool); err != nil {
			continue
		}
		// The servers need nothing else from their environment, which can
		// therefore be moved afterwards.
		_, err := runInstaller(ctx, progress, tool, "create", "--yes", "--quiet", "--prefix", dir,
			"--override-channels", "--channel", "conda-forge", "kubernetes-server="+condaVersion)
		if err == nil {
			return nil
		}
		failures = append(failures, err, os.RemoveAll(dir))
	}
	if failures == nil {
		return errors.New("none of micromamba, mamba and conda is on PATH")
	}
	return errors.Join(failures...)
}

func installFromEnvtest(ctx context.Context, dir string, progress io.Writer) error {
	if _, err := exec.LookPath("setup-envtest"); err != nil {
		return errors.New("setup-envtest is not on PATH")
	}
	assets, err := runInstaller(ctx, progress, "setup-envtest", "use", envtestVersion, "--bin-dir", dir, "--print", "path")
	if err != nil {
		return err
	}
	// It leaves its directory read-only, which would keep the cache from being deleted.
	if err := os.Chmod(assets, 0o750); err != nil {
		return err
	}
	return os.Rename(assets, filepath.Join(dir, "bin"))
}

func runInstaller(ctx context.Context, progress io.Writer, tool string, args ...string) (printed string, err error) {
	err = announce(progress, "Fetching Kubernetes with "+tool+" (first run only)", func() error {
		printed, err = output(ctx, exec.Command(tool, args...))
		return err
	})
	return printed, err
}
