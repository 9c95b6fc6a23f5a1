// Package filewatch notices when the content of a file changes.
//
// It polls instead of using inotify. The kubelet updates a mounted Secret or
// ConfigMap by replacing a symbolic link higher up the path, and a watch on the
// file itself gets no event for that.
package filewatch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stepdown/stepdown/lifecycle"
)

// Interval is the time between two reads of a file.
const Interval = 500 * time.Millisecond

// Poll calls check immediately and then once per [Interval], until check returns
// true or ctx ends. In the second case it returns the error of ctx.
func Poll(ctx context.Context, check func() (done bool)) error {
	return wait.PollUntilContextCancel(ctx, Interval, true, func(context.Context) (bool, error) { return check(), nil })
}

// A Watcher compares files with the content that they had when it was created.
type Watcher struct {
	files []file
}

type file struct {
	path   string
	digest digest
}

// A digest is the hash of a file's content, or zero if the file does not exist.
type digest [sha256.Size]byte

// New records the current content of the files. If a file does not exist, its
// creation counts as a change.
func New(paths ...string) (*Watcher, error) {
	w := &Watcher{}
	for _, path := range paths {
		if path == "" {
			return nil, fmt.Errorf("%w: the name of a file to watch is empty: give its path", lifecycle.ErrUsage)
		}
		sum, err := digestOf(path)
		if err != nil {
			return nil, fmt.Errorf("%w: cannot watch %q: %w: name a file that this process can read", lifecycle.ErrUsage, path, err)
		}
		w.files = append(w.files, file{path, sum})
	}
	return w, nil
}

// Wait blocks until a file differs from what [New] recorded, and returns its
// path. If ctx ends first, it returns the error of ctx. A file that exists but
// cannot be read counts as unchanged.
func (w *Watcher) Wait(ctx context.Context) (path string, err error) {
	// A file must differ in two consecutive polls, because a file that is being
	// rewritten with the same content is briefly empty or missing.
	differedBefore := make([]bool, len(w.files))
	err = Poll(ctx, func() bool {
		for i, f := range w.files {
			sum, err := digestOf(f.path)
			differs := err == nil && sum != f.digest
			if differs && differedBefore[i] {
				path = f.path
				return true
			}
			differedBefore[i] = differs
		}
		return false
	})
	return path, err
}

func digestOf(path string) (digest, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return digest{}, nil
	case err != nil:
		return digest{}, err
	case !info.Mode().IsRegular(): // opening a pipe would block
		return digest{}, errors.New("it is not a regular file")
	}
	f, err := os.Open(path)
	if err != nil {
		return digest{}, err
	}
	defer f.Close()
	hash := sha256.New()
	_, err = io.Copy(hash, f)
	return digest(hash.Sum(nil)), err
}
