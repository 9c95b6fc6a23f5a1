package history

import (
	"errors"
	"net/http"
	"strconv"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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

func write(second int, client string) proxy.Request {
	return request(second, client, "update", "widgets", "away", "settings", proxy.Body{})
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
	for _, kind := range []error{ErrOverlap, ErrUsurped, ErrPastDeadline} {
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
		{name: "handover", requests: requests{lease(1, "a", "a1"), write(2, "a"), lease(3, "a", ""), lease(4, "b", "b1"), write(5, "b")}},
		{name: "takeover at expiry", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), write(17, "b")}},
		{name: "rejoin", requests: requests{lease(1, "a", "a1"), lease(2, "a", "a2"), write(3, "a")}},
		{name: "a write lands before its sender's next term works", requests: requests{
			lease(1, "a", "a1"), reaching(4, write(2, "a")), lease(3, "a", "a2"), write(5, "a"),
		}},
		{name: "restart in place", requests: requests{lease(1, "a", "a1"), lease(3, "b", "b1")}, dead: map[string]time.Time{"a": at(2)}},
		{name: "a failed acquisition", requests: requests{lease(1, "a", "a1"), refused(lease(2, "b", "b1")), write(3, "a")}},
		{name: "a fencing rewrite", requests: requests{lease(1, "a", "a1"), lease(9, "b", "a1"), write(10, "a"), lease(16, "c", "c1")}},
		{name: "a release with no answer", requests: requests{lease(1, "a", "a1"), unanswered(lease(2, "a", "")), lease(3, "b", "b1")}},
		{name: "a write that never got there", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), dropped(write(17, "a"))}},
		{name: "events and the legacy lock", requests: requests{
			request(1, "a", "create", "events", "home", "", proxy.Body{}),
			request(2, "a", "update", "configmaps", "home", "legacy", proxy.Body{}),
		}},

		{name: "a write with no term", requests: requests{write(1, "a")}, want: ErrOverlap},
		{name: "a standby writes", requests: requests{lease(1, "a", "a1"), write(2, "b")}, want: ErrOverlap},
		{name: "a deposed leader writes", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), refused(write(17, "a"))}, want: ErrOverlap},
		{name: "a write lands after the release", requests: requests{lease(1, "a", "a1"), reaching(4, write(2, "a")), lease(3, "a", "")}, want: ErrOverlap},
		{name: "a write lands behind one of its sender's next term", requests: requests{
			lease(1, "a", "a1"), reaching(5, write(2, "a")), lease(3, "a", "a2"), write(4, "a"),
		}, want: ErrOverlap},
		{name: "a write lands in another's idle term", requests: requests{lease(1, "a", "a1"), reaching(17, write(2, "a")), lease(16, "b", "b1")}, want: ErrOverlap},
		{name: "a write lands two terms later", requests: requests{
			lease(1, "a", "a1"), reaching(5, write(2, "a")), lease(3, "a", "a2"), lease(4, "a", "a3"),
		}, want: ErrOverlap},

		{name: "early takeover", requests: requests{lease(1, "a", "a1"), lease(15, "b", "b1")}, want: ErrUsurped},
		{name: "takeover despite a renewal", requests: requests{lease(1, "a", "a1"), lease(5, "a", "a1"), lease(16, "b", "b1")}, want: ErrUsurped},
		{name: "a late release erases the successor", requests: requests{lease(1, "a", "a1"), lease(16, "b", "b1"), lease(17, "a", "")}, want: ErrUsurped},
		{name: "takeover before the death", requests: requests{lease(1, "a", "a1"), lease(2, "b", "b1")}, dead: map[string]time.Time{"a": at(3)}, want: ErrUsurped},
		{name: "takeover from a stranger", requests: requests{lease(1, "a", "a1"), lease(2, Outsider, "x"), lease(3, "a", "a1")}, want: ErrUsurped},
		{name: "takeover of a deleted Lease", requests: requests{
			lease(1, "a", "a1"), request(2, Outsider, "delete", "leases", "home", "lock", proxy.Body{}), lease(3, "b", "b1"),
		}, want: ErrUsurped},

		{name: "a write just before the deadline", requests: requests{lease(1, "a", "a1"), write(10, "a")}},
		{name: "a renewal moves the deadline", requests: requests{lease(1, "a", "a1"), lease(9, "a", "a1"), write(18, "a")}},
		{name: "a write sent in time lands after the deadline", requests: requests{lease(1, "a", "a1"), reaching(14, write(10, "a"))}},
		{name: "a write past the deadline", requests: requests{lease(1, "a", "a1"), write(13, "a")}, want: ErrPastDeadline},
		{name: "a refused renewal", requests: requests{lease(1, "a", "a1"), refused(lease(9, "a", "a1")), write(13, "a")}, want: ErrPastDeadline},
		{name: "a later renewal", requests: requests{lease(1, "a", "a1"), write(13, "a"), lease(14, "a", "a1")}, want: ErrPastDeadline},
		{name: "a slow renewal counts from when it was sent", requests: requests{
			lease(1, "a", "a1"), reaching(9, lease(2, "a", "a1")), write(14, "a"),
		}, want: ErrPastDeadline},
		{name: "another replica's rewrite is no renewal", requests: requests{lease(1, "a", "a1"), lease(9, "b", "a1"), write(13, "a")}, want: ErrPastDeadline},
		{name: "an unknown deadline is the lease duration", requests: requests{lease(1, "b", "b1"), write(18, "b")}, want: ErrPastDeadline},
	} {
		t.Run(tc.name, func(t *testing.T) {
			h := History{Requests: tc.requests, Namespace: "home", Lease: "lock", LegacyLock: "legacy", ProvenDead: tc.dead}
			h.RenewDeadlines = map[string]time.Duration{"a": 10 * time.Second}
			wantOnly(t, h.Check(), tc.want)
		})
	}
}
