package production

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const cobraExample harness.Program = "test/examples/cobra"

func TestCobraExampleSendsAllOfItsEvents(t *testing.T) {
	t.Parallel()
	s := harness.New(t, cobraExample, lasting...)
	s.Unchecked = true // It does not do the mirror job.
	namespace := s.Namespace + "-watched"
	createNamespace(t, namespace)
	grant(t, s.Namespace, allow("create", "", "events"))
	const objects = 20
	for i := range objects {
		configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("object-", i)}}
		must(t, errorOf(admin().CoreV1().ConfigMaps(namespace).Create(t.Context(), configMap, metav1.CreateOptions{})))
	}

	a := s.Add("a", "-n", namespace, "--leader-elect-resource-namespace", s.Namespace)
	seen := func(r proxy.Request) bool { return r.Resource == "events" && r.Namespace == namespace }
	a.Proxy.Inject(proxy.Delay(50*time.Millisecond), seen) // so that Events are still queued at the release
	a.Start()
	a.Awaits(ever, seen)
	s.Eventually(func(ctx context.Context) error {
		if done, err := a.Metric(ctx, "workqueue_work_duration_seconds_count"); err != nil || done != objects {
			return fmt.Errorf("%v items are done (%v)", done, err) //nolint:errorlint // err may be nil
		}
		return nil
	})
	a.Send(syscall.SIGTERM)
	a.Exits(0)

	a.Awaits(ever, proxy.Release)
	events, err := admin().CoreV1().Events(namespace).List(t.Context(), metav1.ListOptions{})
	if must(t, err); len(events.Items) != objects {
		t.Errorf("got %d Events, want %d", len(events.Items), objects)
	}
}

func TestCobraExampleRefusesAValueThatItWouldIgnore(t *testing.T) {
	t.Parallel()
	harness.New(t, cobraExample).Start("a", "--leader-elect", "false").Exits(2)
}
