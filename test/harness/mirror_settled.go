package harness

import (
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/stepdown/stepdown/internal/drill/history"
	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// CheckSettled judges the end of a history whose faults stopped at healed, and
// whose replicas were then given time to work and asked to stop. Somebody must
// have led since, the copies must match their sources, and the Lease must be free.
func (h MirrorHistory) CheckSettled(healed time.Time) error {
	terms := h.Terms()
	if len(terms) == 0 {
		return fmt.Errorf("%w: nobody ever led", ErrUnsettled)
	}
	var found history.Violations
	records := h.Records()
	if holder := records[len(records)-1].Stored.Holder(); holder != "" {
		found.Add(fmt.Errorf("%w: the Lease is left to %.60q", ErrUnsettled, holder))
	} else if terms[len(terms)-1].Released.Before(healed) {
		found.Add(fmt.Errorf("%w: nobody led after the faults stopped", ErrUnsettled))
	}
	return errors.Join(append(found, h.CheckConverged())...)
}

// CheckConverged returns an error unless each target of each source was last
// given the source's version, and every other copy is gone.
func (h MirrorHistory) CheckConverged() error {
	sources := map[string]proxy.Body{}
	copies := map[types.NamespacedName]int{}
	for _, r := range h.Writes(proxy.Resource("configmaps")) {
		key := types.NamespacedName{Namespace: r.Namespace, Name: r.Name}
		switch {
		case h.isSource(r):
			sources[r.Name] = r.Stored
		case r.Verb == "delete" && (proxy.Succeeded(r) || r.Status == http.StatusNotFound):
			delete(copies, key)
		case proxy.Succeeded(r) && Version(r.Stored) > 0:
			copies[key] = Version(r.Stored)
		}
	}

	var found history.Violations
	for name, source := range sources {
		if Version(source) == 0 || source.ConfigMap.Labels[SourceLabel] != "true" {
			continue
		}
		for target := range strings.FieldsFuncSeq(source.ConfigMap.Annotations[TargetsAnnotation], func(r rune) bool { return r == ',' }) {
			key := types.NamespacedName{Namespace: target, Name: name}
			if copies[key] != Version(source) {
				found.Add(fmt.Errorf("%w: copy %s is at version %d, its source at %d", ErrUnsettled, key, copies[key], Version(source)))
			}
			delete(copies, key)
		}
	}
	for key := range copies {
		found.Add(fmt.Errorf("%w: copy %s has outlived its source", ErrUnsettled, key))
	}
	return errors.Join(found...)
}
