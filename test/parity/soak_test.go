//go:build soak

package parity

import "testing"

func TestSlowFaults(t *testing.T) { tryAll(t, true, func(f Fault) bool { return f.Slow }) }

// The stock manager recovers wherever a fault does not say otherwise, which shows that
// the comparison is fair.
func TestStockManager(t *testing.T) { tryAll(t, false, func(f Fault) bool { return !f.StopsStock }) }
