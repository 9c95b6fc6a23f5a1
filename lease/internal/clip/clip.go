// Package clip shortens text that comes from the cluster, so that a huge field
// or error message cannot flood a log.
package clip

import (
	"fmt"
	"strings"
)

// Name shortens an identity, an object's name or a similar field.
func Name(text string) string { return to(text, 128) }

// Message shortens a sentence or a list.
func Message(text string) string { return to(text, 1024) }

// Error wraps err so that its text is no longer than a [Message].
func Error(err error) error { return clippedError{err} }

type clippedError struct{ error }

func (e clippedError) Error() string { return Message(e.error.Error()) }
func (e clippedError) Unwrap() error { return e.error }

func to(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	return fmt.Sprintf("%s... (%d bytes)", strings.ToValidUTF8(text[:limit], ""), len(text))
}
