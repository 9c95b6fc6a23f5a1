package harness

import (
	"fmt"
	"io"
	"time"
)

// announce runs step. If that takes long enough for a person to wonder, it says
// what is going on, and repeats it until the step ends.
func announce(w io.Writer, what string, step func() error) error {
	result := make(chan error)
	go func() { result <- step() }()
	start := time.Now()
	for wait := time.Second; ; wait = 10 * time.Second {
		select {
		case err := <-result:
			return err
		case <-time.After(wait):
			fmt.Fprintf(w, "%s ... %s\n", what, time.Since(start).Round(time.Second))
		}
	}
}
