package election_test

import (
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
)

func TestViewCountsExpiry(t *testing.T) {
	for _, c := range []struct {
		seen           string // one record a second, from zero
		freeAt         time.Duration
		possibleLeader string
		reason         string
	}{
		{"missing", 0, "", ""},
		{"blank", 0, "", ""}, // from a chart, and never renewed
		{"v1 blank", 15 * time.Second, "", "blanked"},
		{"v1 rival, v2 released", time.Second, "", ""},
		{"v1 rival 40s", 40 * time.Second, "rival", `held by "rival", with a lease duration of 40s`},
		{"v1 rival, v2 rival", 16 * time.Second, "rival", `held by "rival"`},
		{"v1 rival, v1 rival", 15 * time.Second, "rival", `held by "rival"`},
		{"v1 rival, v2 rival relabelled", 15 * time.Second, "rival", `held by "rival"`},
		{"v1 rival 0s", 20 * time.Second, "rival", "no lease duration: assuming 20s"},
		{"v1 rival -5s", 20 * time.Second, "rival", "no lease duration: assuming 20s"},
		{"v1 rival, v2 blank", 16 * time.Second, "rival", "blanked, and may not know for 15s"},
		{"v1 blank 0s", 0, "", ""},
		{"v1 rival, v2 blank 0s", 21 * time.Second, "", "blanked, and may not know for 20s"},
		{"v1 rival, missing, v3 blank 0s", 22 * time.Second, "", "blanked"},
		{"v1 rival 40s, missing, v3 blank 0s", 41 * time.Second, "", "blanked"},
		{"v1 rival, missing, missing", 21 * time.Second, "", "deleted"},
		{"v1 rival 40s, missing", 41 * time.Second, "", "deleted, and its holder may not know for 40s"},
		{"v1 released, missing", 21 * time.Second, "", "deleted"},
	} {
		t.Run(c.seen, func(t *testing.T) {
			v := election.View{DefaultDuration: 20 * time.Second}
			for i, text := range strings.Split(c.seen, ",") {
				v.Observe(origin.Add(time.Duration(i)*time.Second), parseRecord(text))
			}
			check.Equal(t, "free at", v.ExpiresAt.Sub(origin), c.freeAt)
			check.Equal(t, "held by", v.PossibleLeader, c.possibleLeader)
			if !strings.Contains(v.WhyNotFree(), c.reason) {
				t.Errorf("the reason is %q, want %q", v.WhyNotFree(), c.reason)
			}
		})
	}
}

func TestViewDoesNotAttributeABlankAcrossTerms(t *testing.T) {
	v, blanked := election.View{}, parseRecord("v3 blank")
	blanked.Transitions++
	v.Observe(origin, parseRecord("v1 dead"))
	v.Observe(origin, blanked)
	check.Equal(t, "held by", v.PossibleLeader, "")
	check.Equal(t, "wait", v.ExpiresAt.Sub(origin), 15*time.Second)
}

func TestViewTellsAReleaseFromAShortenedClaimThatItMissed(t *testing.T) {
	for name, c := range map[string]struct {
		acquired int64
		wait     time.Duration
	}{
		"released":        {acquired: 9},
		"cleared by hand": {acquired: 8, wait: time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			v, r := election.View{}, parseRecord("v5 released")
			r.Acquired, r.Renewed, r.Note = c.acquired, 9, election.Note{Holder: "dead", Dead: true}
			r.Transitions++
			r.Note.Farewell = election.Farewell{Transitions: r.Transitions, Drained: true}
			v.Observe(origin, parseRecord("v1 rival"))
			v.Observe(origin, r)
			check.Equal(t, "wait", v.ExpiresAt.Sub(origin), c.wait)
			if c.wait > 0 {
				check.Equal(t, "the reason", v.WhyNotFree(), "its holder was blanked, and may not know for 1s")
			}
		})
	}
}

func TestViewDoubtsAReleaseWhoseCountHasFallen(t *testing.T) {
	for name, c := range map[string]struct {
		last  string
		after time.Duration
		uid   types.UID
	}{
		"just after a later release":          {last: "v1 released"},
		"in a new object, long after a claim": {last: "v1 rival", after: time.Hour, uid: "new"},
	} {
		t.Run(name, func(t *testing.T) {
			v, last, old := election.View{DefaultDuration: 20 * time.Second}, parseRecord(c.last), parseRecord("v2 released")
			last.Transitions, old.Transitions, old.UID = 7, 3, c.uid
			v.Observe(origin, last)
			v.Observe(origin.Add(c.after), old)
			check.Equal(t, "wait", v.ExpiresAt.Sub(v.ChangedAt), v.DefaultDuration)
		})
	}
}
