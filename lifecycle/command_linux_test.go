package lifecycle_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"k8s.io/klog/v2"

	"github.com/stepdown/stepdown/lifecycle"
)

// tree is a command whose children are hard to stop: one ignores TERM, and one has left the
// process group. Each writes its process ID to the standard output.
const tree = `sh -c 'trap "" TERM; echo $$; exec sleep 600' & setsid sh -c 'echo $$; exec sleep 600' & echo $$; wait`

// startTree returns when the processes of a script have each printed their ID.
func startTree(ctx context.Context, script string, processes int) (*lifecycle.Cmd, []int, error) {
	cmd := lifecycle.Command(ctx, "sh", "-c", script)
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	pids := make([]int, processes)
	for i := 0; err == nil && i < processes; i++ {
		_, err = fmt.Fscanln(stdout, &pids[i])
	}
	return cmd, pids, err
}

// alive returns the processes that have not exited. A zombie has.
func alive(pids []int) []int {
	return slices.DeleteFunc(slices.Clone(pids), func(pid int) bool {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		return err != nil || bytes.Contains(stat, []byte(") Z "))
	})
}

func TestACommandsWholeTreeIsStoppedAtTheDeadline(t *testing.T) {
	r := lifecycle.New(lifecycle.Options{ShutdownTimeout: 5 * time.Second})
	result := make(chan string, 1)
	r.Lead("x", func(ctx context.Context) error {
		cmd, pids, err := startTree(ctx, tree, 3)
		if err != nil {
			return err
		}
		r.Stop("asked")
		err = cmd.Wait()
		result <- fmt.Sprint(err, alive(pids))
		return nil
	})
	_ = r.Run(klog.NewContext(t.Context(), klog.Logger{})) // a busy machine may miss the timeout
	wantList(t, []string{<-result}, "signal: terminated, because it was stopped: the shutdown is running out of time []")
}

func TestWhatACommandLeavesBehindIsStopped(t *testing.T) {
	cmd, pids, err := startTree(t.Context(), `setsid sh -c 'echo $$; exec sleep 600' &`, 1)
	wantError(t, err, "")
	wantError(t, cmd.Wait(), "")
	if left := alive(pids); len(left) > 0 {
		t.Errorf("%v outlived the command", left)
	}
}

func TestACommandsResults(t *testing.T) {
	sh := func(script string) *lifecycle.Cmd { return lifecycle.Command(t.Context(), "sh", "-c", script) }
	out, err := sh("echo out; echo err >&2; exit 3").Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 3 || string(exit.Stderr) != "err\n" || string(out) != "out\n" {
		t.Errorf("got %q and %v", out, err)
	}
	if out, err := sh("echo out; echo err >&2").CombinedOutput(); err != nil || string(out) != "out\nerr\n" {
		t.Errorf("got %q and %v", out, err)
	}
	if err := lifecycle.Command(t.Context(), "no-such-program").Run(); !errors.Is(err, exec.ErrNotFound) {
		t.Errorf("a missing program: got %v", err)
	}
	wantContains(t, fmt.Sprint(sh("true").Wait()), "call Start first")
}

func TestAStandbyStartsNoCommand(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.onCampaign = w.job("campaign", time.Minute)
		w.run()
		cmd := lifecycle.Command(t.Context(), "true")
		if err := cmd.Run(); !errors.Is(err, lifecycle.ErrNotLeading) || cmd.Process != nil {
			t.Errorf("got %v, and the process %v", err, cmd.Process)
		}
	})
}

func TestACommandDoesNotOutliveACrash(t *testing.T) {
	const crashes = "TEST_CRASHING_OPERATOR"
	if os.Getenv(crashes) != "" {
		_, pids, _ := startTree(t.Context(), `sh -c 'trap "" TERM; echo $$; exec sleep 600' & echo $$; wait`, 2)
		fmt.Println(pids[0], pids[1])
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
		select {}
	}
	operator := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	operator.Env = append(os.Environ(), crashes+"=1")
	out, _ := operator.Output()
	pids := make([]int, 2)
	if _, err := fmt.Sscan(string(out), &pids[0], &pids[1]); err != nil || pids[1] == 0 {
		t.Fatalf("%v: %q", err, out)
	}
	for limit := time.Now().Add(30 * time.Second); len(alive(pids)) > 0; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(limit) {
			for _, pid := range alive(pids) {
				t.Errorf("process %d outlived the crash (killing it: %v)", pid, syscall.Kill(pid, syscall.SIGKILL))
			}
			return
		}
	}
}
