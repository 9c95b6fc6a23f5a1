package harness

import (
	"errors"
	"net/http"
	"strconv"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

func at(second int) time.Time { return time.Unix(1e9+int64(second), 0) }

func request(second int, client, verb, resource, namespace, name string, body proxy.Body) proxy.Request {
	return proxy.Request{
		Client: client, Verb: verb, Resource: resource, Namespace: namespace, Name: name,
		Arrived: at(second), Reached: at(second), Answered: at(second), Status: http.StatusOK,
		Sent: body, Stored: body,
	}
}

// lease writes a record that is good for 15 seconds.
func lease(second int, client, holder string) proxy.Request {
	return request(second, client, "update", "leases", "home", "lock", proxy.Body{Lease: &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{ResourceVersion: strconv.Itoa(second)},
		Spec:       coordinationv1.LeaseSpec{HolderIdentity: &holder, LeaseDurationSeconds: new(int32(15))},
	}})
}

func write(second int, client string, version int) proxy.Request {
	return request(second, client, "update", "configmaps", "away", "settings", proxy.Body{ConfigMap: &corev1.ConfigMap{
		Data: map[string]string{VersionKey: strconv.Itoa(version)},
	}})
}

func remove(second int, client, namespace string) proxy.Request {
	return request(second, client, "delete", "configmaps", namespace, "settings", proxy.Body{})
}

func source(second, version int) proxy.Request {
	r := write(second, history.Outsider, version)
	r.Namespace = "home"
	r.Stored.ConfigMap.Labels = map[string]string{SourceLabel: "true"}
	r.Stored.ConfigMap.Annotations = map[string]string{TargetsAnnotation: "away"}
	return r
}

func refused(r proxy.Request) proxy.Request {
	r.Status, r.Stored = http.StatusConflict, proxy.Body{}
	return r
}

type requests = []proxy.Request

func wantOnly(t *testing.T, err, want error) {
	t.Helper()
	for _, kind := range []error{history.ErrOverlap, history.ErrUsurped, history.ErrPastDeadline, ErrStale, ErrUnsettled} {
		if errors.Is(err, kind) != errors.Is(want, kind) {
			t.Fatalf("got %v, want %v", err, want)
		}
	}
}

func TestFreshness(t *testing.T) {
	for _, tc := range []struct {
		name     string
		requests requests
		want     error
	}{
		{name: "deleting with the source", requests: requests{
			source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), remove(4, history.Outsider, "home"), lease(17, "b", "b1"), remove(18, "b", "away"),
		}},
		{name: "old data", requests: requests{lease(1, "a", "a1"), write(2, "a", 5), lease(16, "b", "b1"), write(17, "b", 4)}, want: ErrStale},
		{name: "old data that the server refuses", requests: requests{lease(1, "a", "a1"), write(2, "a", 5), lease(16, "b", "b1"), refused(write(17, "b", 4))}, want: ErrStale},
		{name: "a deleted copy comes back", requests: requests{
			lease(1, "a", "a1"), write(2, "a", 5), remove(3, "a", "away"), lease(16, "b", "b1"), write(17, "b", 5),
		}, want: ErrStale},
		{name: "a wanted copy is deleted", requests: requests{
			source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), lease(17, "b", "b1"), remove(18, "b", "away"),
		}, want: ErrStale},
	} {
		t.Run(tc.name, func(t *testing.T) { wantOnly(t, historyOf(tc.requests).Check(), tc.want) })
	}
}

func historyOf(r requests) MirrorHistory {
	return MirrorHistory{history.History{Requests: r, Namespace: "home", Lease: "lock"}}
}

func TestCheckSettled(t *testing.T) {
	for _, tc := range []struct {
		name     string
		requests requests
		want     error
	}{
		{"settled", requests{source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), lease(11, "a", "")}, nil},
		{"nobody ever led", nil, ErrUnsettled},
		{"nobody led after the faults", requests{lease(1, "a", "a1"), lease(2, "a", "")}, ErrUnsettled},
		{"the Lease is held", requests{lease(11, "a", "a1")}, ErrUnsettled},
		{"a copy is missing", requests{source(1, 1), lease(2, "a", "a1"), lease(11, "a", "")}, ErrUnsettled},
		{"a copy is behind", requests{source(1, 2), lease(2, "a", "a1"), write(3, "a", 1), lease(11, "a", "")}, ErrUnsettled},
		{"a copy is left over", requests{source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), remove(4, history.Outsider, "home"), lease(11, "a", "")}, ErrUnsettled},
	} {
		t.Run(tc.name, func(t *testing.T) {
			wantOnly(t, historyOf(tc.requests).CheckSettled(at(10)), tc.want)
		})
	}
}
