// Package drill_test runs the command stepdown-drill as its users do.
package drill_test

import (
	"bytes"
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/controlplane"
	"github.com/stepdown/stepdown/internal/drill/process"
	"github.com/stepdown/stepdown/test/harness"
)

const command harness.Program = "cmd/stepdown-drill"

var (
	ours  = []harness.Program{harness.DemoOperator, harness.ControllerRuntime}
	peers = []harness.Program{harness.ClientGo, harness.StockManager}
)

func TestMain(m *testing.M) {
	if quirk := os.Getenv(quirkVariable); quirk != "" {
		if err := runQuirky(quirk); err != nil {
			log.Fatal(err)
		}
		return
	}
	harness.Main(m, controlplane.Options{}, slices.Concat(ours, peers, []harness.Program{command})...)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func build(t *testing.T, program harness.Program) string {
	t.Helper()
	path, err := program.Build(t.Context())
	must(t, err)
	return path
}

// operator returns the end of a command line that drills a program.
func operator(t *testing.T, program harness.Program, args ...string) []string {
	return append([]string{"--", build(t, program), "--metrics-bind-address=127.0.0.1:{port}", "--health-probe-bind-address=127.0.0.1:{port}"}, args...)
}

func save(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	must(t, os.WriteFile(path, []byte(text), 0o700))
	return path
}

// A site is a namespace of the shared control plane, for one run of the command.
type site struct {
	namespace, target string
	// cluster has the flag that names it, and work those that give the mirror job work.
	cluster, work []string
}

func newSite(t *testing.T) site {
	namespace, err := harness.ControlPlane().Client().CoreV1().Namespaces().
		Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "drill-"}}, metav1.CreateOptions{})
	must(t, err)
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	must(t, controlplane.WriteKubeconfig(kubeconfig, harness.ControlPlane().Config(), namespace.Name))

	s := site{namespace: namespace.Name, target: namespace.Name + "-shop", cluster: []string{"--kubeconfig", kubeconfig}}
	for flag, name := range map[string]string{"--apply": "namespace.yaml", "--churn": "source.yaml"} {
		text, err := os.ReadFile(filepath.Join("testdata", name))
		must(t, err)
		s.work = append(s.work, flag, save(t, name, strings.ReplaceAll(string(text), "shop", s.target)))
	}
	return s
}

// A run is one process of the command.
type run struct {
	t *testing.T
	*process.Process
	stdout, stderr output
	// temp is its TMPDIR.
	temp string
}

type output struct {
	mu   sync.Mutex
	text bytes.Buffer
	// last, if set, is the text after which the reader goes away, as tee does at Ctrl-C.
	last string
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.text.Write(p); o.last != "" && strings.Contains(o.text.String(), o.last) {
		return len(p), os.ErrClosed
	}
	return len(p), nil
}

func (o *output) closeAfter(text string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.last = text
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

// start starts the command with nothing in its environment but env.
func start(t *testing.T, env []string, args ...[]string) *run {
	r := &run{t: t, temp: t.TempDir()}
	cmd := exec.Command(build(t, command), slices.Concat(args...)...)
	cmd.Env = append([]string{"TMPDIR=" + r.temp, "GORACE=atexit_sleep_ms=0"}, env...)
	cmd.Stdout, cmd.Stderr = &r.stdout, &r.stderr
	var err error
	r.Process, err = process.Start(cmd)
	must(t, err)
	t.Cleanup(func() {
		if r.Kill(); t.Failed() {
			t.Logf("standard error:\n%s\nstandard output:\n%.6000s", &r.stderr, &r.stdout)
		}
	})
	return r
}

// awaitProgress waits until the command has reported a step.
func (r *run) awaitProgress(text string) {
	r.t.Helper()
	for !strings.Contains(r.stderr.String(), text) {
		select {
		case <-r.Done():
			r.t.Fatalf("it exited before it said %q", text)
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// exits waits for the command, and checks its code, its words and that it left no file.
func (r *run) exits(want int, says ...string) {
	r.t.Helper()
	if code := r.ExitCode(); code != want {
		r.t.Fatalf("the exit code is %d, want %d", code, want)
	}
	all := strings.Join(strings.Fields(r.stderr.String()+r.stdout.String()), " ")
	for _, text := range says {
		if !strings.Contains(all, text) {
			r.t.Errorf("it did not say %q", text)
		}
	}
	for _, text := range []string{"DATA RACE", "\x1b", harness.ControlPlane().Config().BearerToken} {
		if strings.Contains(all, text) {
			r.t.Errorf("it said %q", text)
		}
	}
	if left, err := os.ReadDir(r.temp); len(left) > 0 || err != nil {
		r.t.Errorf("it left files behind: %v, %v", left, err)
	}
}

// results is the output of --json, as a script would read it.
type results struct {
	Verdict string
	Leases  []struct {
		Name                string
		DurationSeconds     float64
		RenewedEverySeconds *float64
	}
	Drills []struct {
		Name, Verdict      string
		HandoverGapSeconds *float64
		ExitCode           *int
		Findings           []struct{ Kind, What, Why, Fix string }
	}
}

func (r *run) results() (found results) {
	r.t.Helper()
	must(r.t, json.Unmarshal([]byte(r.stdout.String()), &found))
	return found
}
