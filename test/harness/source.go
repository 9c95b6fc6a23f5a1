package harness

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// Source is the name of the source that Churn edits.
const Source = "settings"

// Edit creates or changes the named source, and returns its new version, which
// is above every earlier one of any source. With no targets it is mirrored to Target.
func (d *Deployment) Edit(ctx context.Context, name string, targets ...string) (version int, err error) {
	if len(targets) == 0 {
		targets = []string{d.Target}
	}
	d.editing.Lock()
	defer d.editing.Unlock()
	d.version++
	source := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Name:        name,
			Labels:      map[string]string{SourceLabel: "true"},
			Annotations: map[string]string{TargetsAnnotation: strings.Join(targets, ",")},
		},
		Data: map[string]string{VersionKey: strconv.Itoa(d.version)},
	}
	sources := d.Outsider.CoreV1().ConfigMaps(d.Namespace)
	if _, err = sources.Update(ctx, source, metav1.UpdateOptions{}); apierrors.IsNotFound(err) {
		_, err = sources.Create(ctx, source, metav1.CreateOptions{})
	}
	return d.version, err
}

// Churn edits Source once in each period, until stop is called or ctx ends. It
// ignores errors, since the server may be away on purpose.
func (d *Deployment) Churn(ctx context.Context, period time.Duration) (stop func()) {
	stopped, cancel := context.WithCancel(ctx)
	var editor sync.WaitGroup
	editor.Go(func() {
		for stopped.Err() == nil {
			// An edit that stop cut short could land after a later one.
			_, _ = d.Edit(ctx, Source)
			select {
			case <-stopped.Done():
			case <-time.After(period):
			}
		}
	})
	return func() {
		cancel()
		editor.Wait()
	}
}

// Copy matches the writes of replicas to Target.
func (d *Deployment) Copy(r proxy.Request) bool {
	return r.Client != history.Outsider && r.Namespace == d.Target && r.Resource == "configmaps" && proxy.Write(r)
}

// AtLeast matches writes of this version or a later one.
func AtLeast(version int) proxy.Match {
	return func(r proxy.Request) bool { return Version(r.Sent) >= version }
}

// Populate adds n sources that have no targets, to fill the replicas' caches.
// Their creation is not recorded.
func (d *Deployment) Populate(ctx context.Context, n int) error {
	configMaps := d.ControlPlane.Client().CoreV1().ConfigMaps(d.Namespace)
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i := 0; i < n && running.Err() == nil; i++ {
		group.Go(func() error {
			_, err := configMaps.Create(running, &corev1.ConfigMap{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("idle-%06d", d.populated.Add(1)), Labels: map[string]string{SourceLabel: "true"}},
				Data:       map[string]string{"filling": strings.Repeat("x", 256)},
			}, metav1.CreateOptions{})
			return err
		})
	}
	return cmp.Or(group.Wait(), ctx.Err())
}
