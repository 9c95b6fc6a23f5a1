//go:build soak

package drill_test

import (
	"slices"
	"testing"
)

func TestEveryDrill(t *testing.T) {
	for _, program := range slices.Concat(ours, peers) {
		t.Run(program.Name(), func(t *testing.T) {
			t.Parallel()
			expectVerdicts(t, program, "term,kill,freeze,partition,slow-write,lag,outage,second-term")
		})
	}
}
