package stepdowntest_test

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/stepdowntest"
)

const childVariable = "STEPDOWNTEST_CHILD"

type replica = stepdowntest.Replica

func hang(context.Context) error { <-make(chan struct{}); return nil }

func poll(context.Context) error {
	for {
		time.Sleep(time.Second)
	}
}

func leak(ctx context.Context) error {
	go hang(ctx) //nolint:errcheck // it never returns
	return idle(ctx)
}

// leaveWorker does not wait for its worker, which needs a second to stop.
func leaveWorker(ctx context.Context) error {
	go func() { <-ctx.Done(); time.Sleep(time.Second) }()
	return idle(ctx)
}

func lockTwice(ctx context.Context) error {
	var mu sync.Mutex
	mu.Lock()
	<-ctx.Done()
	mu.Lock()
	return nil
}

type neverSyncs struct{ lifecycle.Cache }

func (neverSyncs) Run(ctx context.Context, report func(error)) error {
	report(errBoom)
	return idle(ctx)
}

// leads is a test that runs loop under the name "sync", and then takes the given steps.
func leads(loop func(context.Context) error, steps ...func(*replica)) func(*replica) {
	return func(r *replica) {
		r.Lead("sync", loop)
		r.Lead("innocent", idle)
		r.Win()
		for _, step := range steps {
			step(r)
		}
	}
}

// addsBrokenGroup is like leads, with a group whose setup always fails.
func addsBrokenGroup(steps ...func(*replica)) func(*replica) {
	return func(r *replica) {
		_ = r.Group("broken", nil, func(context.Context, *lifecycle.Group) error { return errBoom }) // the name is free
		leads(idle, steps...)(r)
	}
}

var (
	lose, terminate, win = (*replica).Lose, (*replica).Terminate, (*replica).Win
	rejoin               = lifecycle.Options{Rejoin: true}
)

const (
	hangs = `hang: \["sync"\] did not return in time .*\s+in "sync":\s+`
	leaks = `leak: goroutines started by \["sync"\] are still running .*\s+in "sync":\s+`
)

// These belong to no bubble, so waiting for one stops the fake clock.
var resume, resumed = make(chan struct{}), make(chan struct{})

// Each of these tests must fail, with one message that matches want.
var failures = map[string]struct {
	opts lifecycle.Options
	test func(*replica)
	want string
}{
	"hang_on_TERM":       {test: leads(hang, terminate), want: hangs + `\S+_test.hang\s+\S+failures_test.go:\d+`},
	"hang_on_loss":       {test: leads(hang, lose), want: hangs},
	"hang_before_rejoin": {rejoin, leads(hang, lose), hangs},
	"hang_at_the_end":    {test: leads(poll), want: hangs + `time.Sleep\s+\S+\s+\S+_test.poll`},
	"hang_despite_Err":   {test: leads(hang, func(r *replica) { r.Stop("asked"); _ = r.Err() }), want: hangs},
	"hang_in_a_child": {
		test: leads(func(ctx context.Context) error { lifecycle.Go(ctx, "child", hang); return idle(ctx) }),
		want: `hang: \["sync/child"\]`,
	},
	"hang_on_a_mutex": {test: leads(lockTwice), want: `(?s)still running after 3s of real time.*in "sync":.*Mutex.*_test.lockTwice`},

	"stall_and_go_on": {test: func(r *replica) { <-resume; close(resumed); r.Lose() }, want: "still running after 3s of real time"},

	"leak_on_TERM":       {test: leads(leak, terminate), want: leaks + `\S+_test.hang`},
	"leak_before_rejoin": {rejoin, leads(leaveWorker, lose, func(*replica) { time.Sleep(time.Hour) }), leaks},
	"leak_from_leader_init": {rejoin, func(r *replica) {
		r.Init("sync", func(context.Context) error { go time.Sleep(time.Minute); return nil })
		r.Win()
		r.Lose()
		time.Sleep(time.Hour)
	}, leaks},
	"leak_for_a_second": {test: leads(leaveWorker), want: leaks + `time.Sleep\s+\S+\s+\S+_test.leaveWorker`},
	"leak_in_the_test": {
		test: leads(idle, func(*replica) { go hang(context.Background()) }), //nolint:errcheck // it never returns
		want: `blocked for good .*\s+in the test:\s+\S+_test.hang`,
	},

	"error":        {test: leads(func(context.Context) error { return errBoom }), want: "the replica failed: sync: boom"},
	"panic":        {test: leads(func(context.Context) error { panic("oops") }), want: "the replica failed: sync: panic: oops"},
	"early_return": {test: leads(func(context.Context) error { return nil }), want: "the replica failed: sync: returned before it was asked to stop"},
	"error_on_loss": {
		test: leads(func(ctx context.Context) error { <-ctx.Done(); return errBoom }, lose),
		want: "the replica failed: sync: boom",
	},
	"test_waits_for_a_failed_loop": {
		test: leads(func(context.Context) error { return errBoom }, func(*replica) { _ = hang(context.Background()) }),
		want: `(?s)blocked for good .*in the test:.*the replica failed: sync: boom`,
	},

	"group_setup_fails":         {test: addsBrokenGroup(), want: `group "broken" is not running: its setup failed: boom`},
	"group_setup_fails_on_loss": {test: addsBrokenGroup(lose), want: `group "broken" is not running`},

	"cache_never_syncs": {test: func(r *replica) { r.Cache("pods", neverSyncs{}); r.Win() }, want: "has not joined the election .* pods: boom"},
	"own_elector":       {lifecycle.Options{Elector: struct{ lifecycle.Elector }{}}, win, "the options have an Elector"},
	"inside_a_bubble":   {test: win, want: "call it instead of synctest.Test"},
	"bad_options":       {lifecycle.Options{ShutdownTimeout: -1}, win, "the replica failed: bad usage: the shutdown timeout"},
	"never_started":     {test: func(r *replica) { r.Lead("sync", hang) }, want: "the replica never started"},
	"lose_first":        {test: lose, want: "Lose: the replica does not hold the Lease"},
	"win_twice":         {test: leads(idle, win), want: "Win: the replica already holds the Lease"},
	"win_after_exit":    {test: leads(idle, lose, win), want: "Win: the replica has exited"},
}

// The failing tests run in one child process, which must survive them all.
func TestFailuresAreReported(t *testing.T) {
	if os.Getenv(childVariable) != "" {
		runFailures(t)
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=5m")
	child.Env = append(os.Environ(), childVariable+"=1")
	output, err := child.CombinedOutput()
	if child.ProcessState.ExitCode() != 1 || strings.Contains(string(output), "DATA RACE") {
		t.Fatalf("the child ended with %v, want exit code 1 and no race:\n%s", err, output)
	}

	reports := map[string]string{}
	for report := range strings.SplitSeq(string(output), "--- FAIL: "+t.Name()+"/") {
		name, text, _ := strings.Cut(report, " ")
		reports[name] = text
	}
	anyMessage := regexp.MustCompile(`(?m)^ {8}\S+\.go:\d+: [A-Za-z][a-z]`) // a log line begins with a letter and a date
	for name, c := range failures {
		report := reports[name]
		if !regexp.MustCompile(c.want).MatchString(report) || len(anyMessage.FindAllString(report, -1)) != 1 || strings.Contains(report, `in "innocent"`) {
			t.Errorf("%s: want one message, which matches %s. Got:\n%s", name, c.want, report)
		}
	}
}

func runFailures(t *testing.T) {
	usual := *stepdowntest.StallLimit
	for name, c := range failures {
		if *stepdowntest.StallLimit = usual; name == "hang_on_a_mutex" || name == "stall_and_go_on" {
			*stepdowntest.StallLimit = 3 * time.Second
		}
		test := func(t *testing.T) {
			stepdowntest.Run(t, c.opts, func(_ *testing.T, r *replica) { c.test(r) })
		}
		if name == "inside_a_bubble" {
			t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
		} else {
			t.Run(name, test)
		}
	}
	// The stalled test goes on, although it has been reported. No event shows that its
	// mistake was ignored, so give the panic that it must not cause some time.
	close(resume)
	<-resumed
	time.Sleep(500 * time.Millisecond)
}
