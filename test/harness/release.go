package harness

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
)

// A Release is the commit of an earlier release of stepdown.
type Release string

// The releases with which this checkout must be able to share a Lease.
const (
	// FirstRelease writes no annotation to the Lease.
	FirstRelease Release = "bfaa975"
	LastRelease  Release = "420fa46"
)

// Program builds a program as it was in the release. That needs the repository's
// history, so only the soak tests may call it.
func (r Release) Program(ctx context.Context, p Program) (Program, error) {
	dir, err := fetchOnce(ctx, "release-"+string(r), r.unpack, os.Stderr)
	if err != nil {
		return "", err
	}
	p = Program(filepath.Join(dir, string(p)))
	_, err = p.Build(ctx)
	return p, err
}

func (r Release) unpack(ctx context.Context, dir string, _ io.Writer) error {
	root, err := checkout()
	if err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o750); err != nil {
		return err
	}
	archive := filepath.Join(dir, "release.tar")
	defer os.Remove(archive)
	if _, err := output(ctx, exec.Command("git", "-C", root, "archive", "--output", archive, string(r))); err != nil {
		return fmt.Errorf("this checkout lacks commit %s, so clone the repository with its history: %w", r, err)
	}
	_, err = output(ctx, exec.Command("tar", "-xf", archive, "-C", dir))
	return err
}
