package report

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
)

func TestThePageKeepsTextAsText(t *testing.T) {
	const markup = `</title><script>alert("x")</script>`
	write := judge.Write{Request: markup, Class: judge.WithoutLease}
	var page strings.Builder
	err := Report{Operator: markup, Leases: []judge.Lease{{Name: markup}}, Drills: []judge.Result{{
		Findings: []judge.Finding{{What: markup}}, Notes: []string{markup}, Marked: []judge.Write{write},
		Timeline: judge.Timeline{Lanes: []judge.Lane{{Writes: []judge.Write{write}}}},
	}}}.WriteHTML(&page)
	if got := page.String(); err != nil || strings.Contains(got, "<script") || strings.Count(got, "&lt;script") != 7 {
		t.Errorf("got %v and:\n%s", err, got)
	}
}

func TestThePageSetsRejectedWritesApartAndSaysWhatItDidNotJudge(t *testing.T) {
	writes := []judge.Write{{Class: judge.Proper, Status: 200}, {Class: judge.Proper, Status: 409}, {Class: judge.Proper}}
	var page strings.Builder
	err := Report{NotRun: []string{"freeze"}, LeftOut: []string{"Certificate serving"}, Drills: []judge.Result{{
		Unjudged: 7, Timeline: judge.Timeline{Lanes: []judge.Lane{{Writes: writes}}},
	}}}.WriteHTML(&page)
	for text, want := range map[string]int{`<g class="write">`: 1, `<g class="rejected">`: 2, "7 writes that": 1, "not run: freeze": 1, "Certificate serving": 1} {
		if got := strings.Count(page.String(), text); got != want || err != nil {
			t.Errorf("the page has %q %d times, want %d (%v)", text, got, want, err)
		}
	}
}

func TestOnlyAWholeRunOfPassesPasses(t *testing.T) {
	pass, fail, doubt := judge.Result{Verdict: judge.Pass}, judge.Result{Verdict: judge.Fail}, judge.Result{Verdict: judge.Inconclusive}
	for _, tc := range []struct {
		report Report
		want   judge.Verdict
	}{
		{Report{Drills: []judge.Result{pass, pass}}, judge.Pass},
		{Report{Drills: []judge.Result{pass}, Incomplete: true}, judge.Inconclusive},
		{Report{Drills: []judge.Result{pass, doubt}}, judge.Inconclusive},
		{Report{Drills: []judge.Result{doubt, fail, pass}}, judge.Fail},
	} {
		if got := tc.report.Verdict(); got != tc.want {
			t.Errorf("%s The verdict is %s, want %s.", tc.report.Summary(), got, tc.want)
		}
	}
}

func TestTicksAreRoundAndIncludeTheFault(t *testing.T) {
	second := judge.Seconds(time.Second)
	got := axis{judge.Timeline{From: -6 * second, Until: 21 * second}}.Ticks()
	if want := []judge.Seconds{-5 * second, 0, 5 * second, 10 * second, 15 * second, 20 * second}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
