package main

import (
	"math"
	"strconv"
)

// A unit says how to print a value.
type unit int

const (
	count unit = iota
	seconds
	memory // in bytes
	// yesOrNo is 1 or 0.
	yesOrNo
	// A quotient is one median divided by another, and so has no samples of its own.
	quotient
)

func (u unit) format(value float64) string {
	switch u {
	case seconds:
		switch size := math.Abs(value); {
		case size == 0 || size >= 1:
			return number(value) + " s"
		case size >= 1e-3:
			return number(value*1e3) + " ms"
		}
		return number(value*1e6) + " µs"
	case memory:
		return number(value/(1<<20)) + " MiB"
	case yesOrNo:
		return strconv.FormatBool(value != 0)
	default:
		return number(value)
	}
}

// number keeps three digits, or all of those before the point, in thousands.
func number(value float64) string {
	if math.Abs(value) < 100 {
		rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
		return strconv.FormatFloat(rounded, 'f', -1, 64)
	}
	if value < 0 {
		return "-" + number(-value)
	}
	digits := strconv.FormatFloat(value, 'f', 0, 64)
	for i := len(digits) - 3; i > 0; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func oneIf(yes bool) float64 {
	if yes {
		return 1
	}
	return 0
}
