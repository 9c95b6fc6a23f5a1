package lease

import (
	"context"
	"testing"

	"go.uber.org/goleak"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/fakeapi"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	leasePath  = "/apis/coordination.k8s.io/v1/namespaces/ns/leases/operator"
	legacyPath = configMaps + "/old"
	podsPath   = "/api/v1/namespaces/ns/pods/"
)

// electorOn returns an Elector that is closed when the test ends, and a context
// that logs to the returned log.
func electorOn(t *testing.T, s *fakeapi.Server, opts Options) (*Elector, context.Context, *check.Log) {
	opts.Namespace, opts.Name = "ns", "operator"
	e, err := New(s.Config(), opts)
	check.NoError(t, err)
	t.Cleanup(func() { _ = e.Close(context.Background()) })
	var log check.Log
	return e, log.Into(t.Context()), &log
}
