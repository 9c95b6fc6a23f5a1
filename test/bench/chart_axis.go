package main

import "math"

// An axis is logarithmic, and runs from one power of ten to another.
type axis struct {
	first, last int     // exponents
	from, to    float64 // pixels
}

func newAxis(least, most, from, to float64) axis {
	// Log10 is not exact at every power of ten.
	const slack = 1e-9
	first := int(math.Floor(math.Log10(least) + slack))
	return axis{first, max(first+1, int(math.Ceil(math.Log10(most)-slack))), from, to}
}

func (a axis) at(value float64) float64 {
	return a.from + (a.to-a.from)*(math.Log10(value)-float64(a.first))/float64(a.last-a.first)
}

func (a axis) ticks() (values []float64) {
	for exponent := a.first; exponent <= a.last; exponent++ {
		values = append(values, math.Pow10(exponent))
	}
	return values
}
