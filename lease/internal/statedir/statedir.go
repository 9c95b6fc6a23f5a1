// Package statedir lets a restarted process prove that its predecessor is dead.
//
// A process locks a file in the directory, and keeps it locked for the rest of its
// life. Only the process with that file lock records its identities there. The
// kernel frees the lock when the process dies and at no other time, so whoever gets
// the lock next knows that every recorded identity belongs to a dead process.
package statedir

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/gofrs/flock"
	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/clip"
)

const (
	stateVersion = 1

	// maxIdentities is large enough to remember the last holder through a long
	// crash loop. If it is forgotten, its Lease has to expire.
	maxIdentities = 256
	maxStateBytes = 1 << 20
	maxStateName  = 200
)

// heldLocks keeps each file lock reachable. Otherwise the garbage collector would
// close the file, and free the lock while the process is alive.
var heldLocks sync.Map

// A Dir is a state directory that this process has locked for one Lease.
//
// A nil Dir knows no predecessors and records nothing.
type Dir struct {
	logger     klog.Logger
	lock       *flock.Flock
	path       string
	identities []string
}

type stateFile struct {
	Version    int      `json:"version"`
	Identities []string `json:"identities"`
}

// Open locks the files of the named Lease in dir. It returns nil if dir is empty.
// If it cannot get the lock, it logs why and returns nil too, because a replica
// without a state directory still works as an ordinary standby.
func Open(logger klog.Logger, dir, namespace, leaseName string) *Dir {
	if dir == "" {
		return nil
	}
	name := namespace + "_" + leaseName
	if len(name) > maxStateName {
		name = fmt.Sprintf("%s_%.8x", name[:maxStateName], sha256.Sum256([]byte(name)))
	}
	base := filepath.Join(dir, name)
	d := &Dir{logger: logger, lock: flock.New(base + ".lock"), path: base + ".json"}

	switch locked, err := d.takeLock(); {
	case err != nil:
		logger.Info("Warning: cannot lock the state directory, so a restart will wait for the Lease to expire: make it a writable local directory", "path", d.lock.Path(), "err", err)
		return nil
	case !locked:
		logger.Info("Another process has locked the state directory, so this one is an ordinary standby", "path", d.lock.Path())
		return nil
	}
	heldLocks.Store(d.lock, nil)

	if err := d.load(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		logger.Info("Warning: ignoring the state file, so a predecessor's Lease must expire first", "path", d.path, "err", clip.Error(err))
	}
	return d
}

func (d *Dir) takeLock() (bool, error) {
	if err := os.MkdirAll(filepath.Dir(d.path), 0o700); err != nil {
		return false, err
	}
	if _, err := os.Stat(d.lock.Path()); errors.Is(err, fs.ErrNotExist) {
		// If someone deleted the lock file, a living process may still have it locked.
		// Locking a new file proves nothing about that process, so forget its identities.
		if err := os.Remove(d.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return false, err
		}
	}
	return d.lock.TryLock()
}

func (d *Dir) load() error {
	file, err := os.Open(d.path)
	if err != nil {
		return err
	}
	defer file.Close()
	var state stateFile
	switch err := json.NewDecoder(io.LimitReader(file, maxStateBytes)).Decode(&state); {
	case errors.Is(err, io.EOF):
		return errors.New("it is empty")
	case err != nil:
		return fmt.Errorf("it is corrupt: %w", err)
	case state.Version != stateVersion:
		return fmt.Errorf("it has format version %d, and this release reads version %d", state.Version, stateVersion)
	}
	d.identities = state.Identities
	return nil
}

// Predecessors returns the identities of the dead processes that had the lock
// before this one. Call it before the first Record.
func (d *Dir) Predecessors() []string {
	if d == nil {
		return nil
	}
	return slices.Clone(d.identities)
}

// Record notes that identity belongs to this process. Call it before the identity
// is written to a lock.
func (d *Dir) Record(identity string) {
	if d == nil {
		return
	}
	d.identities = append(d.identities, identity)
	d.identities = d.identities[max(0, len(d.identities)-maxIdentities):]
	if err := d.save(); err != nil {
		d.logger.Info("Warning: cannot write the state file, so a restart will wait for the Lease to expire", "path", d.path, "err", err)
	}
}

// SimulateExit frees the file lock, as the kernel does when a process dies. It is
// for tests only: calling it in a process that may still write breaks the proof.
func (d *Dir) SimulateExit() {
	if d != nil {
		heldLocks.Delete(d.lock)
		_ = d.lock.Unlock()
	}
}

// save replaces the state file. It does not sync, because the file only has to
// survive the process, and not the machine.
func (d *Dir) save() error {
	held, err := d.lock.Stat()
	if err != nil {
		return err
	}
	if named, err := os.Stat(d.lock.Path()); err != nil || !os.SameFile(held, named) {
		return errors.New("its lock file was deleted or replaced")
	}
	data, err := json.Marshal(stateFile{stateVersion, d.identities})
	if err != nil {
		return err
	}
	if err := os.WriteFile(d.path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(d.path+".new", d.path)
}
