package stepdowntest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
	"github.com/stepdown/stepdown/stepdowntest"
)

// On TERM, a loop may finish the work in hand.
func ExampleRun() {
	backup := func(ctx context.Context) error {
		select {
		case <-time.After(time.Minute):
			fmt.Println("the backup is complete")
		case <-lifecycle.Finishing(ctx).Done():
			fmt.Println("the backup was cut short")
		}
		<-ctx.Done()
		return nil
	}

	asTest(func(t *testing.T) { // in your code: func TestBackup(t *testing.T) {
		stepdowntest.Run(t, lifecycle.Options{}, func(_ *testing.T, r *stepdowntest.Replica) {
			r.Lead("backup", backup)
			r.Win()
			time.Sleep(10 * time.Second)
			fmt.Println("sending TERM")
			r.Terminate()
		})
	})
	// Output:
	// sending TERM
	// the backup is complete
}

// With Rejoin, a write loop runs once in each term.
func ExampleReplica_Lose() {
	loop := func(ctx context.Context) error {
		identity, _ := lifecycle.Leading(ctx)
		fmt.Println("started in", identity)
		<-ctx.Done()
		_, err := lifecycle.Leading(ctx)
		fmt.Println("stopped; may still write:", err == nil)
		return nil
	}

	asTest(func(t *testing.T) { // in your code: func TestRejoin(t *testing.T) {
		stepdowntest.Run(t, lifecycle.Options{Rejoin: true}, func(_ *testing.T, r *stepdowntest.Replica) {
			r.Lead("loop", loop)
			r.Win()
			r.Lose()
			r.Win()
			r.Terminate()
		})
	})
	// Output:
	// started in test-term-1
	// stopped; may still write: false
	// started in test-term-2
	// stopped; may still write: true
}

// A test can expect the replica to fail.
func ExampleReplica_Err() {
	asTest(func(t *testing.T) { // in your code: func TestBadSettings(t *testing.T) {
		stepdowntest.Run(t, lifecycle.Options{}, func(_ *testing.T, r *stepdowntest.Replica) {
			r.Init("load-settings", func(context.Context) error { return errors.New("no region is set") })
			r.Win()
			fmt.Println(r.Err())
		})
	})
	// Output: load-settings: no region is set
}
