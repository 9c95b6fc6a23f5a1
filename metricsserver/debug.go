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
	view := p.view(detailer(neededCredentials(r)))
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

// A detailer is true if the page may show text that comes from an error or names an item of
// work. An error can hold a token, as part of a URL.
type detailer bool

func (d detailer) text(text string) string {
	if d {
		return text
	}
	return "(see the log)"
}

func (d detailer) err(err error) string {
	if err == nil {
		return ""
	}
	return d.text(reason(err))
}

func (p lifecyclePage) view(show detailer) processView {
	status := p.status()
	view := processView{Phase: status.Phase, Goroutines: []goroutineView{}, LogBlocked: status.LogBlocked}
	if p.elector != nil {
		l := p.elector.Status()
		status.Wedged = errors.Join(status.Wedged, l.Wedged)
		view.Lease = &leaseView{l.Lease, l.Holder, l.Identity, l.Leading, seconds(l.Remaining.Seconds())}
	}
	view.Unready, view.Wedged = show.err(status.Unready), show.err(status.Wedged)
	for _, g := range status.Goroutines {
		view.Goroutines = append(view.Goroutines, goroutineView{g.Name, g.Role, g.State, seconds(time.Since(g.Started).Seconds())})
	}
	for _, t := range p.terms() {
		view.Terms = append(view.Terms, newTermView(t, show))
	}
	for _, g := range status.Groups {
		view.Groups = append(view.Groups, groupView{g.Name, g.State, g.WaitingFor, show.err(g.Reason)})
	}
	for _, w := range status.StuckWork {
		view.StuckWork = append(view.StuckWork, stuckWorkView{w.Goroutine, show.text(w.Item), seconds(time.Since(w.Started).Seconds())})
	}
	for _, problem := range status.CacheProblems {
		view.CacheProblems = append(view.CacheProblems, cacheProblemView{problem.Resource, problem.Reason, show.err(problem.Err)})
	}
	return view
}

func (v processView) text() string {
	var page strings.Builder
	table := tabwriter.NewWriter(&page, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(oneLine(cell), "-")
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
	writeTable(row, v.Terms, termView.cells, "TERM", "WON", "CAUSE", "PREVIOUS HOLDER", "GAP", "CATCH-UP", "ENDED", "OUTCOME")
	writeTable(row, v.Groups, groupView.cells, "GROUP", "STATE", "WAITING FOR", "REASON")
	writeTable(row, v.StuckWork, stuckWorkView.cells, "STUCK WORK", "GOROUTINE", "AGE")
	writeTable(row, v.CacheProblems, cacheProblemView.cells, "CACHE PROBLEM", "REASON", "MESSAGE")
	writeTable(row, v.Goroutines, goroutineView.cells, "NAME", "ROLE", "STATE", "AGE")
	_ = table.Flush() // a Builder cannot fail
	return page.String()
}

func (g groupView) cells() []string        { return []string{g.Name, g.State, g.WaitingFor, g.Reason} }
func (w stuckWorkView) cells() []string    { return []string{w.Item, w.Goroutine, w.Age.String()} }
func (p cacheProblemView) cells() []string { return []string{p.Resource, p.Reason, p.Message} }
func (g goroutineView) cells() []string    { return []string{g.Name, g.Role, g.State, g.Age.String()} }

// writeTable writes nothing if there are no items.
func writeTable[T any](row func(...string), items []T, cells func(T) []string, headings ...string) {
	for i, item := range items {
		if i == 0 {
			row()
			row(headings...)
		}
		row(cells(item)...)
	}
}
