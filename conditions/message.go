package conditions

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/sets"
)

// These limits keep a condition's message far below the API's limit of 32 KiB.
const (
	maxKeys       = 10
	maxKeyBytes   = 320 // enough for a namespace and a name
	maxCauseBytes = 1024
)

// describeKeys returns one line per key. It sorts the keys, as describeCauses
// sorts the causes, so that the same failures always give the same message.
// Otherwise every pass would cause a status update.
func describeKeys(keys sets.Set[string], cause func(key string) string) string {
	var lines []string
	for _, key := range sets.List(keys)[:min(len(keys), maxKeys)] {
		lines = append(lines, oneLine(key, maxKeyBytes)+": "+cause(key))
	}
	if more := len(keys) - maxKeys; more > 0 {
		lines = append(lines, fmt.Sprintf("and %d more", more))
	}
	return strings.Join(lines, "\n")
}

func describeCauses(causes []string) string {
	return oneLine(strings.Join(slices.Compact(slices.Sorted(slices.Values(causes))), "; "), maxCauseBytes)
}

// oneLine replaces unprintable characters and truncates text. The result is valid
// UTF-8, because the API server would alter invalid bytes, and the stored message
// would then never equal ours.
func oneLine(text string, maxBytes int) string {
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
	if len(text) > maxBytes {
		return strings.ToValidUTF8(text[:maxBytes], "") + "..."
	}
	return text
}
