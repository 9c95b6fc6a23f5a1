package drill

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/stepdown/stepdown/internal/drill/plain"
)

// loggedBody matches the body of a request or a response, which client-go logs at high
// verbosity. It goes on in the following lines for as long as they are indented, or
// belong to a hex dump.
var loggedBody = regexp.MustCompile(`(?m)^.*(Request|Response) Body.*(\n([ \t]|[0-9a-f]{8}  ).*)*`)

// withLog returns an error that ends with an excerpt of a replica's output.
func withLog(of *replica, format string, args ...any) error {
	return fmt.Errorf("%s\n%s", fmt.Sprintf(format, args...), excerpt(of.output(), of.proxy.Config().BearerToken))
}

// excerpt quotes the last lines of a replica's output, without its token or any body.
func excerpt(output, token string) string {
	const shown = 10
	if output == "" {
		return "It printed nothing."
	}
	output = loggedBody.ReplaceAllString(strings.ReplaceAll(output, token, "(token)"), "(the body of a request is left out)")
	var lines []string
	for line := range strings.Lines(output) {
		lines = append(lines, "\n  | "+plain.Line(strings.TrimRight(line, "\r\n")))
	}
	if len(lines) <= shown {
		return "Its output was:" + strings.Join(lines, "")
	}
	// A program that is given a wrong flag names it first, and then prints its usage.
	return "Its output began with:" + lines[0] + "\nIt ended with:" + strings.Join(lines[len(lines)-shown:], "")
}
