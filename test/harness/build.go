package harness

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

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

// build compiles the main package in dir, which is absolute or relative to the root
// of the checkout, and returns the path of the executable. Several processes may
// build the same package at once.
func build(ctx context.Context, dir string, race bool) (string, error) {
	root, err := checkout()
	if err != nil {
		return "", err
	}
	cache, err := CacheDir()
	if err != nil {
		return "", err
	}
	variant := sha256.Sum256(fmt.Append(nil, root, dir, race))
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
	var output bytes.Buffer
	cmd := exec.Command("go", "build", fmt.Sprintf("-race=%t", race), "-o", staged, ".")
	if cmd.Dir = dir; !filepath.IsAbs(dir) {
		cmd.Dir = filepath.Join(root, dir)
	}
	// A go command that is killed does not remove its work directory.
	cmd.Env = append(os.Environ(), "GOTMPDIR="+staging)
	if filepath.IsAbs(dir) {
		cmd.Env = append(cmd.Env, "GOWORK=off") // another checkout is not in our workspace
	}
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := process.Run(ctx, cmd); err != nil {
		return "", fmt.Errorf("building %s: %w\n%s", dir, err, &output)
	}
	return path, os.Rename(staged, path)
}

// checkout looks above this source file, and then above the working directory,
// because -trimpath leaves only the latter.
func checkout() (string, error) {
	_, file, _, _ := runtime.Caller(0)
	cwd, _ := os.Getwd()
	for _, dir := range []string{file, cwd} {
		for ; filepath.IsAbs(dir) && dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
			if _, err := os.Stat(filepath.Join(dir, "test", "harness")); err == nil {
				return dir, nil
			}
		}
	}
	return "", errors.New("cannot find the stepdown checkout: run this from inside it")
}
