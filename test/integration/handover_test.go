package integration

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/stepdown/stepdown/internal/drill/replica"
	"github.com/stepdown/stepdown/test/harness"
)

// One Lease passes through a first election, a restart in place, a release and an expiry.
func TestNewLeaderReportsTheHandover(t *testing.T) {
	forEach(t, operators, expiring, func(t *testing.T, s *harness.Scenario) {
		dir := t.TempDir()
		first := container(s, dir).Start()
		previous, _ := wantHandover(t, s, first, "first-election", "", "")

		first.Crash()
		first.Proxy.Flush() // its last renewal must not land after the next container has read the Lease
		restarted := container(s, dir).Start()
		previous, _ = wantHandover(t, s, restarted, "proved-dead", previous, "first-read")

		b := s.Standby("b")
		restarted.Send(syscall.SIGTERM)
		previous, _ = wantHandover(t, s, b, "released", previous, "release")
		restarted.Exits(0)

		c := s.Standby("c")
		b.Renews(2)
		b.Crash()
		if _, gap := wantHandover(t, s, c, "expired", previous, "last-renewal"); gap < leaseDuration {
			t.Errorf("the gap of an expiry is %v, which is less than the lease duration", gap)
		}
		s.Settle()
	})
}

// wantHandover checks that the log, the metrics, the debug page and the Event all
// describe the same handover to r.
func wantHandover(t *testing.T, s *harness.Scenario, r *harness.Actor, cause, previous, gapFrom string) (identity string, gap time.Duration) {
	t.Helper()
	line := r.Logs("Handover complete")
	identity = r.Logs("Lease acquired").Fields["identity"]
	if !line.Is("Handover complete", "identity", identity, "cause", cause, "previousHolder", previous, "gapFrom", gapFrom) {
		t.Fatalf("want the cause %s, the previous holder %q and a gap from %q: %s", cause, previous, gapFrom, line.Raw)
	}

	for _, series := range []string{
		fmt.Sprintf("stepdown_handovers_total{cause=%q}", cause),
		fmt.Sprintf("stepdown_last_handover_info{cause=%q,previous_holder=%q}", cause, previous),
		"stepdown_handover_catch_up_seconds_count",
	} {
		if got, err := r.Metric(s.Context(), series); err != nil || got != 1 {
			t.Errorf("%s is %v (%v), want 1", series, got, err)
		}
	}

	var page struct {
		Terms []struct {
			Identity, Cause, PreviousHolder string
			GapSeconds, CatchUpSeconds      float64
		}
	}
	_, body, err := r.Get(s.Context(), replica.Metrics, "/debug/lifecycle?format=json")
	s.Must(err)
	s.Must(json.Unmarshal([]byte(body), &page))
	if len(page.Terms) != 1 {
		t.Fatalf("want one term on the page: %s", body)
	}
	term := page.Terms[0]
	if term.Identity != identity || term.Cause != cause || term.PreviousHolder != previous ||
		term.CatchUpSeconds <= 0 || gapFrom != "" && term.GapSeconds < term.CatchUpSeconds {
		t.Errorf("the page has %+v, and the log has %s", term, line.Raw)
	}

	s.Eventually(func(ctx context.Context) error {
		events, err := s.Outsider.CoreV1().Events(s.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "reason=LeaderHandover,involvedObject.kind=Lease"})
		if err != nil {
			return err
		}
		var messages []string
		for _, event := range events.Items {
			if strings.HasPrefix(event.Message, identity) {
				messages = append(messages, event.Message)
			}
		}
		if len(messages) != 1 || !strings.Contains(messages[0], "cause "+cause) || !strings.Contains(messages[0], previous) {
			return fmt.Errorf("want one Event with the cause %s and the previous holder %q: %q", cause, previous, messages)
		}
		t.Log(messages[0])
		return nil
	})
	return identity, time.Duration(term.GapSeconds * float64(time.Second))
}
