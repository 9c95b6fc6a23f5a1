package leaderroute

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"

	"github.com/stepdown/stepdown"
	"github.com/stepdown/stepdown/lifecycle"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world has the Pod "own", and the Pod "dead" of a leader that has crashed. Both have the label.
type world struct {
	*fake.Clientset
	*lifecycle.Runner
	t     *testing.T
	route *route
}

func inWorld(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		selector := map[string]string{"route.stepdown/web": "leader"}
		meta := func(name string) metav1.ObjectMeta {
			return metav1.ObjectMeta{Namespace: "home", Name: name, Labels: selector}
		}
		client := fake.NewClientset(&corev1.Pod{ObjectMeta: meta("own")}, &corev1.Pod{ObjectMeta: meta("dead")},
			&corev1.Service{ObjectMeta: meta("web"), Spec: corev1.ServiceSpec{Selector: selector}})
		w := &world{client, lifecycle.New(lifecycle.Options{}), t, newRoute(client.CoreV1(), client.CoreV1(), "home", "web", "own")}
		w.route.register(w.Runner)
		test(w)
	})
}

func (w *world) start() (stop func()) {
	result := make(chan error)
	go func() { result <- w.Run(context.Background()) }()
	synctest.Wait()
	return func() {
		w.Stop("the test is over")
		if err := <-result; err != nil {
			w.t.Error(err)
		}
	}
}

func (w *world) expectRoute(when string, want ...string) {
	w.t.Helper()
	labelled, err := w.CoreV1().Pods("home").List(context.Background(), metav1.ListOptions{LabelSelector: "route.stepdown/web=leader"})
	var got []string
	for _, p := range labelled.Items {
		got = append(got, p.Name)
	}
	if err != nil || !slices.Equal(got, want) {
		w.t.Errorf("%s the route names %q, want %q (%v)", when, got, want, err)
	}
}

func TestTheRouteIsEmptyInLeaderInitAndOpensAfterIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.Init("init", func(context.Context) error {
			w.expectRoute("at the start of leader init")
			time.Sleep(time.Minute)
			w.expectRoute("at the end of leader init")
			return nil
		})
		stop := w.start()
		time.Sleep(2 * time.Minute)
		w.expectRoute("in the term", "own")
		stop()
		w.expectRoute("after the term")
	})
}

func TestARouteThatCannotBeClearedHoldsNoWorkUpAndNamesNoSecondReplica(t *testing.T) {
	inWorld(t, func(w *world) {
		var healed, worked atomic.Bool
		w.PrependReactor("patch", "pods", func(action clienttesting.Action) (bool, runtime.Object, error) {
			return action.(clienttesting.PatchAction).GetName() == "dead" && !healed.Load(), nil, errors.New("a webhook is down")
		})
		w.Lead("work", lifecycle.Task(func(context.Context) error { worked.Store(true); return nil }))
		defer w.start()()
		if !worked.Load() {
			t.Error("the work has not begun")
		}
		time.Sleep(time.Hour)
		w.expectRoute("while the patch fails", "dead")
		healed.Store(true)
		time.Sleep(time.Minute)
		w.expectRoute("once the patch works", "own")
	})
}

func TestTheLeaderRepairsItsRoute(t *testing.T) {
	inWorld(t, func(w *world) {
		defer w.start()()
		_, onErr := w.route.unguarded.set(t.Context(), "dead", `"leader"`)
		if err := errors.Join(onErr, w.route.unguarded.remove(t.Context(), "own")); err != nil {
			t.Fatal(err)
		}
		w.expectRoute("after the edit", "dead")
		time.Sleep(11 * time.Second)
		w.expectRoute("after the next check", "own")
	})
}

// An empty namespace would mean all of them.
func TestOutsideAPodTheRouteTouchesNothing(t *testing.T) {
	client := fake.NewClientset()
	err := label{client.CoreV1(), "", "web", "own"}.claim(t.Context())
	if found, _ := errors.AsType[problem](err); found.reason != "NoPod" || len(client.Actions()) > 0 {
		t.Errorf("got %v after %v", err, client.Actions())
	}
}

func TestBadNames(t *testing.T) {
	op, err := stepdown.New(stepdown.Options{Name: "test", Namespace: "home", Config: &rest.Config{Host: "https://127.0.0.1:1"}, LeaderElect: new(false)})
	if err := errors.Join(err, Add(op, "web"), Add(op, "other")); err != nil {
		t.Fatal(err)
	}
	for service, want := range map[string]string{"": "not the name of a Service", "home/web": "not the name of a Service", "web": "the Service web"} {
		if got := fmt.Sprint(Add(op, service)); !strings.Contains(got, want) {
			t.Errorf("%q: got %s, want %q", service, got, want)
		}
	}
}
