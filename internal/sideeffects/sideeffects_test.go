package sideeffects_test

import (
	"flag"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/metrics"
	"k8s.io/klog/v2"

	// The root package imports the other public packages, apart from the blank imports and
	// the adapter, which has a test binary of its own.
	"github.com/stepdown/stepdown"
	_ "github.com/stepdown/stepdown/conditions"
	"github.com/stepdown/stepdown/internal/sideeffects"
	_ "github.com/stepdown/stepdown/stepdowntest"
	_ "github.com/stepdown/stepdown/workers"
)

var afterImport []string

func TestMain(m *testing.M) {
	afterImport = sideeffects.List()
	os.Exit(m.Run())
}

func TestImportingHasNoSideEffects(t *testing.T) {
	if len(afterImport) > 0 {
		t.Errorf("importing the packages had side effects: %q", afterImport)
	}
}

func TestNewLeavesTheHooksAlone(t *testing.T) {
	before := sideeffects.CurrentHooks()
	if _, err := stepdown.New(stepdown.Options{Name: "example", Namespace: "default", Config: &rest.Config{Host: "127.0.0.1:1"}}); err != nil {
		t.Fatal(err)
	}
	// Later hooks would silently end the check for unguarded writes.
	metrics.Register(metrics.RegisterOpts{RequestResult: struct{ metrics.ResultMetric }{before.Result}})
	if after := sideeffects.CurrentHooks(); after != before {
		t.Errorf("the hooks changed from %#v to %#v", before, after)
	}
}

// Most of these cannot be undone, or repeated under -count.
var causeSideEffects = sync.OnceFunc(func() {
	flag.Bool("example", false, "")
	prometheus.MustRegister(prometheus.NewCounterVec(prometheus.CounterOpts{Name: "example_total"}, []string{"label"}))
	http.Handle("GET /example", http.NotFoundHandler())
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE)
	log.SetOutput(io.Discard)
	klog.SetLogger(klog.Logger{})
	_ = new(klog.Level).Set("1")
})

func TestListFindsEveryKindOfSideEffect(t *testing.T) {
	causeSideEffects()
	found := sideeffects.List()
	for _, want := range []string{
		"flag example", "metric example_total", "route GET /example", "goroutine from os/signal.",
		"ignored signal", "log output", "klog output", "klog verbosity",
	} {
		if !slices.ContainsFunc(found, func(effect string) bool { return strings.HasPrefix(effect, want) }) {
			t.Errorf("%q is missing from %q", want, found)
		}
	}
}
