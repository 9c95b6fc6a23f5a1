// Package report shows the results of drills as text, as JSON and as a web page.
package report

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/stepdown/stepdown/internal/drill/judge"
	"github.com/stepdown/stepdown/internal/drill/plain"
)

// A Report is the outcome of one run of the command.
type Report struct {
	// Operator is the executable's name. Its arguments are left out, since they may be secret.
	Operator string         `json:"operator"`
	Leases   []judge.Lease  `json:"leases"`
	Drills   []judge.Result `json:"drills"`
	// Incomplete is true if the run ended before all its drills were done.
	Incomplete bool `json:"incomplete"`
	// NotRun names the drills that have no result, and LeftOut what was not applied.
	NotRun  []string `json:"drillsNotRun,omitempty"`
	LeftOut []string `json:"leftOut,omitempty"`
}

// Verdict is the worst of the drills' verdicts.
func (r Report) Verdict() judge.Verdict {
	switch {
	case r.count(judge.Fail) > 0:
		return judge.Fail
	case r.count(judge.Inconclusive) > 0 || r.Incomplete:
		return judge.Inconclusive
	}
	return judge.Pass
}

func (r Report) count(verdict judge.Verdict) int {
	return len(slices.DeleteFunc(slices.Clone(r.Drills), func(d judge.Result) bool { return d.Verdict != verdict }))
}

// Summary counts the verdicts in a sentence.
func (r Report) Summary() string {
	parts := []string{fmt.Sprint(r.count(judge.Pass), " passed")}
	if n := r.count(judge.Fail); n > 0 {
		parts = append(parts, fmt.Sprint(n, " failed"))
	}
	if n := r.count(judge.Inconclusive); n > 0 {
		parts = append(parts, fmt.Sprint(n, " inconclusive"))
	}
	summary := fmt.Sprintf("%s: %s.", plain.Count(len(r.Drills), "drill"), strings.Join(parts, ", "))
	if r.Incomplete {
		summary += " The run ended before the others were done."
	}
	return summary
}

// NotJudged lists what the verdict says nothing about.
func (r Report) NotJudged() []string {
	unjudged := 0
	for _, d := range r.Drills {
		unjudged += d.Unjudged
	}
	list := []string{"Anything outside Kubernetes, such as a call to a cloud provider, and any controller that was given no work."}
	if unjudged > 0 {
		list = append(list, plain.Count(unjudged, "write")+" that any replica may send, such as Events, reviews and dry runs.")
	}
	if len(r.NotRun) > 0 {
		list = append(list, "The drills that were not run: "+strings.Join(r.NotRun, ", ")+".")
	}
	if len(r.LeftOut) > 0 {
		list = append(list, "What was left out of --apply: "+strings.Join(r.LeftOut, "; ")+".")
	}
	return list
}

// WriteJSON writes the report as one JSON object.
func (r Report) WriteJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(struct {
		Verdict judge.Verdict `json:"verdict"`
		Report
	}{r.Verdict(), r})
}
