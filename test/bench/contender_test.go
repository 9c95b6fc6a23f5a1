package main

import (
	"bytes"
	"errors"
	"os"
	"testing"
)

// The example is a main package, so the peer cannot import its reconciler.
func TestTheStockManagerRunsTheAdaptersReconciler(t *testing.T) {
	const example, peer = "../../examples/controller-runtime/reconciler.go", "stockmanager/reconciler.go"
	original, originalErr := os.ReadFile(example)
	copied, copiedErr := os.ReadFile(peer)
	if err := errors.Join(originalErr, copiedErr); err != nil || !bytes.Equal(original, copied) {
		t.Errorf("the two would not do the same job: copy %s to %s (%v)", example, peer, err)
	}
}
