package metricsserver

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"runtime/pprof"
	"strings"
	"testing"
	"testing/synctest"
)

func TestSnapshots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{Pprof: true}).start()
		const root = metricsURL + "/debug/pprof/"
		p.expect(root, 200, "/debug/pprof/heap")
		p.expect(root+"goroutine?debug=1", 200, `"goroutine":"metrics"`)
		p.expect(root+"heap", 200, "\x1f\x8b")
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		p.expect(root+"heap?gc=1&debug=1", 200, "# HeapAlloc")
		before := stats.NumForcedGC
		if runtime.ReadMemStats(&stats); stats.NumForcedGC == before {
			t.Error("gc=1 did not collect garbage")
		}
		p.expect(root+"nonesuch", 404)
		p.expect(root+"heap?debug=x", 400)
		p.expect(root+"heap?seconds=1", 400)
		p.expect(root+"profile?seconds=-1", 400)
	})
}

func TestRecordingsEndWithTheRequest(t *testing.T) {
	mux := http.NewServeMux()
	routeProfiles(mux)
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	record := func(name string) *httptest.ResponseRecorder {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequestWithContext(gone, http.MethodGet, "/debug/pprof/"+name+"?seconds=9999", nil))
		return w
	}
	for name, magic := range map[string]string{"profile": "\x1f\x8b", "trace": "go 1."} {
		if w := record(name); !strings.HasPrefix(w.Body.String(), magic) {
			t.Errorf("%s: got %d %.40q", name, w.Code, w.Body)
		}
	}

	must(t, pprof.StartCPUProfile(io.Discard))
	defer pprof.StopCPUProfile()
	if w := record("profile"); w.Code != http.StatusConflict {
		t.Errorf("a second recording: got %d, want 409", w.Code)
	}
}
