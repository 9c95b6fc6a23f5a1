package metricsserver

import (
	"io"
	"net/http"
	"strconv"
	"strings"
)

// writeText sends a plain-text response, with headers that stop a browser from
// interpreting text from the cluster as HTML.
func writeText(w http.ResponseWriter, code int, text string) {
	setContentType(w, "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, _ = io.WriteString(w, text) // it fails only if the client has disconnected
}

func setContentType(w http.ResponseWriter, contentType string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
}

// oneLine escapes line breaks, terminal control codes and other unprintable
// characters.
func oneLine(text string) string {
	var line strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			line.WriteRune(r)
		} else {
			line.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return line.String()
}

// reason formats err on one line, with the parts of a joined error separated by
// semicolons.
func reason(err error) string {
	return oneLine(strings.ReplaceAll(err.Error(), "\n", "; "))
}
