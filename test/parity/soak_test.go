//go:build soak

package parity

import "testing"

func TestSlowFaults(t *testing.T) { tryAll(t, func(f Fault) bool { return f.Slow }) }
