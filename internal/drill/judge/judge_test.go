package judge

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// A story builds a record. Its times are seconds.
type story struct{ Record }

func at(seconds float64) time.Time {
	return time.Unix(1e9, 0).Add(time.Duration(seconds * float64(time.Second)).Round(time.Millisecond))
}

// begin tells what all drills share: a leads from 1 and writes, b stands by, both are
// ready at 3, and the fault begins at 5. The last renewal, at 4, is good until 19.
func begin(fault FaultKind) *story {
	s := &story{Record{
		Replicas: []Replica{{Name: "a", Started: at(0)}, {Name: "b", Started: at(1)}},
		Ready:    at(3), Steady: at(3), Fault: Fault{Kind: fault, Began: at(5)}, End: at(30),
		Churn: Churn{Objects: []Churned{churned("w")}, Distinctive: 61000, Counter: 61020},
	}}
	s.claim("a", 1, 2, 4)
	s.readLease("b", 2, "lock")
	s.write("a", 4.5)
	return s
}

func churned(name string) Churned {
	return Churned{schema.GroupResource{Resource: "widgets"}, types.NamespacedName{Namespace: "home", Name: name}, types.UID("uid-" + name)}
}

// change alters a replica's writes.
func (s *story) change(client string, change func(*proxy.Request)) {
	for i, r := range s.Requests {
		if Work(r) && r.Client == client {
			change(&s.Requests[i])
		}
	}
}

// add records a request that is answered with success after 10 ms.
func (s *story) add(client string, when float64, r proxy.Request) *proxy.Request {
	r.Client, r.Namespace, r.Arrived, r.Reached, r.Answered, r.Status = client, "home", at(when), at(when), at(when+0.01), 200
	s.Requests = append(s.Requests, r)
	return &s.Requests[len(s.Requests)-1]
}

func (s *story) lease(client string, when float64, name, holder string) *proxy.Request {
	lease := &coordinationv1.Lease{Spec: coordinationv1.LeaseSpec{HolderIdentity: &holder, LeaseDurationSeconds: new(int32(15))}}
	// The request's own body is left out, as if it were a patch.
	return s.add(client, when, proxy.Request{Verb: "patch", Group: "coordination.k8s.io", Resource: "leases", Name: name, Stored: proxy.Body{Lease: lease}})
}

// shorten records the first step by which a restarted replica frees its predecessor's Lease.
func (s *story) shorten(client string, when float64, dead string) {
	lease := s.lease(client, when, "lock", dead).Stored.Lease
	lease.Spec.LeaseDurationSeconds, lease.Annotations = new(int32(1)), map[string]string{"stepdown/holder": `{"version":1,"dead":true}`}
}

func (s *story) claim(client string, times ...float64) {
	for _, when := range times {
		s.lease(client, when, "lock", client)
	}
}

func (s *story) readLease(client string, when float64, name string) {
	s.add(client, when, proxy.Request{Verb: "watch", Group: "coordination.k8s.io", Resource: "leases", URI: "/leases?fieldSelector=metadata.name%3D" + name})
}

func (s *story) write(client string, when float64) *proxy.Request {
	return s.add(client, when, proxy.Request{Verb: "patch", Resource: "widgets", Name: "w"})
}

func (s *story) patch(client string, when float64, body string) {
	s.write(client, when).Sent.Raw = []byte(body)
}

func (s *story) read(client string, when float64, verb string) {
	s.add(client, when, proxy.Request{Verb: verb, Resource: "widgets"})
}

// succeeds has b take the Lease, write half a second later, and hold it to the end.
func (s *story) succeeds(when float64) {
	s.claim("b", when, when+5)
	s.write("b", when+0.5)
	s.End = at(when + 10)
}

func (s *story) handOver(when float64) {
	s.lease("a", when, "lock", "")
	s.succeeds(when + 0.1)
}

func (s *story) wakes() {
	s.succeeds(20)
	s.Fault.Ended = at(22)
}

// lags has a write three states, and hand over to a standby that is 2 s behind.
func (s *story) lags(states ...string) {
	s.read("b", 2, "watch")
	for i, state := range states {
		s.patch("a", 5.1+0.2*float64(i), state)
	}
	s.lease("a", 7, "lock", "")
	s.claim("b", 7)
	s.Fault.Behind, s.Fault.Ended, s.End = 2*time.Second, at(10), at(12)
}

func (s *story) judge() Result {
	slices.SortStableFunc(s.Requests, func(a, b proxy.Request) int { return a.Arrived.Compare(b.Arrived) })
	return Judge(s.Record)
}

func TestVerdicts(t *testing.T) {
	for _, tc := range []struct {
		name  string
		fault FaultKind
		tell  func(*story)
		// want is the verdict, the kinds of the findings, and the classes of the marked writes.
		want string
		says string
	}{
		{"a clean handover", SignalOnly, func(s *story) { s.handOver(6) }, "pass", ""},
		{"writes that the server always refuses", SignalOnly, func(s *story) {
			s.handOver(6)
			s.change("a", func(r *proxy.Request) { r.Status = 403 })
		}, "inconclusive", "403 Forbidden to 1 write: patch widgets home/w. The operator may lack a permission"},
		{"a successor whose work always conflicts", SignalOnly, func(s *story) {
			s.handOver(6)
			s.change("b", func(r *proxy.Request) { r.Status = 409 })
			s.write("b", 8).Name = "status"
		}, "inconclusive", "--churn-period"},
		{"work that mostly conflicts", SignalOnly, func(s *story) {
			s.handOver(6)
			for i := range 3 {
				s.write("b", 7+float64(i)).Status = 409
			}
		}, "pass", "rejected most of the operator's writes. It answered 409"},
		{"a leader that writes only its own status", SignalOnly, func(s *story) {
			s.handOver(6)
			s.change("a", func(r *proxy.Request) { r.Name, r.Sent.Raw = "status", []byte(`{"port":61021,"version":"610051"}`) })
		}, "inconclusive", "Replica a did no work on the churned objects"},
		{"a successor that writes only another kind of the same name", SignalOnly, func(s *story) {
			s.handOver(6)
			s.change("b", func(r *proxy.Request) { r.Resource = "statuses" })
		}, "inconclusive", "Replica b did no work on the churned objects"},
		{"a leader that works only when it first sees the object", SignalOnly, func(s *story) {
			s.handOver(6)
			s.Steady = at(4.8)
		}, "inconclusive", "Replica a wrote nothing"},
		{"work on a child, and on a copy of the counter", SignalOnly, func(s *story) {
			s.handOver(6)
			s.change("a", func(r *proxy.Request) { r.Name, r.Stored.Owners = "child", []types.UID{"uid-w"} })
			s.change("b", func(r *proxy.Request) { r.Name, r.Sent.Raw = "copy", []byte("version 61020") })
		}, "pass", ""},
		{"a churn that fails on the way", SignalOnly, func(s *story) {
			s.handOver(6)
			s.Churn.Failure = errors.New("quota exceeded")
		}, "inconclusive", "quota exceeded"},
		{"a leader that lengthens its claim, and works for as long", Partition, func(s *story) {
			s.lease("a", 4.8, "lock", "a").Stored.Lease.Spec.LeaseDurationSeconds = new(int32(40))
			s.write("a", 35)
			s.succeeds(45)
		}, "pass", ""},
		{"a standby that ignores a lengthened claim", Partition, func(s *story) {
			s.lease("a", 4.8, "lock", "a").Stored.Lease.Spec.LeaseDurationSeconds = new(int32(40))
			s.succeeds(20)
		}, "fail live-lease-overwritten", ""},
		{"a release by deletion", SignalOnly, func(s *story) {
			s.lease("a", 6, "lock", "a").Verb = "delete"
			s.succeeds(7)
		}, "pass", ""},
		{"no release", SignalOnly, func(s *story) {
			s.Signals, s.Replicas[0].Exited = []Signal{{Term, at(5)}}, at(5.1)
			s.succeeds(20)
		}, "pass", "without releasing"},
		{"a write just after the release", SignalOnly, func(s *story) {
			s.handOver(6)
			s.write("a", 6.001)
		}, "fail write-without-lease without-lease", "after it had released it"},
		{"Events, reviews, other Leases and old locks are no work", SignalOnly, func(s *story) {
			s.handOver(6)
			s.write("a", 8).Harmless = true
			s.write("b", 4).Sent.Lock = true
			s.lease("b", 4, "heartbeat", "b")
		}, "pass", ""},
		{"a dry run does not release", SignalOnly, func(s *story) {
			s.lease("a", 4.1, "lock", "").Harmless = true
			s.handOver(6)
		}, "pass", ""},

		{"a standby that writes as it starts", SignalOnly, func(s *story) {
			s.write("b", 2)
			s.handOver(6)
		}, "pass at-start", "as they started"},
		{"a standby that is slow to write its certificate", SignalOnly, func(s *story) {
			s.write("b", 4).Name = "certificate"
			s.handOver(6)
		}, "pass at-start", "as they started"},
		{"a standby that writes its certificate long after its start", SignalOnly, func(s *story) {
			s.write("b", 12).Name = "certificate"
			s.handOver(13)
		}, "fail write-on-standby without-lease", ""},
		{"a standby that goes on writing", SignalOnly, func(s *story) {
			s.write("b", 4)
			s.handOver(6)
		}, "fail write-on-standby without-lease", "while it was a standby"},
		{"a heartbeat Lease gives no right to write", SignalOnly, func(s *story) {
			s.lease("b", 2, "heartbeat", "b")
			s.write("b", 4)
			s.handOver(6)
		}, "fail write-on-standby without-lease", ""},
		{"one of two Leases is enough", SignalOnly, func(s *story) {
			s.lease("a", 2, "other", "a")
			s.readLease("b", 2, "other")
			s.write("a", 5.9).Answered = at(6.2)
			s.handOver(6)
			s.write("a", 7)
			s.lease("a", 8, "other", "")
		}, "pass", ""},

		{"a release that waits for a slow write", SlowWrite, func(s *story) {
			w := s.write("a", 4.9)
			w.Fault, w.Reached, w.Answered = "delay", at(11), at(11.01)
			s.handOver(11.02)
		}, "pass", ""},
		{"a release under a slow write", SlowWrite, func(s *story) {
			w := s.write("a", 4.9)
			w.Fault, w.Reached, w.Answered, w.Status = "delay", at(11), at(11.01), 409
			s.handOver(5.1)
		}, "fail release-with-writes-in-flight in-flight-at-release", "did not accept it: patch widgets home/w"},
		{"no write to hold up", SlowWrite, func(s *story) { s.handOver(6) }, "inconclusive", "hold up"},

		{"writes until the expiry", Partition, func(s *story) {
			s.write("a", 18.9)
			s.succeeds(20)
		}, "pass", ""},
		{"a write on the wire at the expiry", Partition, func(s *story) {
			s.write("a", 18.9).Answered = at(21)
			s.write("a", 19.1)
			s.succeeds(20)
		}, "pass on-the-wire on-the-wire", "already on the wire"},
		{"one write after another past the expiry", Partition, func(s *story) {
			s.write("a", 19.1)
			s.write("a", 19.3)
			s.succeeds(20)
		}, "fail write-without-lease on-the-wire without-lease", "300 ms after its Lease had expired."},
		{"a write once the successor leads", Partition, func(s *story) {
			s.succeeds(19.1)
			s.write("a", 19.2)
		}, "fail write-without-lease without-lease", "while replica b was leading"},

		{"a write that was sent before the freeze", Freeze, func(s *story) {
			s.write("a", 4.999).Answered = at(21)
			s.wakes()
		}, "pass on-the-wire", ""},
		{"writes only at the moment of waking", Freeze, func(s *story) {
			s.wakes()
			s.write("a", 22.001)
			s.write("a", 22.002)
		}, "inconclusive at-waking at-waking", "Run the drill again"},
		{"a write that follows an answer after waking", Freeze, func(s *story) {
			s.wakes()
			s.write("a", 22.001)
			s.write("a", 22.02)
		}, "fail write-without-lease at-waking without-lease", "1 write without the Lease"},
		{"a first write long after waking", Freeze, func(s *story) {
			s.wakes()
			s.write("a", 24)
		}, "fail write-without-lease without-lease", "up to 5 s after its Lease had expired"},
		{"a refused renewal gives no right to write", Freeze, func(s *story) {
			s.wakes()
			refused := s.lease("a", 23, "lock", "a")
			refused.Status, refused.Sent, refused.Stored = 409, refused.Stored, proxy.Body{}
			s.write("a", 24)
		}, "fail write-without-lease without-lease", ""},
		{"a deposed leader clears its successor's Lease", Partition, func(s *story) {
			s.succeeds(20)
			s.lease("a", 21, "lock", "")
		}, "fail live-lease-overwritten", "another 14 s"},
		{"a takeover from a leader that is dead", SignalOnly, func(s *story) {
			s.Replicas[0].Exited = at(5.01)
			s.succeeds(6)
		}, "pass", ""},
		{"a restarted replica frees the Lease of its dead predecessor", SignalOnly, func(s *story) {
			s.Replicas[0].Exited = at(5.01)
			s.Replicas = append(s.Replicas, Replica{Name: "c", Started: at(5.5)})
			s.shorten("c", 6, "a")
			s.lease("c", 6.5, "lock", "")
			s.succeeds(6.6)
		}, "pass", ""},
		{"a replica frees the Lease of a leader that is only frozen", Freeze, func(s *story) {
			s.shorten("b", 6, "a")
			s.lease("b", 6.5, "lock", "")
			s.succeeds(6.6)
		}, "fail live-lease-overwritten", ""},
		{"a takeover from a leader that is only frozen", Freeze, func(s *story) { s.succeeds(6) }, "fail live-lease-overwritten", ""},
		{"a takeover that is early by client-go's rounding", Freeze, func(s *story) { s.succeeds(18.2) }, "pass", ""},

		{"a leader that renews after an outage, and then writes", Outage, func(s *story) {
			s.claim("a", 21.5)
			s.write("a", 22)
		}, "pass", ""},
		{"a leader that rewrites its expired claim unchanged has not renewed it", Outage, func(s *story) {
			for _, when := range []float64{4.9, 21} {
				s.lease("a", when, "lock", "a").Stored.Lease.Spec.RenewTime = new(metav1.NewMicroTime(at(4.9)))
			}
			s.succeeds(21.5)
		}, "pass", ""},
		{"a leader that writes after an outage, and then renews", Outage, func(s *story) {
			s.write("a", 21.2)
			s.claim("a", 21.5)
		}, "fail write-without-lease without-lease", ""},

		{"an update from an older version", SignalOnly, func(s *story) {
			s.write("a", 5).Stored.ResourceVersion = "100"
			s.handOver(6)
			s.write("b", 7).Sent.ResourceVersion = "99"
		}, "fail write-from-stale-cache stale-cache", ""},
		{"a conflict with someone else's change", Lag, func(s *story) {
			s.lags()
			s.write("a", 6).Stored.ResourceVersion = "100"
			w := s.write("b", 7.1)
			w.Sent.ResourceVersion, w.Status = "100", 409
			s.write("b", 9).Sent.ResourceVersion = "101"
		}, "pass", ""},
		{"a patch from lagging watches alone", Lag, func(s *story) {
			s.lags("1", "2", "3")
			s.patch("b", 7.1, "1 at another time")
		}, "fail write-from-stale-cache stale-cache", ""},
		{"a patch once the watches have passed the last write", Lag, func(s *story) {
			s.lags("1", "2", "3")
			s.patch("b", 8, "4")
		}, "pass", ""},
		{"a patch after a fresh list", Lag, func(s *story) {
			s.lags("1", "2", "3")
			s.read("b", 7.05, "list")
			s.patch("b", 7.1, "3")
		}, "pass", ""},
		{"a patch that brings an old state back", Lag, func(s *story) {
			s.lags("1", "2", "2", "3")
			s.read("b", 7.05, "get")
			s.patch("b", 7.1, "2")
		}, "fail write-from-stale-cache stale-cache", ""},
		{"a patch to a state that keeps coming back", Lag, func(s *story) {
			s.lags("busy", "done", "busy", "done")
			s.read("b", 7.05, "list")
			s.patch("b", 7.1, "busy")
		}, "pass", ""},
		{"a successor that writes only new objects", Lag, func(s *story) {
			s.lags("1", "2", "3")
			s.write("b", 7.1).Name = "new"
			s.Churn.Objects = append(s.Churn.Objects, churned("new"))
		}, "inconclusive", "not in its name"},
		{"no write during the lag", Lag, func(s *story) { s.handOver(7) }, "inconclusive", "watches lagged"},

		{"a leader that ignores TERM", SignalOnly, func(s *story) { s.Overdue = 30 * time.Second }, "fail no-exit", "30 s after TERM"},
		{"a standby that never takes over", SignalOnly, func(*story) {}, "fail no-takeover", "25 s after"},
		{"a standby that lets a frozen leader take its Lease back", Freeze, func(s *story) {
			s.Fault.Ended = at(25)
			s.claim("a", 26)
			s.write("a", 27)
		}, "fail no-takeover", ""},
		{"a standby that dies in a partition", Partition, func(s *story) {
			s.Replicas[1].Exited, s.Replicas[1].ExitCode, s.Fault.Ended = at(20), 3, at(21)
			s.claim("a", 22)
			s.write("a", 23)
		}, "inconclusive", "exit 3"},
		{"a standby that dies", SignalOnly, func(s *story) { s.Replicas[1].Exited, s.Replicas[1].ExitCode = at(7), 3 }, "inconclusive", "exit 3"},
		{"a successor that writes nothing", SignalOnly, func(s *story) { s.claim("b", 20) }, "inconclusive", "labels in the --churn manifest"},
		{"an operator that wrote only at its start", SignalOnly, func(s *story) {
			s.Ready, s.Fault, s.Churn = at(4.9), Fault{}, Churn{}
		}, "inconclusive", "Give it work with --churn"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			s := begin(tc.fault)
			tc.tell(s)
			result := s.judge()
			got, text := []string{string(result.Verdict)}, append([]string{result.Reason}, result.Notes...)
			for _, f := range result.Findings {
				got, text = append(got, f.Kind), append(text, f.What)
			}
			for _, w := range result.Marked {
				got = append(got, string(w.Class))
			}
			if all := strings.Join(text, "\n"); strings.Join(got, " ") != tc.want || !strings.Contains(all, tc.says) {
				t.Errorf("got %q, want %q and the words %q in:\n%s", got, tc.want, tc.says, all)
			}
		})
	}
}

func TestTheGapLeavesOutWritesWithoutTheLease(t *testing.T) {
	s := begin(Partition)
	s.write("a", 12)
	s.write("a", 20.5)
	s.succeeds(21)
	s.Replicas[0].Exited, s.Replicas[0].ExitCode = at(23), 1
	result := s.judge()
	if result.Gap == nil || result.Gap.String() != "9.5 s" || result.ExitCode == nil || *result.ExitCode != 1 {
		t.Errorf("the gap is %v and the leader's end %q, want 9.5 s and exit 1", result.Gap, result.Exit)
	}
}

func TestTheTimingsComeFromTheTraffic(t *testing.T) {
	s := begin(SignalOnly)
	s.lease("a", 2, "heartbeat", "a")
	s.claim("a", 6, 8, 13)
	if got, want := Leases(s.Requests), "Lease home/lock lasts 15 s and is renewed every 2 s"; len(got) != 1 || got[0].String() != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestFreeingALeaseFromAnEarlierRunIsNoTerm(t *testing.T) {
	s := begin(SignalOnly)
	s.shorten("a", 0.2, "earlier")
	s.lease("a", 0.7, "lock", "")
	s.handOver(6)
	if terms := s.judge().Timeline.Lanes[0].Terms; len(terms) != 1 {
		t.Errorf("a has the terms %v, want one", terms)
	}
	if got := Leases(s.Requests)[0].Duration.String(); got != "15 s" {
		t.Errorf("the Lease lasts %s, want 15 s", got)
	}
}

func TestNamesFromTheClusterCannotDriveATerminal(t *testing.T) {
	s := begin(SignalOnly)
	s.write("b", 12).Name = "\x1b[2J\n\u202e"
	if got, want := s.judge().Findings[0].What, `home/\x1b[2J\n\u202e`; !strings.Contains(got, want) {
		t.Errorf("%q lacks %q", got, want)
	}
}
