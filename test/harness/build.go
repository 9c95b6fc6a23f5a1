package harness

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/stepdown/stepdown/internal/drill/process"
)

// CacheDir returns the directory that holds everything fetched or built.
func CacheDir() (string, error) {
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(dir, "stepdown")
	return dir, os.MkdirAll(dir, 0o750)
}

// withoutDebugInfo halves the time of a link. Panics and race reports still have their lines.
const withoutDebugInfo = "-ldflags=-w"

// build compiles the main package in dir, which is absolute or relative to the root
// of the checkout, and returns the path of the executable. Several processes may
// build the same package at once.
func build(ctx context.Context, dir string, race bool) (string, error) {
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	if !filepath.IsAbs(dir) {
		root, err := checkout()
		if err != nil {
			return "", err
		}
		dir = filepath.Join(root, dir)
	}
	workspace := workspaceFor(dir)
	variant := sha256.Sum256(fmt.Append(nil, dir, workspace, race))
	path := filepath.Join(cache, "build", fmt.Sprintf("%x", variant[:6]), filepath.Base(dir))
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return "", err
	}
	staging, err := os.MkdirTemp(filepath.Dir(path), "staging-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(staging)

	// Finding the last result in place lets the go command skip the link step,
	// and the rename keeps a half-written file from being run.
	staged := filepath.Join(staging, filepath.Base(path))
	_ = os.Link(path, staged)
	cmd := exec.Command("go", "build", fmt.Sprintf("-race=%t", race), withoutDebugInfo, "-o", staged, ".")
	// A go command that is killed does not remove its work directory.
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOTMPDIR="+staging, "GOWORK="+workspace)
	if _, err := output(ctx, cmd); err != nil {
		return "", fmt.Errorf("building %s: %w", dir, err)
	}
	return path, os.Rename(staged, path)
}

// workspaceFor returns the value of GOWORK for a program. If we run on the newest
// dependencies, so does the program, through the workspace of its own checkout.
func workspaceFor(dir string) string {
	if ours := os.Getenv("GOWORK"); ours != "" && ours != "off" {
		if root, ok := above(dir, "test/newest.work"); ok {
			return filepath.Join(root, "test/newest.work")
		}
	}
	return "off"
}

// buildEtcd returns the path of etcd. It is built once for each version, and all
// checkouts share it.
func buildEtcd(ctx context.Context, progress io.Writer) (string, error) {
	root, err := checkout()
	if err != nil {
		return "", err
	}
	goCommand := func(args ...string) (string, error) {
		cmd := exec.Command("go", args...)
		cmd.Dir = filepath.Join(root, "test")
		return output(ctx, cmd)
	}
	version, err := goCommand("list", "-m", "-f", "{{.Version}}", "go.etcd.io/etcd/server/v3")
	if err != nil {
		return "", fmt.Errorf("finding etcd's version: %w", err)
	}
	dir, err := fetchOnce(ctx, "etcd-"+version, func(_ context.Context, dir string, progress io.Writer) error {
		return announce(progress, "Building etcd (first run only)", func() error {
			_, err := goCommand("build", "-race=false", "-tags=etcd", withoutDebugInfo, "-o", filepath.Join(dir, "etcd"), "./cmd/etcd")
			return err
		})
	}, progress)
	if err != nil {
		return "", fmt.Errorf("building etcd: %w", err)
	}
	return filepath.Join(dir, "etcd"), nil
}

// output runs cmd and returns what it printed. An error has its standard error.
func output(ctx context.Context, cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := process.Run(ctx, cmd); err != nil {
		return "", fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(stdout.String()), nil
}

// checkout looks above this source file, and then above the working directory,
// because -trimpath leaves only the latter.
func checkout() (string, error) {
	_, file, _, _ := runtime.Caller(0)
	cwd, _ := os.Getwd()
	for _, start := range []string{file, cwd} {
		if root, ok := above(start, "test/harness"); ok {
			return root, nil
		}
	}
	return "", errors.New("cannot find the stepdown checkout: run this from inside it")
}

// above returns the nearest directory, from dir upwards, that has this relative path.
func above(dir, path string) (string, bool) {
	for ; filepath.IsAbs(dir) && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, path)); err == nil {
			return dir, true
		}
	}
	return "", false
}
