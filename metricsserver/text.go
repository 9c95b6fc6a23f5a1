package metricsserver

import (
	"io"
	"net/http"
	"strconv"
	"strings"
)

// writeText keeps a browser from taking text from the cluster for markup.
func writeText(w http.ResponseWriter, code int, text string) {
	setContentType(w, "text/plain; charset=utf-8")
	w.WriteHeader(code)
	_, _ = io.WriteString(w, text) // a client that has gone needs no answer
}

func setContentType(w http.ResponseWriter, contentType string) {
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("X-Content-Type-Options", "nosniff")
}

// oneLine escapes whatever could start a line of its own, or drive a terminal.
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

// reason puts the parts of a joined error side by side.
func reason(err error) string {
	return oneLine(strings.ReplaceAll(err.Error(), "\n", "; "))
}
