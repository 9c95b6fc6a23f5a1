package main

import (
	"fmt"
	"io"
	"math"
	"slices"
)

// A target is a figure of this run, and the limits that it is held to.
type target struct {
	name      string
	value     float64
	unit      unit
	must, aim limit
}

// The zero limit is none.
type limit struct {
	sign  string
	bound float64
}

func atMost(bound float64) limit  { return limit{"≤", bound} }
func atLeast(bound float64) limit { return limit{"≥", bound} }

func (l limit) judge(value float64, u unit) string {
	if l == (limit{}) {
		return ""
	}
	verdict := "**missed**"
	if l == atMost(l.bound) && value <= l.bound || l == atLeast(l.bound) && value >= l.bound {
		verdict = "met"
	}
	return fmt.Sprintf("%s %s: %s", l.sign, u.format(l.bound), verdict)
}

func (b *bench) targets() []target {
	var none limit
	our := func(m measure) float64 { return b.median(m, stepdown) }
	lead := func(m measure) float64 { return min(b.median(m, clientGo), b.median(m, stockManager)) / our(m) }

	var targets []target
	for _, write := range apiWrites {
		targets = append(targets, target{"Handover against " + write.row, our(handoverTime) / our(write.measure), times, atMost(10), atMost(5)})
	}
	targets = append(targets,
		target{"Faster than the faster peer, Kubernetes timings", lead(handoverTime), times, atLeast(30), atLeast(75)},
		target{"Faster than the faster peer, OpenShift timings", lead(openShiftHandover), times, atLeast(500), atLeast(1500)})
	for _, a := range activities {
		targets = append(targets,
			target{"Faster than the faster peer, 10,000 objects, " + a.name, lead(a.handover(10_000)), times, atLeast(5), atLeast(30)},
			target{"Faster than the faster peer, 100,000 objects, " + a.name, lead(a.handover(100_000)), times, atLeast(1), atLeast(10)})
	}
	for _, role := range roles {
		m := residentMemory(role, 10_000)
		targets = append(targets, target{"Memory against client-go, " + m.row, our(m) / b.median(m, clientGo), times, atMost(1.4), atMost(1.1)})
	}
	for _, s := range b.sizes {
		m := catchUp(quiet, s.objects)
		targets = append(targets, target{"Catch-up against one metadata list, " + m.row, our(m) / our(metadataList(s.objects)), times, atMost(1.5), none})
	}
	avoidable := slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return f.name == givenAway.name })
	return append(targets, []target{
		{"Adapter, faster than the stock manager", b.median(handoverTime, stockManager) / b.median(handoverTime, adapter), times, atLeast(10), none},
		{"Takeover after KILL, beyond expiry", our(takeoverTime), seconds, atMost(0.25), none},
		{"Restart in place", our(restartTime), seconds, atMost(1), none},
		{"Rejoin after the server's return", our(rejoinTime), seconds, atMost(kubernetesTimings.RetryPeriod.Seconds()), none},
		{"Added to a write by the guard", 100 * (our(guardedWrite)/our(plainWrite) - 1), percent, atMost(2), none},
		{"A standby's idle Lease requests", b.total(idleRequests), count, atMost(0), none},
		{"Stale writes, unless the Lease is given away", b.total(rowsFor(avoidable, staleSent)...), count, atMost(0), none},
		{"Reaping one of 10,000 goroutines against one of 1,000", our(reaping(10_000)) / our(reaping(1_000)) / 10, times, atMost(2), none},
	}...)
}

// total adds up what was counted of stepdown and its adapter. It is NaN if nothing was.
func (r *results) total(measures ...measure) float64 {
	sum, samples := 0.0, 0
	for _, m := range measures {
		for _, c := range ours {
			sum, samples = sum+r.sample(m, c).Sum(), samples+len(r.sample(m, c))
		}
	}
	if samples == 0 {
		return math.NaN()
	}
	return sum
}

// printTargets leaves out what this run has not measured.
func printTargets(w io.Writer, targets []target) {
	lines := [][]string{{"", "Measured", "Must", "Aim"}}
	for _, t := range targets {
		if !math.IsNaN(t.value) {
			lines = append(lines, []string{t.name, t.unit.format(t.value), t.must.judge(t.value, t.unit), t.aim.judge(t.value, t.unit)})
		}
	}
	if len(lines) > 1 {
		printMarkdown(w, "Targets", "Times and ratios are of this run's medians. Counts are totals.", lines)
	}
}
