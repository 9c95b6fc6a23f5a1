package stepdowntest_test

import (
	"fmt"
	"os"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		os.Exit(m.Run()) // these tests leak on purpose
	}
	goleak.VerifyTestMain(m)
}

// asTest gives an example a *testing.T. The test runs once whatever -count says, and what
// package testing prints goes to standard error, so that it is not the example's output.
func asTest(test func(*testing.T)) {
	stdout := os.Stdout
	os.Stdout = os.Stderr
	var once sync.Once
	matchAll := func(_, _ string) (bool, error) { return true, nil }
	passed := testing.RunTests(matchAll, []testing.InternalTest{{Name: "example", F: func(t *testing.T) {
		once.Do(func() {
			os.Stdout = stdout
			defer func() { os.Stdout = os.Stderr }()
			test(t)
		})
	}}})
	if os.Stdout = stdout; !passed {
		fmt.Println("the test failed")
	}
}
