// Package plain prepares text for people to read.
package plain

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// Line makes text from the cluster or from an operator safe to show on one line of
// a terminal. It escapes what is not printable, and cuts the text short if it is long.
func Line(text string) string {
	const limit = 600
	var b strings.Builder
	for _, r := range text {
		switch {
		case b.Len() >= limit:
			return b.String() + "..."
		case r == '\t':
			b.WriteByte(' ')
		case unicode.IsPrint(r):
			b.WriteRune(r)
		default:
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// Duration formats d with no more digits than a reader needs.
func Duration(d time.Duration) string {
	if d = d.Round(time.Millisecond); d.Abs() < time.Second {
		return fmt.Sprintf("%d ms", d.Milliseconds())
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", d.Seconds()), ".0") + " s"
}

// Count returns "1 write" or "2 writes".
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
