//go:build unix

package drill_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stepdown/stepdown/test/harness"
)

// This is the one test with the command's own control plane, so it also applies a whole chart.
func TestCtrlCLeavesNoProcessBehind(t *testing.T) {
	t.Parallel()
	// Each program starts through a script that notes its process id.
	assets, onPath, programs := t.TempDir(), t.TempDir(), harness.ControlPlane().Programs()
	ids := filepath.Join(assets, "ids")
	for name, path := range map[string]string{"etcd": programs.Etcd, "kube-apiserver": programs.APIServer, "operator": build(t, harness.ClientGo)} {
		must(t, os.WriteFile(filepath.Join(assets, name), fmt.Appendf(nil, "#!/bin/sh\necho $$ >>'%s'\nexec '%s' \"$@\"\n", ids, path), 0o700))
	}
	must(t, os.Rename(filepath.Join(assets, "etcd"), filepath.Join(onPath, "etcd")))
	r := start(t, []string{"KUBEBUILDER_ASSETS=" + assets, "PATH=" + onPath},
		[]string{"--apply=testdata/chart.yaml", "--churn=testdata/source.yaml", "--only=freeze", "--", filepath.Join(assets, "operator")})
	r.awaitProgress("froze a")
	must(t, r.Signal(os.Interrupt))
	r.exits(130, "Interrupted", "Created the namespace gadget-system", "Left out Certificate serving",
		"Left out ValidatingWebhookConfiguration gadgets", "Left out the conversion webhook of CustomResourceDefinition gadgets.example.com")
	if strings.Contains(r.stderr.String(), "Left out Gadget") {
		t.Error("it left out an object whose CRD the chart has")
	}

	noted, err := os.ReadFile(ids)
	must(t, err)
	if n := len(strings.Fields(string(noted))); n != 4 {
		t.Errorf("it started %d processes, want etcd, kube-apiserver and two replicas", n)
	}
	for id := range strings.FieldsSeq(string(noted)) {
		pid, err := strconv.Atoi(id)
		must(t, err)
		if err := syscall.Kill(pid, 0); !errors.Is(err, syscall.ESRCH) {
			t.Errorf("process %d is still there: %v", pid, err)
		}
	}
}

func TestCtrlCCleansUpAnotherClusterThoughNobodyReadsTheProgress(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	r := start(t, nil, s.cluster, s.work, []string{"--only=freeze"}, operator(t, harness.ClientGo))
	r.stderr.closeAfter("froze a")
	r.awaitProgress("froze a")
	must(t, r.Signal(os.Interrupt))
	r.exits(130)
	s.expectCleanedUp(t)
	start(t, nil, s.cluster, s.work, operator(t, harness.ClientGo)).exits(2, "Namespace "+s.target+": it is still being deleted")
}

// The first replica of the second run begins by freeing the Lease of its dead predecessor.
func TestARunAfterOneThatWasKilled(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	demo := operator(t, harness.DemoOperator, "--leader-elect-state-dir="+t.TempDir())
	killed := start(t, nil, s.cluster, demo)
	killed.awaitProgress("a leads")
	killed.Kill()
	start(t, nil, s.cluster, s.work, []string{"--only=term"}, demo).exits(0, "lasts 15 s", "1 drill: 1 passed")
}
