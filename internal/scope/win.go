package scope

import (
	"context"
	"sync"
)

// A Win is shared by the catch-ups that follow one win of the Lease. Each of them has
// to cover the same writes: those that were complete at the win.
type Win struct {
	// Versions holds the versions that consistent reads have returned since the win.
	// Package catchup chooses the keys.
	Versions sync.Map
}

type winKey struct{}

// WithWin marks ctx as belonging to a catch-up that follows w.
func WithWin(ctx context.Context, w *Win) context.Context {
	return context.WithValue(ctx, winKey{}, w)
}

// WinOf returns the Win of ctx. Any other catch-up gets one that it shares with nobody.
func WinOf(ctx context.Context) *Win {
	if w, ok := ctx.Value(winKey{}).(*Win); ok {
		return w
	}
	return &Win{}
}
