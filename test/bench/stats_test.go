package main

import (
	"math"
	"slices"
	"testing"
)

func countdown(from int) (s Sample) {
	for i := range from {
		s = append(s, float64(from-i))
	}
	return s
}

func TestSummaries(t *testing.T) {
	for name, tc := range map[string]struct {
		sample           Sample
		median, p95, sum float64
	}{
		"one":        {Sample{7}, 7, 7, 7},
		"odd":        {Sample{9, 1, 2}, 2, 9, 12},
		"even":       {Sample{4, 1, 100, 2}, 3, 100, 107},
		"nineteen":   {countdown(19), 10, 19, 190},
		"twenty":     {countdown(20), 10.5, 19, 210},
		"twenty-one": {countdown(21), 11, 20, 231},
		"a hundred":  {countdown(100), 50.5, 95, 5050},
	} {
		t.Run(name, func(t *testing.T) {
			s := slices.Clone(tc.sample)
			if got, want := [3]float64{s.Median(), s.P95(), s.Sum()}, [3]float64{tc.median, tc.p95, tc.sum}; got != want {
				t.Errorf("the median, p95 and sum are %v, want %v", got, want)
			}
			if !slices.Equal(s, tc.sample) {
				t.Errorf("the sample was reordered to %v", s)
			}
		})
	}
}

func TestNothingMeasuredIsNotZero(t *testing.T) {
	if s := Sample(nil); !math.IsNaN(s.Median()) || !math.IsNaN(s.P95()) {
		t.Errorf("the median is %v and the p95 %v, want NaN", s.Median(), s.P95())
	}
}
