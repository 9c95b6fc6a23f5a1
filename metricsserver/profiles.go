package metricsserver

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"runtime/pprof"
	"runtime/trace"
	"strconv"
	"strings"
	"time"
)

// routeProfiles adds the profiling routes. It avoids net/http/pprof, because
// importing that package would add the routes to http.DefaultServeMux in every
// program that uses this one.
func routeProfiles(mux *http.ServeMux) {
	mux.HandleFunc("/debug/pprof/{$}", serveProfileIndex)
	mux.HandleFunc("/debug/pprof/{name}", serveSnapshot)
	mux.Handle("/debug/pprof/profile", recording{pprof.StartCPUProfile, pprof.StopCPUProfile, "30"})
	mux.Handle("/debug/pprof/trace", recording{trace.Start, trace.Stop, "1"})
}

func serveProfileIndex(w http.ResponseWriter, _ *http.Request) {
	var page strings.Builder
	for _, profile := range pprof.Profiles() {
		fmt.Fprintf(&page, "/debug/pprof/%s?debug=1\n", profile.Name())
	}
	page.WriteString("/debug/pprof/profile?seconds=30\n/debug/pprof/trace?seconds=1\n")
	writeText(w, http.StatusOK, page.String())
}

func serveSnapshot(w http.ResponseWriter, r *http.Request) {
	profile := pprof.Lookup(r.PathValue("name"))
	debug, err := strconv.ParseUint(cmp.Or(r.FormValue("debug"), "0"), 10, 8)
	switch {
	case profile == nil:
		writeText(w, http.StatusNotFound, "there is no such profile: see /debug/pprof/\n")
		return
	case err != nil:
		writeText(w, http.StatusBadRequest, "debug is not valid: use 0, 1 or 2\n")
		return
	case r.FormValue("seconds") != "":
		writeText(w, http.StatusBadRequest, "this profile is a snapshot: take two, and compare them with go tool pprof -base\n")
		return
	case debug == 0:
		setContentType(w, "application/octet-stream")
	default:
		setContentType(w, "text/plain; charset=utf-8")
	}
	if r.FormValue("gc") == "1" { // as in net/http/pprof
		runtime.GC()
	}
	_ = profile.WriteTo(w, int(debug)) // it fails only if the client has gone
}

// A recording serves a profile that is collected over a period of time.
type recording struct {
	start          func(io.Writer) error
	stop           func()
	defaultSeconds string
}

func (p recording) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	length, err := time.ParseDuration(cmp.Or(r.FormValue("seconds"), p.defaultSeconds) + "s")
	if err != nil || length <= 0 {
		writeText(w, http.StatusBadRequest, "seconds is not valid: use a positive number\n")
		return
	}
	setContentType(w, "application/octet-stream")
	if err := p.start(w); err != nil {
		writeText(w, http.StatusConflict, err.Error()+": wait for the running profile to end\n")
		return
	}
	defer p.stop()
	select {
	case <-time.After(length):
	case <-r.Context().Done():
	}
}
