package report

import (
	_ "embed" // for the page
	"fmt"
	"html/template"
	"io"
	"net/http"
	"time"

	"github.com/stepdown/stepdown/internal/drill/judge"
)

//go:embed page.html
var pageText string

var page = template.Must(template.New("page").Funcs(template.FuncMap{
	"gap":     gap,
	"axis":    func(t judge.Timeline) axis { return axis{t} },
	"meaning": func(c judge.Class) string { return meanings[c] },
	"answer":  answer,
	"moment":  func(s judge.Seconds) string { return fmt.Sprintf("%+.3f s", time.Duration(s).Seconds()) },
}).Parse(pageText))

var meanings = map[judge.Class]string{
	judge.Proper:            "sent under the Lease",
	judge.WithoutLease:      "sent without the Lease",
	judge.InFlightAtRelease: "in flight at the release",
	judge.FromStaleCache:    "based on a stale cache",
	judge.OnTheWire:         "already on the wire when the Lease was lost",
	judge.AtWaking:          "perhaps already on its way when the process froze",
	judge.AtStart:           "sent at start-up, before leading",
}

// WriteHTML writes the report as one page that loads nothing and has no script.
func (r Report) WriteHTML(w io.Writer) error { return page.Execute(w, r) }

func answer(w judge.Write) string {
	if w.Answered == nil {
		return "no answer"
	}
	return fmt.Sprint(w.Status, " ", http.StatusText(w.Status))
}

// An axis places the moments of a timeline, in percent of its width.
type axis struct{ judge.Timeline }

// X returns the place of a moment.
func (a axis) X(at judge.Seconds) string { return a.Width(a.From, at) }

// Width returns the length of a period.
func (a axis) Width(from, until judge.Seconds) string {
	return fmt.Sprintf("%.2f%%", 100*float64(max(0, until-from))/float64(max(1, a.Until-a.From)))
}

// Ticks returns round moments to label, at most a dozen.
func (a axis) Ticks() (ticks []judge.Seconds) {
	step := a.step()
	for at := a.From / step * step; at <= a.Until; at += step {
		ticks = append(ticks, at)
	}
	return ticks
}

// Minor is true of every other tick. A narrow page leaves their labels out.
func (a axis) Minor(tick judge.Seconds) bool { return tick/a.step()%2 != 0 }

func (a axis) step() judge.Seconds {
	step := judge.Seconds(time.Second)
	for i := 0; (a.Until-a.From)/step > 11; i++ {
		step = step * []judge.Seconds{4, 5, 4}[i%3] / 2 // 1, 2, 5, 10, 20 and so on
	}
	return step
}
