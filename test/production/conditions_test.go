package production

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/test/harness"
)

const statusName = harness.LeaseName + "-status"

func statusWrite(r proxy.Request) bool { return r.Name == statusName && r.Sent.ConfigMap != nil }

func conditionsIn(r proxy.Request) (list []metav1.Condition) {
	_ = json.Unmarshal([]byte(r.Sent.ConfigMap.Data["conditions"]), &list) // watchStatus reports a bad list
	return list
}

// reports matches a status write in which exactly these conditions are True.
func reports(want ...string) proxy.Match {
	return func(r proxy.Request) bool {
		return statusWrite(r) && !slices.ContainsFunc(conditionsIn(r), func(c metav1.Condition) bool {
			return slices.Contains(want, c.Type) != (c.Status == metav1.ConditionTrue)
		})
	}
}

var (
	healthy  = reports(conditions.Available)
	retrying = reports(conditions.Available, conditions.Progressing)
	degraded = reports(conditions.Available, conditions.Degraded)
)

func anyDegraded(r proxy.Request) bool {
	return statusWrite(r) && meta.IsStatusConditionTrue(conditionsIn(r), conditions.Degraded)
}

// watchStatus starts a healthy leader. At the end of the test it checks what
// must hold of every status write.
func watchStatus(t *testing.T, s *harness.Scenario) *harness.Actor {
	t.Cleanup(func() {
		var last map[string]string
		for _, w := range s.Recorder.Requests(statusWrite, proxy.Succeeded) {
			list := conditionsIn(w)
			if errs := validation.ValidateConditions(list, field.NewPath("conditions")); len(errs) > 0 || len(list) != 3 {
				t.Errorf("the conditions %v are not valid: %v", list, errs)
			}
			if !meta.IsStatusConditionTrue(list, conditions.Available) {
				t.Errorf("it was not Available: %v", list)
			}
			if maps.Equal(last, w.Sent.ConfigMap.Data) {
				t.Errorf("the same status was written again: %s", w)
			}
			last = w.Sent.ConfigMap.Data
		}
	})
	a := s.Leader("a")
	a.Awaits(ever, healthy, proxy.Succeeded)
	return a
}

// holdInRetry breaks enough writes to make it retry in earnest, and holds the
// next. It returns once the status says so.
func holdInRetry(s *harness.Scenario, r *harness.Actor, hold proxy.Fault) (since time.Time, lift func()) {
	for range 5 {
		r.Proxy.Inject(proxy.Reset().Once(), s.Copy)
	}
	since, lift = time.Now(), r.Proxy.Inject(hold, s.Copy)
	s.Edit(harness.Source)
	r.Awaits(since, retrying, proxy.Succeeded)
	r.Awaits(since, s.Copy, func(r proxy.Request) bool { return r.Fault == hold.String() })
	return time.Now(), lift
}

func TestTheStatusNamesTheLeaderAndIsRepaired(t *testing.T) {
	s := parallel(t, lasting...)
	a := s.Leader("a")
	identity, statuses := a.Logs("Lease acquired").Fields["identity"], admin().CoreV1().ConfigMaps(s.Namespace)
	namesIt := func(r proxy.Request) bool { return healthy(r) && r.Sent.ConfigMap.Data["leader"] == identity }
	last := a.Awaits(ever, namesIt, proxy.Succeeded)

	for _, damage := range []string{`{"data":{"leader":"impostor"}}`, `{"data":{"conditions":"["}}`, `{"data":null}`} {
		must(t, errorOf(statuses.Patch(s.Context(), statusName, types.MergePatchType, []byte(damage), metav1.PatchOptions{})))
		last = a.Awaits(last.Arrived, namesIt, proxy.Succeeded)
	}
	must(t, statuses.Delete(s.Context(), statusName, metav1.DeleteOptions{}))
	a.Awaits(last.Arrived, namesIt, proxy.Succeeded)

	s.Settle()
	status, err := statuses.Get(s.Context(), statusName, metav1.GetOptions{})
	must(t, err)
	if leader, ok := status.Data["leader"]; !ok || leader != "" {
		t.Errorf("after the step-down the status is %v", status.Data)
	}
}

func TestTransientErrorsAreRetriedWithoutDegrading(t *testing.T) {
	s := parallel(t, lasting...)
	a := watchStatus(t, s)
	since, lift := holdInRetry(s, a, proxy.Delay(proxy.UntilLifted))

	// The write that was held now meets a conflict, and the next one a 429.
	a.Proxy.Inject(proxy.Throttle().Once(), s.Copy)
	must(t, errorOf(admin().CoreV1().ConfigMaps(s.Target).Patch(s.Context(), harness.Source, types.MergePatchType,
		[]byte(`{"metadata":{"labels":{"touched":"true"}}}`), metav1.PatchOptions{})))
	lift()
	a.Awaits(ever, s.Copy, func(r proxy.Request) bool { return r.Status == 409 })
	a.Awaits(since, healthy, proxy.Succeeded)
	s.Settle()
	s.Never("it degraded", anyDegraded)
}

func TestALastingOutageDegradesAndClears(t *testing.T) {
	s := parallel(t, lasting...)
	a := watchStatus(t, s)
	since, lift := time.Now(), a.Proxy.Inject(proxy.Reset(), s.Copy)
	s.Edit(harness.Source)
	report := a.Awaits(a.Awaits(since, retrying).Arrived, degraded)
	contains(t, meta.FindStatusCondition(conditionsIn(report), conditions.Degraded).Message, s.Target+"/"+harness.Source, "stream error")
	lift()
	a.Awaits(report.Arrived, healthy, proxy.Succeeded)
	s.Settle()
}

func TestDegradedSurvivesAHandoverAndClears(t *testing.T) {
	s := parallel(t, lasting...)
	a, b, missing := watchStatus(t, s), s.Standby("b"), s.Target+"-missing"
	since := time.Now()
	s.Edit("troubled", missing)
	report := a.Awaits(since, statusWrite, proxy.Succeeded)
	if !degraded(report) {
		t.Fatalf("it did not degrade at once: %v", conditionsIn(report))
	}
	contains(t, meta.FindStatusCondition(conditionsIn(report), conditions.Degraded).Message, missing+"/troubled", "not found")

	a.Renews(3) // transition times are in whole seconds
	end(a, syscall.SIGTERM)
	b.Works()
	b.Renews(3)
	var leaders []string
	for _, w := range s.Recorder.Requests(statusWrite, func(r proxy.Request) bool { return r.Arrived.After(report.Arrived) }) {
		pod, _, _ := strings.Cut(w.Sent.ConfigMap.Data["leader"], "_")
		if leaders = append(leaders, pod); !slices.Equal(conditionsIn(w), conditionsIn(report)) {
			t.Errorf("the conditions changed from %v to %v", conditionsIn(report), conditionsIn(w))
		}
	}
	if !slices.Equal(leaders, []string{"", "b"}) {
		t.Errorf("the status named the leaders %q, want nobody and then b", leaders)
	}

	createNamespace(t, missing)
	before := conditionsIn(report)
	for i, c := range conditionsIn(b.Awaits(ever, healthy, proxy.Succeeded)) {
		if moved := !c.LastTransitionTime.Equal(&before[i].LastTransitionTime); moved != (c.Type == conditions.Degraded) {
			t.Errorf("the transition time of %s went from %v to %v", c.Type, before[i].LastTransitionTime, c.LastTransitionTime)
		}
	}
	s.Settle()
}

func TestAStepDownIsNotDegraded(t *testing.T) {
	s := parallel(t, lasting...)
	a := watchStatus(t, s)
	a.Proxy.Inject(proxy.Reset(), s.Copy)
	since := time.Now()
	s.Edit(harness.Source)
	a.Awaits(since, retrying)
	end(a, syscall.SIGTERM)
	s.Never("it degraded", anyDegraded)
}

func TestALostLeaseIsNotDegraded(t *testing.T) {
	s := parallel(t, append(timings(shortLease), "--leader-elect-rejoin")...)
	a := watchStatus(t, s)
	since, _ := holdInRetry(s, a, proxy.Stall())
	a.Proxy.Inject(proxy.Reset(), proxy.Lease)
	a.Logs("Lease lost")
	a.Awaits(ever, s.Copy, proxy.Abandoned)
	must(t, a.Proxy.Heal())
	a.Awaits(since, healthy, proxy.Succeeded)
	s.Settle()
	s.Never("it degraded", anyDegraded)
}
