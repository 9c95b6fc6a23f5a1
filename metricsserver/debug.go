package metricsserver

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/lifecycle"
)

// lifecyclePage serves /debug/lifecycle.
type lifecyclePage struct {
	status  func() lifecycle.Status
	terms   func() []handover.Term
	elector elector // may be nil
}

type processView struct {
	Phase      string          `json:"phase"`
	Unready    string          `json:"unready,omitempty"`
	Wedged     string          `json:"wedged,omitempty"`
	Lease      *leaseView      `json:"lease,omitempty"`
	Goroutines []goroutineView `json:"goroutines"`

	Terms         []termView         `json:"terms,omitempty"`
	Groups        []groupView        `json:"groups,omitempty"`
	LogBlocked    bool               `json:"logBlocked,omitempty"`
	StuckWork     []stuckWorkView    `json:"stuckWork,omitempty"`
	CacheProblems []cacheProblemView `json:"cacheProblems,omitempty"`
}

type groupView struct {
	Name       string `json:"name"`
	State      string `json:"state"`
	WaitingFor string `json:"waitingFor,omitempty"`
	Reason     string `json:"reason,omitempty"`
}

type stuckWorkView struct {
	Goroutine string  `json:"goroutine"`
	Item      string  `json:"item"`
	Age       seconds `json:"ageSeconds"`
}

type cacheProblemView struct {
	Resource string `json:"resource"`
	Reason   string `json:"reason"`
	Message  string `json:"message"`
}

type leaseView struct {
	Name      string  `json:"name"`
	Holder    string  `json:"holder"`
	Identity  string  `json:"identity"`
	Leading   bool    `json:"leading"`
	Remaining seconds `json:"remainingSeconds"`
}

type goroutineView struct {
	Name  string  `json:"name"`
	Role  string  `json:"role"`
	State string  `json:"state"`
	Age   seconds `json:"ageSeconds"`
}

// seconds is a duration that appears as a number in JSON, and in Go's duration
// format in text.
type seconds float64

func (s seconds) String() string {
	return time.Duration(float64(s) * float64(time.Second)).Round(time.Millisecond).String()
}

func (p lifecyclePage) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	format := r.URL.Query().Get("format")
	if format == "" && strings.Contains(r.Header.Get("Accept"), "application/json") {
		format = "json"
	}
	view := p.view()
	if !neededCredentials(r) {
		view.withholdDetails()
	}
	switch format {
	case "", "text":
		writeText(w, http.StatusOK, view.text())
	case "json":
		setContentType(w, "application/json")
		_ = json.NewEncoder(w).Encode(view) // it fails only if the client has gone
	default:
		writeText(w, http.StatusBadRequest, fmt.Sprintf("the format %q is unknown: use text or json\n", format))
	}
}

func (p lifecyclePage) view() processView {
	status := p.status()
	view := processView{Phase: status.Phase, Goroutines: []goroutineView{}, LogBlocked: status.LogBlocked}
	if status.Unready != nil {
		view.Unready = reason(status.Unready)
	}
	wedged := status.Wedged
	if p.elector != nil {
		l := p.elector.Status()
		wedged = errors.Join(wedged, l.Wedged)
		view.Lease = &leaseView{l.Lease, l.Holder, l.Identity, l.Leading, seconds(l.Remaining.Seconds())}
	}
	if wedged != nil {
		view.Wedged = reason(wedged)
	}
	for _, g := range status.Goroutines {
		view.Goroutines = append(view.Goroutines, goroutineView{g.Name, g.Role, g.State, seconds(time.Since(g.Started).Seconds())})
	}
	for _, t := range p.terms() {
		view.Terms = append(view.Terms, newTermView(t))
	}
	for _, g := range status.Groups {
		shown := groupView{Name: g.Name, State: g.State, WaitingFor: g.WaitingFor}
		if g.Reason != nil {
			shown.Reason = reason(g.Reason)
		}
		view.Groups = append(view.Groups, shown)
	}
	for _, w := range status.StuckWork {
		view.StuckWork = append(view.StuckWork, stuckWorkView{w.Goroutine, w.Item, seconds(time.Since(w.Started).Seconds())})
	}
	for _, problem := range status.CacheProblems {
		shown := cacheProblemView{Resource: problem.Resource, Reason: problem.Reason}
		if problem.Err != nil {
			shown.Message = reason(problem.Err)
		}
		view.CacheProblems = append(view.CacheProblems, shown)
	}
	return view
}

// withholdDetails hides all text that comes from an error or names an item of work. An
// error can hold a token, as part of a URL.
func (v *processView) withholdDetails() {
	details := []*string{&v.Unready, &v.Wedged}
	for i := range v.Terms {
		details = append(details, &v.Terms[i].Outcome)
	}
	for i := range v.Groups {
		details = append(details, &v.Groups[i].Reason)
	}
	for i := range v.StuckWork {
		details = append(details, &v.StuckWork[i].Item)
	}
	for i := range v.CacheProblems {
		details = append(details, &v.CacheProblems[i].Message)
	}
	for _, text := range details {
		if *text != "" {
			*text = "(see the log)"
		}
	}
}

func (v processView) text() string {
	var page strings.Builder
	table := tabwriter.NewWriter(&page, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = oneLine(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}

	row("Phase:", v.Phase)
	if v.Unready != "" {
		row("Unready:", v.Unready)
	}
	if v.Wedged != "" {
		row("Wedged:", v.Wedged)
	}
	if l := v.Lease; l != nil {
		row("Lease:", l.Name)
		row("Holder:", cmp.Or(l.Holder, "<none>"))
		row("Identity:", l.Identity)
		if l.Leading {
			row("Term left:", l.Remaining.String())
		}
	}
	if v.LogBlocked {
		row("Log:", "blocked")
	}
	if len(v.Terms) > 0 {
		row()
		row(termHeadings()...)
		for _, t := range v.Terms {
			row(t.cells()...)
		}
	}
	if len(v.Groups) > 0 {
		row()
		row("GROUP", "STATE", "WAITING FOR", "REASON")
		for _, g := range v.Groups {
			row(g.Name, g.State, cmp.Or(g.WaitingFor, "-"), cmp.Or(g.Reason, "-"))
		}
	}
	if len(v.StuckWork) > 0 {
		row()
		row("STUCK WORK", "GOROUTINE", "AGE")
		for _, w := range v.StuckWork {
			row(w.Item, w.Goroutine, w.Age.String())
		}
	}
	if len(v.CacheProblems) > 0 {
		row()
		row("CACHE PROBLEM", "REASON", "MESSAGE")
		for _, problem := range v.CacheProblems {
			row(problem.Resource, problem.Reason, problem.Message)
		}
	}
	row()
	row("NAME", "ROLE", "STATE", "AGE")
	for _, g := range v.Goroutines {
		row(g.Name, g.Role, g.State, g.Age.String())
	}
	_ = table.Flush() // a Builder cannot fail
	return page.String()
}
