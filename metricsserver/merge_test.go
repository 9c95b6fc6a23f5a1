package metricsserver

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	dto "github.com/prometheus/client_model/go"
)

func TestAnOverlappingGathererAddsOnlyWhatIsNew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		phases := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "stepdown_phase", Help: "Another text."}, []string{"phase"})
		phases.WithLabelValues("leading").Set(7)
		phases.WithLabelValues("theirs").Set(7)
		theirs := prometheus.NewRegistry()
		theirs.MustRegister(phases, collectors.NewGoCollector(),
			prometheus.NewCounter(prometheus.CounterOpts{Name: "stepdown_goroutines"}),
			prometheus.NewCounter(prometheus.CounterOpts{Name: "reconciles_total"}))

		_, page := newProcess(t, Options{Gatherer: theirs}).start().get(metricsURL+"/metrics", nil)
		for series, want := range map[string]int{
			`stepdown_phase{phase="leading"} 1`: 1, `stepdown_phase{phase="leading"} 7`: 0, `stepdown_phase{phase="theirs"} 7`: 1,
			"go_goroutines ": 1, "reconciles_total ": 1, "stepdown_goroutines ": 0,
		} {
			if got := strings.Count(page, "\n"+series); got != want {
				t.Errorf("%s is served %d times, want %d", series, got, want)
			}
		}
	})
}

func TestABrokenGathererHidesNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		broken := prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) { return nil, errors.New("out of order") })
		p := newProcess(t, Options{Gatherer: broken}).start()
		p.expect(metricsURL+"/metrics", 200, `stepdown_phase{phase="leading"} 1`)
		if !strings.Contains(p.log.String(), "out of order") {
			t.Error("the failure was not logged")
		}
	})
}
