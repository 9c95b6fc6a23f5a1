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

func printHeading(w io.Writer, serverVersion string) {
	fmt.Fprintf(w, "# Benchmark\n\n%s/%s, %d CPUs, %s, kube-apiserver %s, etcd without fsync. ",
		runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.Version(), serverVersion)
	fmt.Fprint(w, "Each replica reaches the server through a recording proxy on loopback. Timings are 15/10/2 s unless stated.\n\n",
		"A cell is median / p95 (samples). With fewer than 20 samples the p95 is the largest.\n")
}

// printSection makes one write, so that no line of progress lands inside a table.
func (b *bench) printSection(w io.Writer, s section, took timing) {
	var text strings.Builder
	for _, t := range s.tables(b.plan) {
		b.printTable(&text, t)
	}
	fmt.Fprintf(w, "%s\nThe section %s took %v.\n", &text, s.name, took)
}

func (r *results) printTable(w io.Writer, t table) {
	columns := slices.DeleteFunc(slices.Concat(contenders, []contender{coldManager}), func(c contender) bool {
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
	return fmt.Sprintf("%s / %s (%s)", u.format(s.Median()), u.format(s.P95()), number(float64(len(s))))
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
