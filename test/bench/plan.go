package main

import (
	"regexp"
	"time"
)

// A plan says how much to measure.
type plan struct {
	// rounds of graceful handover, each with perRound samples of every contender.
	rounds, perRound int
	// slowSamples is for what takes a lease duration or more, and so is done in
	// that many deployments at once.
	slowSamples int
	// pollRounds repeats that for the peers at OpenShift's timings, where each of
	// their handovers takes anything from nothing to a minute.
	pollRounds  int
	faultRounds int
	// slowFaults includes the parity faults that take minutes. onlyFaults, if it is
	// not nil, chooses them by name instead.
	slowFaults   bool
	onlyFaults   *regexp.Regexp
	outageLength time.Duration

	sizes []size
	// peerSamples limits the samples of a peer at each size, since its time is that of
	// its polling at any size.
	peerSamples    int
	backlogSamples int

	replicas      []int
	replicaRounds int

	// kinds are the numbers of conditional groups to start, in rising order.
	kinds       []int
	groupRounds int

	// reapings is also the number of searches for strays.
	guardedWrites, reapings int
}

// A size is a number of cached objects, and the samples to take with them quiet and
// with them changing.
type size struct{ objects, quiet, changing int }

var (
	fullPlan = plan{
		rounds: 7, perRound: 3, slowSamples: 5, pollRounds: 1, faultRounds: 3,
		slowFaults: true, outageLength: 90 * time.Second,
		sizes: []size{{1, 3, 3}, {10_000, 3, 3}, {100_000, 3, 3}}, peerSamples: 1, backlogSamples: 3,
		replicas: []int{5, 20}, replicaRounds: 3,
		kinds: []int{20, 200}, groupRounds: 3,
		guardedWrites: 5_000, reapings: 21,
	}
	quickPlan = plan{
		rounds: 1, perRound: 3, slowSamples: 3, pollRounds: 1, faultRounds: 1,
		outageLength: 90 * time.Second,
		sizes:        []size{{1_000, 1, 1}, {10_000, 1, 1}}, peerSamples: 1, backlogSamples: 1,
		replicas: []int{20}, replicaRounds: 1,
		kinds: []int{20, 200}, groupRounds: 1,
		guardedWrites: 500, reapings: 5,
	}
)
