package conditions

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Together these keep a message far below the API's limit of 32 KiB.
const (
	maxKeys       = 10
	maxKeyBytes   = 320 // a namespace and a name
	maxCauseBytes = 1024
)

// describeKeys gives each key a line. Like describeCauses it sorts, since the
// same failures must give the same message or every pass would be a write.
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

// oneLine returns valid UTF-8. Anything else would not come back from the API
// server as it was sent, and so would always look changed.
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
