package workers_test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"

	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/workers"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type queue = workqueue.TypedRateLimitingInterface[string]

func TestRun(t *testing.T) {
	errBoom := errors.New("boom")
	takes := func(d time.Duration, err error) func(context.Context, queue) error {
		return func(ctx context.Context, _ queue) error {
			time.Sleep(d)
			return errors.Join(ctx.Err(), err)
		}
	}
	// Each case is stopped at 10s.
	for name, c := range map[string]struct {
		workers int
		items   string
		derive  func(context.Context) context.Context
		handle  func(context.Context, queue) error
		want    []string
		err     string
	}{
		"works in parallel": {
			workers: 2, items: "a b c", handle: takes(time.Second, nil),
			want: []string{"a at 1s: <nil>", "b at 1s: <nil>", "c at 2s: <nil>", "returned at 10s"},
		},
		"finishes the item in hand and leaves the rest": {
			workers: 1, items: "a b", handle: takes(time.Minute, nil),
			want: []string{"a at 1m0s: <nil>", "returned at 1m0s"},
		},
		"retries with backoff": {
			workers: 1, items: "a", handle: takes(0, errBoom),
			want: []string{"a at 0s: boom", "a at 1s: boom", "a at 3s: boom", "a at 7s: boom", "returned at 10s"},
		},
		"forgets the backoff after a success": {
			workers: 1, items: "a",
			handle: func(_ context.Context, q queue) error {
				if q.NumRequeues("a") == 0 {
					return errBoom
				}
				q.AddAfter("a", 6*time.Second)
				return nil
			},
			want: []string{"a at 0s: boom", "a at 1s: <nil>", "a at 7s: boom", "a at 8s: <nil>", "returned at 10s"},
		},
		"does not fail the stop for an unfinished item": {
			workers: 1, items: "a", handle: takes(time.Minute, errBoom),
			want: []string{"a at 1m0s: boom", "returned at 1m0s"},
		},
		"stops with the stage whatever its context": {
			workers: 3, derive: context.WithoutCancel, want: []string{"returned at 10s"},
		},
		"stops early with its own context": {
			workers: 3, want: []string{"returned at 2s"},
			derive: func(ctx context.Context) context.Context {
				ctx, cancel := context.WithCancel(ctx)
				time.AfterFunc(2*time.Second, cancel)
				return ctx
			},
		},
		"retries an item that panics, and goes on with the others": {
			workers: 1, items: "a b",
			handle: func(_ context.Context, q queue) error {
				if q.Len() > 0 {
					panic("boom")
				}
				return nil
			},
			want: []string{"a at 1s: <nil>", "b at 0s: <nil>", "returned at 10s"},
		},
		"fails if the queue is shut down under it": {
			workers: 1, items: "a", handle: func(_ context.Context, q queue) error { q.ShutDown(); return nil },
			want: []string{"a at 0s: <nil>", "returned at 0s"}, err: "mirror/worker-0: returned before it was asked to stop",
		},
		"needs a worker": {want: []string{"returned at 0s"}, err: "mirror: cannot run 0 workers"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var mu sync.Mutex
				var got []string
				began := time.Now()
				note := func(who, result string) {
					mu.Lock()
					defer mu.Unlock()
					got = append(got, fmt.Sprintf("%s at %v%s", who, time.Since(began), result))
				}
				q := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](time.Second, time.Minute))
				for item := range strings.FieldsSeq(c.items) {
					q.Add(item)
				}

				r := lifecycle.New(lifecycle.Options{})
				r.Lead("mirror", lifecycle.Task(func(ctx context.Context) error {
					defer note("returned", "")
					if c.derive != nil {
						ctx = c.derive(ctx)
					}
					return workers.Run(ctx, q, c.workers, func(ctx context.Context, item string) error {
						err := c.handle(ctx, q)
						note(item, fmt.Sprint(": ", err))
						return err
					})
				}))
				ctx, cancel := context.WithTimeout(klog.NewContext(t.Context(), klog.Logger{}), 10*time.Second)
				defer cancel()

				if err := r.Run(ctx); (err == nil) != (c.err == "") || !strings.Contains(fmt.Sprint(err), c.err) {
					t.Errorf("got the error %v, want %q", err, c.err)
				}
				slices.Sort(got)
				if !slices.Equal(got, c.want) {
					t.Errorf("got %q\nwant %q", got, c.want)
				}
				if !q.ShuttingDown() {
					t.Error("the queue was not shut down")
				}
			})
		})
	}
}

func TestALastTermsQueueIsRefused(t *testing.T) {
	q := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
	q.ShutDown()
	if err := workers.Run(t.Context(), q, 1, nil); err == nil || !strings.Contains(err.Error(), "make a new one for each term") {
		t.Errorf("got %v", err)
	}
}

func TestStuckItemsAreNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
		q.Add("ns/a")
		r := lifecycle.New(lifecycle.Options{})
		r.Lead("mirror", func(ctx context.Context) error {
			return workers.Run(ctx, q, 1, func(context.Context, string) error {
				defer r.Stop("done")
				time.Sleep(2 * time.Minute)
				if stuck := r.Status().StuckWork; len(stuck) != 1 || stuck[0].Goroutine != "mirror/worker-0" || stuck[0].Item != "ns/a" {
					t.Errorf("got the stuck work %+v, want ns/a on mirror/worker-0", stuck)
				}
				return nil
			})
		})
		if err := r.Run(klog.NewContext(t.Context(), klog.Logger{})); err != nil {
			t.Error(err)
		}
	})
}

func TestAPanicIsLoggedWithItsItem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := workqueue.NewTypedRateLimitingQueue(workqueue.DefaultTypedControllerRateLimiter[string]())
		q.Add("ns/bad")
		r := lifecycle.New(lifecycle.Options{})
		r.Lead("mirror", func(ctx context.Context) error {
			return workers.Run(ctx, q, 1, func(context.Context, string) error { r.Stop("done"); panic("boom") })
		})
		logger := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true)))
		if err := r.Run(klog.NewContext(t.Context(), logger)); err != nil {
			t.Error(err)
		}
		log := logger.GetSink().(ktesting.Underlier).GetBuffer().String()
		if !regexp.MustCompile(`item="ns/bad".*panic="boom"`).MatchString(log) {
			t.Errorf("the panic is not logged with its item:\n%s", log)
		}
	})
}
