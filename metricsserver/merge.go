package metricsserver

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"k8s.io/apimachinery/pkg/util/sets"
)

// mergedGatherer combines two gatherers that may have the same series, and
// prefers own. prometheus.Gatherers cannot be used for this, because it reports
// an error for every duplicate series and for every help text that differs.
type mergedGatherer struct {
	own   prometheus.Gatherer
	extra prometheus.Gatherer // may be nil
}

func (m mergedGatherer) Gather() ([]*dto.MetricFamily, error) {
	families, err := m.own.Gather()
	if m.extra == nil {
		return families, err
	}
	extras, extraErr := m.extra.Gather()

	own := map[string]*dto.MetricFamily{}
	for _, family := range families {
		own[family.GetName()] = family
	}
	for _, extra := range extras {
		if family := own[extra.GetName()]; family == nil {
			families = append(families, extra)
		} else if family.GetType() == extra.GetType() {
			addMissingSeries(family, extra)
		}
	}
	slices.SortFunc(families, func(a, b *dto.MetricFamily) int { return cmp.Compare(a.GetName(), b.GetName()) })
	return families, errors.Join(err, extraErr)
}

func addMissingSeries(to, from *dto.MetricFamily) {
	have := sets.New[string]()
	for _, series := range to.GetMetric() {
		have.Insert(labelsOf(series))
	}
	for _, series := range from.GetMetric() {
		if !have.Has(labelsOf(series)) {
			to.Metric = append(to.Metric, series)
		}
	}
}

// labelsOf returns a key that identifies a series within its family. A Gatherer
// returns labels sorted, so equal label sets give equal keys.
func labelsOf(series *dto.Metric) string {
	var text []byte
	for _, label := range series.GetLabel() {
		text = fmt.Appendf(text, "%q=%q", label.GetName(), label.GetValue())
	}
	return string(text)
}
