// Package filewatch notices when the content of a file changes.
//
// It polls. A mounted Secret or ConfigMap changes by the swap of a symbolic link
// further up the path, of which a watch on the file hears nothing.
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

	"github.com/stepdown/stepdown/lifecycle"
)

const pollInterval = 500 * time.Millisecond

// A Watcher holds what some files contained when it was made.
type Watcher struct {
	files []file
}

type file struct {
	path   string
	digest digest
}

// A digest is zero for a file that does not exist.
type digest [sha256.Size]byte

// New reads the files. One that is missing is watched for its arrival.
func New(paths ...string) (*Watcher, error) {
	w := &Watcher{}
	for _, path := range paths {
		if path == "" {
			return nil, fmt.Errorf("%w: the name of a file to watch is empty: give its path", lifecycle.ErrUsage)
		}
		sum, err := read(path)
		if err != nil {
			return nil, fmt.Errorf("%w: cannot watch %q: %w: name a file that this process can read", lifecycle.ErrUsage, path, err)
		}
		w.files = append(w.files, file{path, sum})
	}
	return w, nil
}

// Wait returns the path of a file that is no longer as [New] found it, or the
// error of ctx. A file that cannot be read for the moment has not changed.
func (w *Watcher) Wait(ctx context.Context) (path string, err error) {
	poll := time.NewTicker(pollInterval)
	defer poll.Stop()

	// It takes two polls in a row, since a file that is being rewritten with the
	// same content is empty or missing for an instant.
	differed := make([]bool, len(w.files))
	for {
		for i, f := range w.files {
			sum, err := read(f.path)
			differs := err == nil && sum != f.digest
			if differs && differed[i] {
				return f.path, nil
			}
			differed[i] = differs
		}
		select {
		case <-poll.C:
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
}

func read(path string) (digest, error) {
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
