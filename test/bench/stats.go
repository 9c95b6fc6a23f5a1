package main

import (
	"math"
	"slices"
)

// A Sample is the values of one measurement, in any order. The summaries of an
// empty Sample are NaN, which spreads to whatever is computed from them.
type Sample []float64

// Median is the middle value, or the mean of the middle two.
func (s Sample) Median() float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

// P95 is the smallest value that 95% of the values do not exceed. It is always
// one that was seen, and with fewer than 20 it is the largest.
func (s Sample) P95() float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	rank := (95*len(s) + 99) / 100
	return slices.Sorted(slices.Values(s))[rank-1]
}

// Sum adds the values up.
func (s Sample) Sum() (sum float64) {
	for _, value := range s {
		sum += value
	}
	return sum
}
