package lease

import (
	"errors"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestNewChecksItsConfig(t *testing.T) {
	t.Setenv(podNameVariable, "")
	const s = time.Second
	for _, c := range []struct {
		change func(*Config)
		err    string
	}{
		{func(*Config) {}, ""},
		{func(c *Config) { c.Namespace = "" }, `the Lease namespace "" is invalid`},
		{func(c *Config) { c.Name = "Not_Valid" }, `the Lease name "Not_Valid" is invalid`},
		{func(c *Config) { c.Name = strings.Repeat("n", 100_000) }, "(100000 bytes)"},
		{func(c *Config) { c.Labels = map[string]string{"a b": ""} }, "labels are invalid"},
		{func(c *Config) { c.AcquireTimeout = -s }, "the acquire timeout is -1s"},
		{func(c *Config) { c.Profile = "fast" }, `the profile is "fast": use auto,`},
		{func(c *Config) { c.RetryPeriod = -s }, "a timing is negative"},
		{func(c *Config) { c.RetryPeriod = time.Nanosecond }, "make it at least 10ms"},
		{func(c *Config) { c.LeaseDuration = maxDuration + s }, "does not fit in a Lease"},
		{func(c *Config) { c.LeaseDuration = 11 * s }, ""},
		{func(c *Config) { c.LeaseDuration = 11*s - 1 }, "raise the lease duration or lower the renew deadline"},
		{func(c *Config) { c.RenewDeadline, c.RetryPeriod = 6*s, 5*s }, "no renewal has time to succeed"},
		{func(c *Config) { c.RenewDeadline = 200 * s }, ""},
		{func(c *Config) { c.RenewDeadline, c.Profile = 200*s, OpenShift }, "must exceed the renew deadline 3m20s"},
		{func(c *Config) { c.LegacyStyle = Annotation }, "without a legacy ConfigMap"},
		{func(c *Config) { c.LegacyConfigMap = "old" }, `the legacy style is ""`},
		{func(c *Config) { c.LegacyConfigMap, c.LegacyStyle = "old", ForLife }, "POD_NAME is not set"},
		{func(c *Config) { c.LegacyConfigMap, c.LegacyStyle = "/", Annotation }, "the legacy ConfigMap name"},
	} {
		config := Config{Namespace: "ns", Name: "operator"}
		c.change(&config)
		_, err := New(&rest.Config{Host: nowhere}, config)
		wantError(t, err, c.err)
		want(t, "is a usage error", errors.Is(err, lifecycle.ErrUsage), c.err != "")
	}

	_, err := New(nil, Config{Namespace: "ns", Name: "operator"})
	wantError(t, err, "the REST config is nil")
}
