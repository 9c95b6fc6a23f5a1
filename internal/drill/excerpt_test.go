package drill

import (
	"strings"
	"testing"
)

func TestAnExcerptHoldsNoBodyAndNoToken(t *testing.T) {
	const output = `I0101 round_trippers.go:527] "Request" headers="Authorization: Bearer TOKEN"
{"msg":"Request Body","body":"hunter2"}
I0101 type.go:204] "Response Body" body=<
	{"password":"hunter2"}
 >
I0101 request.go:1210] Request Body:
00000000  68 75 6e 74 65 72 32  |hunter2|
cannot start
`
	got := excerpt(output, "TOKEN")
	if strings.Contains(got, "hunter2") || strings.Contains(got, "TOKEN") || !strings.HasSuffix(got, "| cannot start") {
		t.Errorf("got:\n%s", got)
	}
}

func TestAnExcerptKeepsTheLineBeforeALongUsage(t *testing.T) {
	got := excerpt("unknown flag -x\n"+strings.Repeat("  -flag\n", 50), "TOKEN")
	if !strings.Contains(got, "unknown flag -x") || strings.Count(got, "-flag") != 10 {
		t.Errorf("got:\n%s", got)
	}
}
