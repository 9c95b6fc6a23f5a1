package main

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
)

// A table has a column for each contender that was measured in any of its rows.
type table struct {
	title, note string
	rows        []measure
}

// machineBlock is the name under which the description of the machine is saved.
const machineBlock = "machine"

func describeMachine(serverVersion string) string {
	return fmt.Sprintf("Measured on %s/%s with %d CPUs, %s, kube-apiserver %s and etcd without fsync, all on loopback. "+
		"The timings are 15/10/2 s unless stated. A cell is median / 95th percentile (samples). With fewer than 20 samples, that percentile is the largest.\n",
		runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.Version(), serverVersion)
}

// report prints a section, and saves it if -save is set and it has results.
func (b *bench) report(s section, took timing, complete bool) error {
	var first, all strings.Builder
	for n, t := range s.tables(b.plan) {
		if n == 0 {
			b.printTable(&first, t)
		}
		b.printTable(&all, t)
	}
	// One write, so that no line of progress lands inside a table.
	full := fmt.Sprintf("%s\nThe section %s took %v.\n", &all, s.name, took)
	fmt.Print(full)
	if !b.save || !complete || first.Len() == 0 {
		return nil
	}
	return save(".", s.name, first.String(), full)
}

func (r *results) printTable(w io.Writer, t table) {
	columns := slices.DeleteFunc(slices.Concat(ours, r.released, peers, []contender{coldManager, defaultManager}), func(c contender) bool {
		return !slices.ContainsFunc(t.rows, func(m measure) bool { return len(r.sample(m, c)) > 0 })
	})
	if len(columns) == 0 {
		return
	}
	lines := [][]string{{""}}
	for _, c := range columns {
		lines[0] = append(lines[0], c.name)
	}
	for _, m := range t.rows {
		line := []string{m.row}
		for _, c := range columns {
			line = append(line, summary(r.sample(m, c), m.unit))
		}
		lines = append(lines, line)
	}
	printMarkdown(w, t.title, t.note, lines)
}

func summary(s Sample, u unit) string {
	switch {
	case len(s) == 0:
		return "–"
	case u == quotient:
		return u.format(s.Median())
	case u == yesOrNo:
		return fmt.Sprintf("%.0f of %d", s.Sum(), len(s))
	}
	median, p95 := u.format(s.Median()), u.format(s.P95())
	if _, suffix, ok := strings.Cut(p95, " "); ok {
		median = strings.TrimSuffix(median, " "+suffix)
	}
	return fmt.Sprintf("%s / %s (%s)", median, p95, number(float64(len(s))))
}

// printMarkdown pads the cells, so that a table can be read in a terminal too.
// The first line is the heading.
func printMarkdown(w io.Writer, title, note string, lines [][]string) {
	rule := make([]string, len(lines[0]))
	for i := range rule {
		width := 3
		for _, line := range lines {
			width = max(width, len([]rune(line[i])))
		}
		rule[i] = strings.Repeat("-", width)
	}
	fmt.Fprintf(w, "\n## %s\n\n%s\n\n", title, note)
	for _, line := range slices.Insert(slices.Clone(lines), 1, rule) {
		for i, text := range line {
			fmt.Fprintf(w, "| %-*s ", len(rule[i]), text)
		}
		fmt.Fprintln(w, "|")
	}
}

func rowsFor[T any](cases []T, row func(T) measure) (rows []measure) {
	for _, c := range cases {
		rows = append(rows, row(c))
	}
	return rows
}
