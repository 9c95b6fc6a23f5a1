package statedir

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lease/internal/check"
)

// A fixture is a state directory, and the log of the processes that use it.
type fixture struct {
	check.Log
	t   *testing.T
	dir string
}

func newFixture(t *testing.T) *fixture { return &fixture{t: t, dir: t.TempDir()} }

func (p *fixture) file(extension string) string { return filepath.Join(p.dir, "ns_operator"+extension) }

// start acts as a new process that records identity. It returns the identities that
// the process knows to be dead.
func (p *fixture) start(lease, identity string) (_ *Dir, dead string) {
	logger := klog.FromContext(p.Into(p.t.Context()))
	s := Open(logger, p.dir, "ns", lease)
	if s != nil {
		p.t.Cleanup(s.SimulateExit)
	}
	dead = strings.Join(s.Predecessors(), " ")
	s.Record(identity)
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
		p := newFixture(t)
		check.NoError(t, os.WriteFile(p.file(".lock"), nil, 0o600))
		check.NoError(t, os.WriteFile(p.file(".json"), []byte(c.content), 0o600))
		s, dead := p.start("operator", "b")
		check.Equal(t, "dead", dead, c.dead)
		if c.log != "" {
			p.WantOnce(t, c.log)
		}

		s.SimulateExit()
		_, dead = p.start("operator", "c")
		check.Equal(t, "dead after a second restart", dead, strings.TrimSpace(c.dead+" b"))
	}
}

func TestLivingProcessIsNotTakenForDead(t *testing.T) {
	p := newFixture(t)
	p.start("operator", "a")
	runtime.GC()
	_, dead := p.start("operator", "b")
	check.Equal(t, "dead", dead, "")
	p.WantOnce(t, "Another process has locked the state directory")

	for _, lease := range []string{"another", strings.Repeat("n", 252) + "1", strings.Repeat("n", 252) + "2"} {
		s, dead := p.start(lease, "a")
		check.Equal(t, "another Lease has its own lock", s != nil && dead == "", true)
	}
}

func TestDeletedLockFileProvesNothing(t *testing.T) {
	p := newFixture(t)
	a, _ := p.start("operator", "a")
	check.NoError(t, os.Remove(p.file(".lock")))
	b, dead := p.start("operator", "b")
	check.Equal(t, "dead", dead, "")

	a.Record("a again")
	p.WantOnce(t, "its lock file was deleted or replaced")
	b.SimulateExit()
	_, dead = p.start("operator", "c")
	check.Equal(t, "dead", dead, "b")
}

func TestCrashLoopRemembersTheLastHolder(t *testing.T) {
	p := newFixture(t)
	for life := range maxIdentities + 2 {
		s, dead := p.start("operator", fmt.Sprint("life", life))
		check.Equal(t, "remembers the first", strings.Contains(dead, "life0"), 0 < life && life <= maxIdentities)
		s.SimulateExit()
	}
}

// Permissions do not stop root, so this test puts files and directories in the way.
func TestUnwritableStateDir(t *testing.T) {
	p := newFixture(t)
	check.NoError(t, os.Mkdir(p.file(".json.new"), 0o700))
	p.start("operator", "a")
	p.WantOnce(t, "cannot write the state file")

	p.dir = filepath.Join(p.file(".lock"), "below a file")
	s, _ := p.start("operator", "a")
	check.Equal(t, "state", s, nil)
	p.WantOnce(t, "cannot lock the state directory")
}
