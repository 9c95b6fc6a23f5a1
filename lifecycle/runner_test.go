package lifecycle_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

func TestMistakesInRegistrationStartNothing(t *testing.T) {
	const nothing = ": there is nothing to run: pass a value that is not nil"
	for want, mistake := range map[string]func(*world){
		`write-loop "server": duplicate name: give each goroutine its own`: func(w *world) { w.Lead("server", idle) },
		`background "": the name is empty: every goroutine needs a name`:   func(w *world) { w.Background("", idle) },
		`server "x"` + nothing:      func(w *world) { w.Serve("x", nil) },
		`cache "x"` + nothing:       func(w *world) { w.Cache("x", nil) },
		`leader-init "x"` + nothing: func(w *world) { w.Init("x", nil) },
		`write-loop "x"` + nothing:  func(w *world) { w.Lead("x", lifecycle.Task(nil)) },
	} {
		bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
			w.registerEveryRole()
			mistake(w)
			w.run()
			w.ends("cannot register " + want)
			w.expect("0s: returned")
		})
	}
}

func TestRegistrationAfterRunFailsIt(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.run()
		w.Lead("late", w.loop("late", 0))
		wantContains(t, fmt.Sprint(w.wait()), `"late": the runner has already started`)
		w.expect("0s: won, open, release, close, returned")
	})
}

func TestSecondRunIsRefusedAndHarmless(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.run()
		wantError(t, w.Run(t.Context()), "the runner has already started: make a new one for each Run")
		w.pass(time.Second)
		w.stop()
		w.ends()
		w.expect("0s: won, open\n1s: stop, release, close, returned")
	})
}

func TestBadOptionsAreUsageErrors(t *testing.T) {
	for want, opts := range map[string]lifecycle.Options{
		"shutdown timeout is -1s":       {ShutdownTimeout: -time.Second},
		"catch-up timeout is -1s":       {CatchUpTimeout: -time.Second},
		"linger time is -1s":            {Linger: -time.Second},
		"signal debounce is -1s":        {SignalDebounce: -time.Second},
		"linger time 2m0s does not fit": {Linger: timeout},
	} {
		bubble(t, opts, func(t *testing.T, w *world) {
			w.registerEveryRole()
			w.run()
			err := w.wait()
			if !errors.Is(err, lifecycle.ErrUsage) {
				t.Fatalf("got %v, want a usage error", err)
			}
			wantContains(t, err.Error(), want)
			w.expect("0s: returned")
		})
	}
}

func TestValidateAppliesTheDefaults(t *testing.T) {
	wantError(t, lifecycle.Options{Linger: time.Minute}.Validate(), "")
	wantContains(t, lifecycle.Options{Linger: time.Hour}.Validate().Error(), "does not fit in the shutdown timeout 2m0s")
}
