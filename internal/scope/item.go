package scope

import (
	"context"
	"sync/atomic"
)

// An Item tells apart the pieces of work that run at the same time under one named
// goroutine, as a controller's reconciles do.
type Item int64

type itemKey struct{}

var lastItem atomic.Int64

// NewItem marks ctx as belonging to a piece of work of its own.
func NewItem(ctx context.Context) context.Context {
	return context.WithValue(ctx, itemKey{}, Item(lastItem.Add(1)))
}

// ItemOf returns zero if ctx has not been marked.
func ItemOf(ctx context.Context) Item {
	item, _ := ctx.Value(itemKey{}).(Item)
	return item
}
