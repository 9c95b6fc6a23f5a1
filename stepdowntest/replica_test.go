package stepdowntest_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clientinformers "k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/stepdown/stepdown/informers"
	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/stepdowntest"
)

var errBoom = errors.New("boom")

func idle(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func wantRunning(t *testing.T, r *stepdowntest.Replica, phase string, want ...string) {
	t.Helper()
	status := r.Status()
	var got []string
	for _, g := range status.Goroutines {
		got = append(got, g.Name)
	}
	if status.Phase != phase || !slices.Equal(got, want) {
		t.Errorf("the replica is %s with %q, want %s with %q", status.Phase, got, phase, want)
	}
}

func TestStepsFollowTheRealLifecycle(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, r *stepdowntest.Replica) {
		r.Background("watch", idle)
		r.Lead("write", idle)
		err := r.Group("group", nil, func(_ context.Context, g *lifecycle.Group) error { g.Lead("write", idle); return nil })
		if err != nil {
			t.Fatal(err)
		}
		leader, standby := []string{"group", "group/write", "watch", "write"}, []string{"group", "watch"}

		r.Start()
		time.Sleep(time.Hour)
		wantRunning(t, r, "standby", standby...)
		r.Win()
		wantRunning(t, r, "leading", leader...)
		r.Lose()
		wantRunning(t, r, "standby", standby...)
		r.Win()
		if err := r.Resign("asked"); err != nil {
			t.Fatal(err)
		}
		r.Win()
		wantRunning(t, r, "leading", leader...)
		r.Terminate()
		wantRunning(t, r, "stopped")
	})
}

func TestGroupMayRecoverFromAFailedSetup(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, r *stepdowntest.Replica) {
		repaired := time.Now().Add(time.Minute)
		err := r.Group("group", nil, func(_ context.Context, g *lifecycle.Group) error {
			if time.Now().Before(repaired) {
				return errBoom
			}
			g.Lead("write", idle)
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
		r.Win()
		r.Lose()
		r.Win()
		time.Sleep(time.Hour)
		wantRunning(t, r, "leading", "group", "group/write")
	})
}

func TestLossEndsTheReplicaButIsNoFailure(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{}, func(t *testing.T, r *stepdowntest.Replica) {
		r.Lead("write", func(ctx context.Context) error {
			<-lifecycle.Finishing(ctx).Done()
			time.Sleep(4 * time.Second)
			_, err := lifecycle.Leading(ctx)
			return err
		})
		r.Win()
		r.Lose()
		wantRunning(t, r, "stopped")
		if err := r.Err(); err != nil {
			t.Error(err)
		}
	})
}

func TestErrWaitsForTheShutdownThatAFailureBegins(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{}, func(t *testing.T, r *stepdowntest.Replica) {
		r.Lead("fails", func(context.Context) error { time.Sleep(time.Minute); return errBoom })
		r.Lead("slow", func(ctx context.Context) error { <-ctx.Done(); time.Sleep(time.Minute); return nil })
		r.Win()
		if err := r.Err(); err != nil {
			t.Errorf("before the failure: %v", err)
		}
		time.Sleep(time.Minute)
		if err := r.Err(); !errors.Is(err, errBoom) {
			t.Errorf("got %v, want %v", err, errBoom)
		}
	})
}

func TestReplicaIsTerminatedWhenTheTestReturns(t *testing.T) {
	var drained bool
	stepdowntest.Run(t, lifecycle.Options{}, func(_ *testing.T, r *stepdowntest.Replica) {
		r.Lead("write", func(ctx context.Context) error { <-ctx.Done(); time.Sleep(time.Minute); drained = true; return nil })
		r.Win()
	})
	if !drained {
		t.Error("the loop was not stopped")
	}
}

func TestInformersOfAFakeClientWork(t *testing.T) {
	stepdowntest.Run(t, lifecycle.Options{}, func(t *testing.T, r *stepdowntest.Replica) {
		factory := clientinformers.NewSharedInformerFactory(fake.NewClientset(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "a"}}), 0)
		namespaces := factory.Core().V1().Namespaces().Lister()
		r.Cache("factory", informers.Factory(factory))
		err := errors.New("leader init has not run")
		r.Init("read", func(context.Context) error { _, err = namespaces.Get("a"); return nil })
		r.Win()
		if err != nil {
			t.Error(err)
		}
	})
}

// One replica stops while another test's loop of the same name is running.
func TestOtherTestsGoroutinesAreNoLeak(t *testing.T) {
	leading, stopped := make(chan struct{}), make(chan struct{})
	var other sync.WaitGroup
	other.Go(func() {
		t.Run("other", func(t *testing.T) {
			stepdowntest.Run(t, lifecycle.Options{}, func(_ *testing.T, r *stepdowntest.Replica) {
				r.Lead("write", idle)
				r.Win()
				close(leading)
				<-stopped
			})
		})
	})
	defer other.Wait()
	defer close(stopped)
	<-leading
	stepdowntest.Run(t, lifecycle.Options{}, func(_ *testing.T, r *stepdowntest.Replica) {
		r.Lead("write", idle)
		r.Win()
	})
}
