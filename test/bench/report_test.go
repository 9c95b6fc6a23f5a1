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
		{memory, 3 << 19, "1.5 MiB"}, {times, 1500, "1,500×"},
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

|                                          | stepdown            | client-go |
| ---------------------------------------- | ------------------- | --------- |
| the process exits                        | –                   | 2 of 3    |
| the server's return to holding the Lease | 200 ms / 300 ms (3) | –         |
`
	if got.String() != want {
		t.Errorf("got%swant%s", &got, want)
	}
}

func TestTargetsJudgeOnlyWhatWasMeasured(t *testing.T) {
	b := &bench{plan: fullPlan}
	b.add(handoverTime, stepdown, 0.024)
	b.add(apiWrites[0].measure, stepdown, 0.002)
	b.add(handoverTime, clientGo, 2.4)
	b.add(handoverTime, stockManager, 1.2)
	b.add(openShiftHandover, stepdown, 0.02)
	b.add(openShiftHandover, clientGo, 30) // but the other peer might have been faster
	b.add(staleSent(hungLoop), adapter, 0, 0, 1)
	var got strings.Builder
	printTargets(&got, b.targets())
	const want = `
## Targets

Times and ratios are of this run's medians. Counts are totals.

|                                                 | Measured | Must              | Aim               |
| ----------------------------------------------- | -------- | ----------------- | ----------------- |
| Handover against one API write, back to back    | 12×      | ≤ 10×: **missed** | ≤ 5×: **missed**  |
| Faster than the faster peer, Kubernetes timings | 50×      | ≥ 30×: met        | ≥ 75×: **missed** |
| Stale writes, unless the Lease is given away    | 1        | ≤ 0: **missed**   |                   |
`
	if got.String() != want {
		t.Errorf("got%swant%s", &got, want)
	}
}
