package lease

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"k8s.io/klog/v2"
)

// A place is a state directory, and the log of the processes that use it.
type place struct {
	journal
	t   *testing.T
	dir string
}

func newPlace(t *testing.T) *place { return &place{t: t, dir: t.TempDir()} }

func (p *place) file(extension string) string { return filepath.Join(p.dir, "ns_operator"+extension) }

// start is a process that records identity, and returns whom it knows to be dead.
func (p *place) start(lease, identity string) (_ *stateDir, dead string) {
	logger := klog.FromContext(p.into(p.t.Context()))
	s := openStateDir(logger, Options{Namespace: "ns", Name: lease, StateDir: p.dir})
	if s != nil {
		p.t.Cleanup(s.die)
	}
	dead = strings.Join(s.predecessors(), " ")
	s.record(logger, identity)
	return s, dead
}

func TestStateFile(t *testing.T) {
	for _, c := range []struct{ content, dead, log string }{
		{`{"version":1,"identities":["a_1","a_2"]}`, "a_1 a_2", ""},
		{"", "", "it is empty"},
		{`{"version":1,"identities":["a_1"`, "", "it is corrupt"},
		{`{"version":1,"identities":["` + strings.Repeat("a", maxStateBytes) + `"]}`, "", "it is corrupt"},
		{`{"version":2,"identities":["a_1"]}`, "", "format version 2"},
	} {
		p := newPlace(t)
		must(t, os.WriteFile(p.file(".lock"), nil, 0o600))
		must(t, os.WriteFile(p.file(".json"), []byte(c.content), 0o600))
		s, dead := p.start("operator", "b")
		want(t, "dead", dead, c.dead)
		if c.log != "" {
			p.wantOnce(t, c.log)
		}

		s.die()
		_, dead = p.start("operator", "c")
		want(t, "dead after a second restart", dead, strings.TrimSpace(c.dead+" b"))
	}
}

func TestLivingProcessIsNotTakenForDead(t *testing.T) {
	p := newPlace(t)
	p.start("operator", "a")
	runtime.GC()
	_, dead := p.start("operator", "b")
	want(t, "dead", dead, "")
	p.wantOnce(t, "Another process has locked the state directory")

	for _, lease := range []string{"another", strings.Repeat("n", 252) + "1", strings.Repeat("n", 252) + "2"} {
		s, dead := p.start(lease, "a")
		want(t, "another Lease has its own lock", s != nil && dead == "", true)
	}
}

func TestDeletedLockFileProvesNothing(t *testing.T) {
	p := newPlace(t)
	a, _ := p.start("operator", "a")
	must(t, os.Remove(p.file(".lock")))
	b, dead := p.start("operator", "b")
	want(t, "dead", dead, "")

	a.record(klog.FromContext(p.into(t.Context())), "a again")
	p.wantOnce(t, "its lock file was deleted or replaced")
	b.die()
	_, dead = p.start("operator", "c")
	want(t, "dead", dead, "b")
}

func TestCrashLoopRemembersTheLastHolder(t *testing.T) {
	p := newPlace(t)
	for life := range maxIdentities + 2 {
		s, dead := p.start("operator", fmt.Sprint("life", life))
		want(t, "remembers the first", strings.Contains(dead, "life0"), 0 < life && life <= maxIdentities)
		s.die()
	}
}

// Permissions do not stop root, so files and directories stand in the way.
func TestUnwritableStateDir(t *testing.T) {
	p := newPlace(t)
	must(t, os.Mkdir(p.file(".json.new"), 0o700))
	p.start("operator", "a")
	p.wantOnce(t, "cannot write the state file")

	p.dir = filepath.Join(p.file(".lock"), "below a file")
	s, _ := p.start("operator", "a")
	want(t, "state", s, nil)
	p.wantOnce(t, "cannot lock the state directory")
}
