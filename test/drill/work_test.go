package drill_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAPassTakesWorkOnTheChurnedObject(t *testing.T) {
	t.Parallel()
	for quirk, says := range map[string][]string{
		"heartbeat": {"did no work on the churned objects while it led", "configmaps"},
		"once":      {"wrote nothing while it led"},
		"conflict":  {"409 Conflict", "--churn-period"},
	} {
		t.Run(quirk, func(t *testing.T) {
			t.Parallel()
			s := newSite(t)
			start(t, nil, s.cluster, s.work, []string{"--only=term"}, quirky(t, quirk)).exits(1, append(says, "INCONCLUSIVE term")...)
		})
	}
	t.Run("slow, with a slower churn", func(t *testing.T) {
		t.Parallel()
		s := newSite(t)
		start(t, nil, s.cluster, s.work, []string{"--only=term", "--churn-period=4s"}, quirky(t, "slow")).exits(0, "1 passed")
	})
}

func TestTheHostNameAndPortsInFilesAndVariablesNeedNoChange(t *testing.T) {
	t.Parallel()
	s, logs := newSite(t), filepath.Join(t.TempDir(), "logs")
	config := "{file:" + save(t, "config.txt", "127.0.0.1:{port}") + "}"
	start(t, nil, s.cluster, s.work, []string{"--only=term", "--logs", logs, "--env=ADDRESS=127.0.0.1:{port}"}, quirky(t, "owner", config)).
		exits(0, "1 passed", "The drills that were not run: kill, freeze")
	for _, name := range []string{"term-a.log", "term-b.log"} {
		if log, err := os.ReadFile(filepath.Join(logs, name)); strings.Count(string(log), "listening on 127.0.0.1:") != 2 {
			t.Errorf("%s has %q, %v", name, log, err)
		}
	}
}

func TestACounterThatTheServerDropsIsAnError(t *testing.T) {
	t.Parallel()
	churn := save(t, "status.yaml", "apiVersion: v1\nkind: ResourceQuota\nmetadata: {name: x}\nstatus: {used: {pods: \"{n}\"}}")
	start(t, nil, newSite(t).cluster, []string{"--churn", churn}, quirky(t, "owner")).exits(2, "the server ignores the field that has {n}")
}
