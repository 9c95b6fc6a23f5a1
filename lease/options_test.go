package lease

import (
	"errors"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/store"
	"github.com/stepdown/stepdown/lifecycle"
)

func TestNewChecksItsOptions(t *testing.T) {
	t.Setenv(store.PodNameVariable, "")
	const s = time.Second
	for _, c := range []struct {
		change func(*Options)
		err    string
	}{
		{func(*Options) {}, ""},
		{func(c *Options) { c.Namespace = "" }, `the Lease namespace "" is invalid`},
		{func(c *Options) { c.Name = "Not_Valid" }, `the Lease name "Not_Valid" is invalid`},
		{func(c *Options) { c.Name = strings.Repeat("n", 100_000) }, "(100000 bytes)"},
		{func(c *Options) { c.Labels = map[string]string{"a b": ""} }, "labels are invalid"},
		{func(c *Options) { c.Identity = "zone a" }, ""},
		{func(c *Options) { c.Identity = "two\nlines" }, `the identity "two\nlines" is invalid`},
		{func(c *Options) { c.Identity = strings.Repeat("i", 254) }, "use at most 253 bytes"},
		{func(c *Options) { c.Identity, c.LegacyConfigMap, c.LegacyStyle = "i", "old", ForLife }, "has to be the Pod's name"},
		{func(c *Options) { c.AcquireTimeout = -s }, "the acquire timeout is -1s"},
		{func(c *Options) { c.Profile = "fast" }, `the profile is "fast": use auto,`},
		{func(c *Options) { c.RetryPeriod = -s }, "a timing is negative"},
		{func(c *Options) { c.RetryPeriod = time.Nanosecond }, "make it at least 10ms"},
		{func(c *Options) { c.LeaseDuration = store.MaxDuration + s }, "does not fit in a Lease"},
		{func(c *Options) { c.LeaseDuration = 11 * s }, ""},
		{func(c *Options) { c.LeaseDuration = 11*s - 1 }, "raise the lease duration or lower the renew deadline"},
		{func(c *Options) { c.RenewDeadline, c.RetryPeriod = 6*s, 5*s }, "no renewal has time to succeed"},
		{func(c *Options) { c.RenewDeadline = 200 * s }, ""},
		{func(c *Options) { c.RenewDeadline, c.Profile = 200*s, OpenShift }, "must exceed the renew deadline 3m20s"},
		{func(c *Options) { c.LegacyStyle = Annotation }, "without a legacy ConfigMap"},
		{func(c *Options) { c.LegacyConfigMap = "old" }, `the legacy style is ""`},
		{func(c *Options) { c.LegacyConfigMap, c.LegacyStyle = "old", ForLife }, "POD_NAME is not set"},
		{func(c *Options) { c.LegacyConfigMap, c.LegacyStyle = "/", Annotation }, "the legacy ConfigMap name"},
	} {
		config := Options{Namespace: "ns", Name: "operator"}
		c.change(&config)
		_, err := New(&rest.Config{Host: nowhere}, config)
		check.Error(t, err, c.err)
		check.Equal(t, "is a usage error", errors.Is(err, lifecycle.ErrUsage), c.err != "")
	}

	_, err := New(nil, Options{Namespace: "ns", Name: "operator"})
	check.Error(t, err, "the REST config is nil")
}
