package main

import (
	"strings"
	"testing"
)

func TestFormat(t *testing.T) {
	for _, tc := range []struct {
		unit  unit
		value float64
		want  string
	}{
		{count, 0, "0"}, {count, 99.96, "100"}, {count, 100000, "100,000"}, {count, -123456, "-123,456"},
		{seconds, 0.018345, "18.3 ms"}, {seconds, -0.0002, "-200 µs"}, {seconds, 31, "31 s"},
		{memory, 3 << 19, "1.5 MiB"},
	} {
		if got := tc.unit.format(tc.value); got != tc.want {
			t.Errorf("%v is written %q, want %q", tc.value, got, tc.want)
		}
	}
}

func TestTableShowsOnlyMeasuredContenders(t *testing.T) {
	var r results
	r.add(rejoinTime, stepdown, 0.3, 0.1, 0.2)
	r.add(outageExit, clientGo, 1, 0, 1)
	var got strings.Builder
	r.printTable(&got, table{"Title", "Note.", []measure{outageExit, rejoinTime}})
	const want = `
## Title

Note.

|                                          | stepdown         | client-go |
| ---------------------------------------- | ---------------- | --------- |
| the process exits                        | –                | 2 of 3    |
| the server's return to holding the Lease | 200 / 300 ms (3) | –         |
`
	if got.String() != want {
		t.Errorf("got%swant%s", &got, want)
	}
}
