// Package hidden gives a public struct fields that only this module can reach. They
// connect our own packages, such as the adapter and the metrics server, without becoming
// part of the API.
//
// The struct embeds a [Fields] under an unexported alias, and [Of] returns its contents:
//
//	type adapterOptions = hidden.Fields[fromadapter.Server]
//	type Options struct{ adapterOptions }
//
//	hidden.Of(&opts).ReadyPath = "/ready"
package hidden

// Fields holds a T. It has no exported field or method for a struct to promote.
type Fields[T any] struct{ value T }

func (f *Fields[T]) fields() *T { return &f.value }

// Of returns the hidden fields of a struct that embeds a [Fields].
func Of[T any](owner interface{ fields() *T }) *T { return owner.fields() }
