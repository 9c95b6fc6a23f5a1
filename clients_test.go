package stepdown

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/events"
)

func newOperator(t *testing.T, opts Options) *Operator {
	t.Helper()
	op, err := New(opts)
	if err != nil {
		t.Fatal(err)
	}
	return op
}

func deletePod(ctx context.Context, cfg *rest.Config) error {
	return kubernetes.NewForConfigOrDie(cfg).CoreV1().Pods("shop").Delete(ctx, "web", metav1.DeleteOptions{})
}

func TestUnguardedConfigWritesOnAStandby(t *testing.T) {
	opts := offline(t)
	opts.Config.Transport = reached{}
	if err := deletePod(t.Context(), newOperator(t, opts).UnguardedConfig); !errors.Is(err, errReached) {
		t.Errorf("got %v, want the write to reach the transport", err)
	}
}

func TestAProgramCanRegisterClientMetricsOfItsOwn(t *testing.T) {
	own := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "workqueue_depth"}, []string{"queue"})
	if err := newOperator(t, offline(t)).Metrics.Register(own); err != nil {
		t.Error(err)
	}
}

// slowEcho answers each request with its own body, after a delay.
type slowEcho struct {
	delay    time.Duration
	answered *atomic.Int32
}

func (s slowEcho) RoundTrip(req *http.Request) (*http.Response, error) {
	select {
	case <-time.After(s.delay):
	case <-req.Context().Done():
		return nil, req.Context().Err()
	}
	s.answered.Add(1)
	return &http.Response{StatusCode: http.StatusCreated, Header: req.Header, Body: io.NopCloser(req.Body)}, nil
}

func TestEventsAreFlushedAtShutdownWithinABound(t *testing.T) {
	for delay, want := range map[time.Duration]struct {
		sent int32
		took time.Duration
	}{
		20 * time.Millisecond: {50, time.Second + events.QuietPeriod},
		time.Hour:             {0, events.FlushTimeout},
	} {
		synctest.Test(t, func(t *testing.T) {
			opts, server := offline(t), slowEcho{delay, new(atomic.Int32)}
			opts.LeaderElect, opts.Config.Transport = new(false), server
			op := newOperator(t, opts)
			recorder, err := op.EventRecorder(scheme.Scheme, "test")
			if err != nil {
				t.Fatal(err)
			}
			op.Lead("loop", func(context.Context) error {
				op.Stop("done")
				for i := range 50 {
					recorder.Event(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: fmt.Sprint("web-", i)}}, corev1.EventTypeNormal, "Stopped", "")
				}
				return nil
			})
			began, err := time.Now(), op.Run(t.Context())
			if sent, took := server.answered.Load(), time.Since(began); err != nil || sent != want.sent || took != want.took {
				t.Errorf("sent %d Events in %v (%v), want %+v", sent, took, err, want)
			}
		})
	}
}
