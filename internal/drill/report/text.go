package report

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/stepdown/stepdown/internal/drill/judge"
)

const width = 100

// WriteText writes the report for a terminal: what there is to say about each drill,
// and then a table of them all.
func (r Report) WriteText(w io.Writer) error {
	var b strings.Builder
	// explained has the drill under which each kind of finding was first explained.
	explained := map[string]string{}
	for _, d := range r.Drills {
		for _, f := range d.Findings {
			paragraph(&b, "\nFAIL "+d.Drill+": ", f.What)
			if first, ok := explained[f.Kind]; ok {
				paragraph(&b, "  ", fmt.Sprintf("See %s above for why it matters, and for the fix.", first))
				continue
			}
			explained[f.Kind] = d.Drill
			paragraph(&b, "  Why it matters: ", f.Why)
			paragraph(&b, "  Fix: ", f.Fix)
		}
	}
	r.writeGrouped(&b, "INCONCLUSIVE", func(d judge.Result) []string { return []string{d.Reason} })
	r.writeGrouped(&b, "Note on", func(d judge.Result) []string { return d.Notes })

	b.WriteString("\nNot judged:\n")
	for _, text := range r.NotJudged() {
		paragraph(&b, "  - ", text)
	}

	table := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nDRILL\tRESULT\tHANDOVER GAP\tWRITES\tREJECTED\tWITHOUT LEASE\tIN FLIGHT AT RELEASE\tSTALE CACHE\tOLD LEADER")
	for _, d := range r.Drills {
		fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%d\t%d\t%d\t%d\t%s\n",
			d.Drill, d.Verdict, gap(d), d.Writes, d.Rejected, d.WithoutLease, d.InFlightAtRelease, d.FromStaleCache, d.Exit)
	}
	_ = table.Flush() // A strings.Builder does not fail.
	b.WriteString("\n")
	for _, lease := range r.Leases {
		fmt.Fprintf(&b, "%s.\n", lease)
	}
	_, err := fmt.Fprintf(w, "%s%s\n", &b, r.Summary())
	return err
}

// writeGrouped writes each text once, with the names of the drills that have it.
func (r Report) writeGrouped(b *strings.Builder, heading string, textsOf func(judge.Result) []string) {
	var order []string
	drills := map[string][]string{}
	for _, d := range r.Drills {
		for _, text := range textsOf(d) {
			if text != "" && drills[text] == nil {
				order = append(order, text)
			}
			drills[text] = append(drills[text], d.Drill)
		}
	}
	for _, text := range order {
		paragraph(b, fmt.Sprintf("\n%s %s: ", heading, strings.Join(drills[text], ", ")), text)
	}
}

// paragraph writes text after a prefix, and indents the lines that follow the first.
func paragraph(b *strings.Builder, prefix, text string) {
	line := strings.TrimSuffix(prefix, " ")
	for word := range strings.FieldsSeq(text) {
		if len(line)+1+len(word) > width {
			b.WriteString(line + "\n")
			line = "   "
		}
		line += " " + word
	}
	b.WriteString(line + "\n")
}

func gap(d judge.Result) string {
	if d.Gap == nil {
		return "-"
	}
	return d.Gap.String()
}
