package lease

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
)

const (
	stateVersion = 1

	// maxIdentities lets the last holder be remembered through a long crash
	// loop. Forgetting it only means waiting for its Lease to expire.
	maxIdentities = 256
	maxStateBytes = 1 << 20
	maxStateName  = 200
)

// heldLocks keeps file locks from being collected, and so closed, while the
// process lives. That they last exactly that long is the whole proof.
var heldLocks sync.Map

// A stateDir proves that earlier holders of a Lease are dead. Only the process
// that has the file lock records identities, and it has the lock until it dies.
//
// A nil stateDir knows of nobody and records nothing. Every fault leads there,
// because without the proof a replica is merely an ordinary standby.
type stateDir struct {
	lock       *flock.Flock
	path       string
	identities []string
}

type stateFile struct {
	Version    int      `json:"version"`
	Identities []string `json:"identities"`
}

func openStateDir(logger klog.Logger, opts Options) *stateDir {
	if opts.StateDir == "" {
		return nil
	}
	name := opts.Namespace + "_" + opts.Name
	if len(name) > maxStateName {
		name = fmt.Sprintf("%s_%.8x", name[:maxStateName], sha256.Sum256([]byte(name)))
	}
	base := filepath.Join(opts.StateDir, name)
	s := &stateDir{lock: flock.New(base + ".lock"), path: base + ".json"}

	switch locked, err := s.takeLock(); {
	case err != nil:
		logger.Info("Warning: cannot lock the state directory, so a restart will wait for the Lease to expire: make it a writable local directory", "path", s.lock.Path(), "err", err)
		return nil
	case !locked:
		logger.Info("Another process has locked the state directory, so this one is an ordinary standby", "path", s.lock.Path())
		return nil
	}
	heldLocks.Store(s.lock, nil)

	if err := s.load(); err != nil && !errors.Is(err, fs.ErrNotExist) {
		logger.Info("Warning: ignoring the state file, so a predecessor's Lease must expire first", "path", s.path, "err", clipError(err))
	}
	return s
}

func (s *stateDir) takeLock() (bool, error) {
	if err := os.MkdirAll(filepath.Dir(s.path), 0o700); err != nil {
		return false, err
	}
	if _, err := os.Stat(s.lock.Path()); errors.Is(err, fs.ErrNotExist) {
		// A new lock file says nothing about whoever holds a deleted one.
		if err := os.Remove(s.path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return false, err
		}
	}
	return s.lock.TryLock()
}

func (s *stateDir) load() error {
	file, err := os.Open(s.path)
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
	s.identities = state.Identities
	return nil
}

// predecessors must be asked before the first record.
func (s *stateDir) predecessors() []string {
	if s == nil {
		return nil
	}
	return slices.Clone(s.identities)
}

// record must precede any write that names identity.
func (s *stateDir) record(logger klog.Logger, identity string) {
	if s == nil {
		return
	}
	s.identities = appendBounded(s.identities, identity)
	if err := s.save(); err != nil {
		logger.Info("Warning: cannot write the state file, so a restart will wait for the Lease to expire", "path", s.path, "err", err)
	}
}

// save does not sync: the file has to outlive a process, not the machine.
func (s *stateDir) save() error {
	held, err := s.lock.Stat()
	if err != nil {
		return err
	}
	if named, err := os.Stat(s.lock.Path()); err != nil || !os.SameFile(held, named) {
		return errors.New("its lock file was deleted or replaced")
	}
	data, err := json.Marshal(stateFile{stateVersion, s.identities})
	if err != nil {
		return err
	}
	if err := os.WriteFile(s.path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(s.path+".new", s.path)
}

func appendBounded(identities []string, identity string) []string {
	identities = append(identities, identity)
	return identities[max(0, len(identities)-maxIdentities):]
}
