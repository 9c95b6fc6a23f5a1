//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/test/harness"
)

const (
	leaseName  = "demo-operator"
	statusName = leaseName + "-status"
	sourceName = "counter"
)

// A recorder collects every version of the objects that make up a history.
type recorder struct {
	mu       sync.Mutex
	recorded history
}

func (r *recorder) history() history {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.recorded // Its slices are only appended to.
}

// record creates the source, and watches from that version on until the case ends.
func (in *installation) record() {
	source, err := client.CoreV1().ConfigMaps(in.namespace).Create(running, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Name: sourceName, Labels: map[string]string{harness.SourceLabel: "true"}, Annotations: map[string]string{harness.TargetsAnnotation: in.target},
	}, Data: map[string]string{countKey: "0"}}, metav1.CreateOptions{})
	must(in.t, err)
	h, since := &in.recorder.recorded, source.ResourceVersion
	follow(in, &h.leases, client.CoordinationV1().Leases(in.namespace).Watch, leaseName, since)
	follow(in, &h.statuses, client.CoreV1().ConfigMaps(in.namespace).Watch, statusName, since)
	follow(in, &h.copies, client.CoreV1().ConfigMaps(in.target).Watch, sourceName, since)
	follow(in, &h.pods, client.CoreV1().Pods(in.namespace).Watch, "", since)
}

// follow appends each version of the named object, or of all objects if name is empty.
// Unlike an informer, it never skips a version by listing again.
func follow[T metav1.Object](in *installation, into *[]version[T], open cache.WatchFuncWithContext, name, since string) {
	ctx, cancel := context.WithCancel(context.Background())
	watcher, err := watchtools.NewRetryWatcherWithContext(ctx, since, &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, opts metav1.ListOptions) (watch.Interface, error) {
			if name != "" {
				opts.FieldSelector = metav1.ObjectNameField + "=" + name
			}
			return open(ctx, opts)
		},
	})
	var reader sync.WaitGroup
	in.t.Cleanup(func() { cancel(); reader.Wait() })
	must(in.t, err)
	reader.Go(func() {
		for event := range watcher.ResultChan() {
			object, ok := event.Object.(T)
			if !ok {
				in.t.Errorf("the history is incomplete, because a watch failed: %v", event.Object)
				continue
			}
			seen := version[T]{moment{revisionOf(object), time.Now()}, object, event.Type == watch.Deleted}
			in.recorder.mu.Lock()
			*into = append(*into, seen)
			in.recorder.mu.Unlock()
		}
	})
}

func revisionOf(object metav1.Object) uint64 {
	revision, _ := strconv.ParseUint(object.GetResourceVersion(), 10, 64)
	return revision
}

// keepBusy gives the leader something to write until the case ends. It counts up in
// the source, and erases the leader's name from the status. Any process that takes
// itself for the leader puts its own name back, which tells us who is writing.
func (in *installation) keepBusy() {
	ctx, cancel := context.WithCancel(running)
	var editor sync.WaitGroup
	in.t.Cleanup(func() { cancel(); editor.Wait() })
	// A failed edit only means one write less.
	edit := func(name, data string) {
		_, _ = client.CoreV1().ConfigMaps(in.namespace).Patch(running, name, types.MergePatchType, []byte(`{"data":`+data+`}`), metav1.PatchOptions{})
	}
	editor.Go(func() {
		for count := 1; sleep.For(ctx, 250*time.Millisecond); count++ {
			edit(sourceName, fmt.Sprintf(`{%q:"%d"}`, countKey, count))
			if statuses := in.recorder.history().statuses; len(statuses) > 0 && last(statuses).object.Data[leaderKey] != "" {
				edit(statusName, fmt.Sprintf(`{%q:null}`, leaderKey))
			}
		}
	})
}

// checkHistory stops the operator first, so that nothing more can happen, and the
// watches can deliver all that has.
func (in *installation) checkHistory() {
	if in.t.Failed() && running.Err() == nil {
		in.describe()
	}
	must(in.t, in.stopOperator())
	if running.Err() != nil {
		in.t.Fatal("interrupted")
	}
	must(in.t, retry(running, func(ctx context.Context) error {
		h := in.recorder.history()
		if len(h.livePods()) > 0 {
			return errors.New("the watch of the Pods is behind")
		}
		return errors.Join(
			caughtUp(ctx, h.leases, client.CoordinationV1().Leases(in.namespace).Get, leaseName),
			caughtUp(ctx, h.statuses, client.CoreV1().ConfigMaps(in.namespace).Get, statusName),
			caughtUp(ctx, h.copies, client.CoreV1().ConfigMaps(in.target).Get, sourceName))
	}))

	h := in.recorder.history()
	if err := h.check(); err != nil {
		in.t.Errorf("the history is wrong:\n%v", err)
	} else {
		in.t.Logf("no second writer among %d writes in %d terms", len(h.writes()), len(h.terms()))
	}
	if in.t.Failed() {
		for _, term := range h.terms() {
			in.t.Logf("term of %s: claimed at %s, last renewed at %s, ended at %s: %s", term.holder, term.claim, term.renewal, term.end, h.causeOfEnd(term))
		}
	}
}

// caughtUp returns an error unless the object's present version is the last one recorded.
func caughtUp[T metav1.Object](ctx context.Context, recorded []version[T], get func(context.Context, string, metav1.GetOptions) (T, error), name string) error {
	object, err := get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return nil
	case err == nil && (len(recorded) == 0 || last(recorded).revision != revisionOf(object)):
		return fmt.Errorf("the watch of %s is behind", name)
	}
	return err
}

func last[T any](list []T) T { return list[len(list)-1] }
