package history

import (
	"errors"
	"net/http"
	"strconv"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/test/proxy"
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
	r := write(second, Outsider, version)
	r.Namespace = "home"
	r.Stored.ConfigMap.Labels = map[string]string{SourceLabel: "true"}
	r.Stored.ConfigMap.Annotations = map[string]string{TargetsAnnotation: "away"}
	return r
}

func reaching(second int, r proxy.Request) proxy.Request {
	r.Reached, r.Answered = at(second), at(second)
	return r
}

func refused(r proxy.Request) proxy.Request {
	r.Status, r.Stored = http.StatusConflict, proxy.Body{}
	return r
}

func unanswered(r proxy.Request) proxy.Request {
	r.Status, r.Stored, r.Answered = 0, proxy.Body{}, time.Time{}
	return r
}

func dropped(r proxy.Request) proxy.Request {
	r.Reached = time.Time{}
	return unanswered(r)
}

type requests = []proxy.Request

func wantOnly(t *testing.T, err, want error) {
	t.Helper()
	for _, kind := range []error{ErrOverlap, ErrUsurped, ErrStale, ErrUnsettled} {
		if errors.Is(err, kind) != errors.Is(want, kind) {
			t.Fatalf("got %v, want %v", err, want)
		}
	}
}

func TestCheck(t *testing.T) {
	for _, tc := range []struct {
		name     string
		requests requests
		dead     map[string]time.Time
		want     error
	}{
		{name: "handover", requests: requests{lease(1, "a", "a1"), write(2, "a", 1), lease(3, "a", ""), lease(4, "b", "b1"), write(5, "b", 2)}},
		{name: "takeover at expiry", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), write(17, "b", 1)}},
		{name: "rejoin", requests: requests{lease(1, "a", "a1"), lease(2, "a", "a2"), write(3, "a", 1)}},
		{name: "a write lands before its sender's next term works", requests: requests{
			lease(1, "a", "a1"), reaching(4, write(2, "a", 1)), lease(3, "a", "a2"), write(5, "a", 2),
		}},
		{name: "restart in place", requests: requests{lease(1, "a", "a1"), lease(3, "b", "b1")}, dead: map[string]time.Time{"a": at(2)}},
		{name: "a failed acquisition", requests: requests{lease(1, "a", "a1"), refused(lease(2, "b", "b1")), write(3, "a", 1)}},
		{name: "a fencing rewrite", requests: requests{lease(1, "a", "a1"), lease(9, "b", "a1"), write(10, "a", 1), lease(16, "c", "c1")}},
		{name: "a release with no answer", requests: requests{lease(1, "a", "a1"), unanswered(lease(2, "a", "")), lease(3, "b", "b1")}},
		{name: "a write that never got there", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), dropped(write(17, "a", 1))}},
		{name: "events and the legacy lock", requests: requests{
			request(1, "a", "create", "events", "home", "", proxy.Body{}),
			request(2, "a", "update", "configmaps", "home", "legacy", proxy.Body{}),
		}},
		{name: "deleting with the source", requests: requests{
			source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), remove(4, Outsider, "home"), lease(17, "b", "b1"), remove(18, "b", "away"),
		}},

		{name: "a write with no term", requests: requests{write(1, "a", 1)}, want: ErrOverlap},
		{name: "a standby writes", requests: requests{lease(1, "a", "a1"), write(2, "b", 1)}, want: ErrOverlap},
		{name: "a deposed leader writes", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), refused(write(17, "a", 1))}, want: ErrOverlap},
		{name: "a write lands after the release", requests: requests{lease(1, "a", "a1"), reaching(4, write(2, "a", 1)), lease(3, "a", "")}, want: ErrOverlap},
		{name: "a write lands behind one of its sender's next term", requests: requests{
			lease(1, "a", "a1"), reaching(5, write(2, "a", 1)), lease(3, "a", "a2"), write(4, "a", 1),
		}, want: ErrOverlap},
		{name: "a write lands in another's idle term", requests: requests{lease(1, "a", "a1"), reaching(17, write(2, "a", 1)), lease(16, "b", "b1")}, want: ErrOverlap},
		{name: "a write lands two terms later", requests: requests{
			lease(1, "a", "a1"), reaching(5, write(2, "a", 1)), lease(3, "a", "a2"), lease(4, "a", "a3"),
		}, want: ErrOverlap},

		{name: "early takeover", requests: requests{lease(1, "a", "a1"), lease(15, "b", "b1")}, want: ErrUsurped},
		{name: "takeover despite a renewal", requests: requests{lease(1, "a", "a1"), lease(5, "a", "a1"), lease(16, "b", "b1")}, want: ErrUsurped},
		{name: "a late release erases the successor", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), lease(17, "a", "")}, want: ErrUsurped},
		{name: "takeover before the death", requests: requests{lease(1, "a", "a1"), lease(2, "b", "b1")}, dead: map[string]time.Time{"a": at(3)}, want: ErrUsurped},
		{name: "takeover from a stranger", requests: requests{lease(1, "a", "a1"), lease(2, Outsider, "x"), lease(3, "a", "a1")}, want: ErrUsurped},
		{name: "takeover of a deleted Lease", requests: requests{
			lease(1, "a", "a1"), request(2, Outsider, "delete", "leases", "home", "lock", proxy.Body{}), lease(3, "b", "b1"),
		}, want: ErrUsurped},

		{name: "old data", requests: requests{lease(1, "a", "a1"), write(2, "a", 5), lease(16, "b", "b1"), write(17, "b", 4)}, want: ErrStale},
		{name: "old data that the server refuses", requests: requests{lease(1, "a", "a1"), write(2, "a", 5), lease(16, "b", "b1"), refused(write(17, "b", 4))}, want: ErrStale},
		{name: "a deleted copy comes back", requests: requests{
			lease(1, "a", "a1"), write(2, "a", 5), remove(3, "a", "away"), lease(16, "b", "b1"), write(17, "b", 5),
		}, want: ErrStale},
		{name: "a wanted copy is deleted", requests: requests{
			source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), lease(17, "b", "b1"), remove(18, "b", "away"),
		}, want: ErrStale},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h := History{Requests: tc.requests, Namespace: "home", Lease: "lock", LegacyLock: "legacy", ProvenDead: tc.dead}
			wantOnly(t, h.Check(), tc.want)
		})
	}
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
		{"a copy is left over", requests{source(1, 1), lease(2, "a", "a1"), write(3, "a", 1), remove(4, Outsider, "home"), lease(11, "a", "")}, ErrUnsettled},
	} {
		t.Run(tc.name, func(t *testing.T) {
			wantOnly(t, History{Requests: tc.requests, Namespace: "home", Lease: "lock"}.CheckSettled(at(10)), tc.want)
		})
	}
}
