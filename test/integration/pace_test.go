package integration

import "github.com/stepdown/stepdown/test/harness"

var pace = harness.Pace
