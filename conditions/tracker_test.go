package conditions

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// A leader is a Tracker with a status loop that stores what it says.
type leader struct {
	Tracker
	t *testing.T

	statusMu sync.Mutex
	stored   []metav1.Condition
	writes   []string
}

func lead(t *testing.T, stored []metav1.Condition, keys ...string) *leader {
	l := &leader{t: t, stored: slices.Clone(stored)}
	l.Begin(keys...)
	go func() {
		for {
			select {
			case <-l.Changed():
				l.write()
			case <-t.Context().Done():
				return
			}
		}
	}()
	synctest.Wait()
	return l
}

func (l *leader) write() {
	l.statusMu.Lock()
	defer l.statusMu.Unlock()
	if !l.Apply(&l.stored, 0) {
		return
	}
	if errs := validation.ValidateConditions(l.stored, field.NewPath("conditions")); len(errs) > 0 {
		l.t.Errorf("the API server would refuse the conditions: %v", errs)
	}
	data, _ := json.Marshal(l.stored)
	if err := json.Unmarshal(data, &l.stored); err != nil {
		l.t.Error(err)
	}
	var summary []string
	for _, c := range l.stored {
		if c.Status == metav1.ConditionTrue {
			summary = append(summary, strings.TrimSuffix(c.Type+"("+c.Message+")", "()"))
		}
	}
	l.writes = append(l.writes, strings.Join(summary, " "))
}

// requeues, a second apart, outlast degradeAfter.
const requeues = 12

// do tries again after a transient error, as a work queue would.
func (l *leader) do(key string, results ...error) {
	work := script(new(int), results...)
	for range requeues {
		err := l.Do(l.t.Context(), key, work)
		if synctest.Wait(); len(classify(err).transient) == 0 {
			return
		}
		time.Sleep(time.Second)
	}
}

// wrote checks the conditions that were True in each write since the last call.
func (l *leader) wrote(want ...string) {
	l.t.Helper()
	if again := slices.Clone(l.stored); l.Apply(&again, 0) {
		l.t.Errorf("a change went unannounced, or did not survive storage: %+v", again)
	}
	if !slices.Equal(l.writes, want) {
		l.t.Errorf("wrote %q, want %q", l.writes, want)
	}
	l.writes = nil
}

func TestWhatIsWritten(t *testing.T) {
	blip, outage := slices.Repeat([]error{errBusy}, maxQuickRetries), slices.Repeat([]error{errBusy}, maxQuickRetries+10)
	const retrying, degraded = "Available Progressing(a: retrying)", "Available Degraded(a: broken)"
	for name, tc := range map[string]struct {
		passes [][]error
		want   []string
	}{
		"success":                   {[][]error{{nil}, {nil}}, nil},
		"a blip":                    {[][]error{append(blip, nil)}, nil},
		"a short outage":            {[][]error{append(outage, nil)}, []string{retrying, "Available"}},
		"a long outage":             {[][]error{{errBusy}, {errBusy}, {nil}}, []string{retrying, "Available Degraded(a: busy)", "Available"}},
		"a failure, twice":          {[][]error{{errBroken}, {errBroken}, {nil}}, []string{degraded, "Available"}},
		"a failure, then an outage": {[][]error{{errBroken}, {errBusy}}, []string{degraded, "Available Degraded(a: busy)"}},
		"a failure beside a blip":   {[][]error{{errors.Join(errBroken, errBusy), errBroken}}, []string{degraded}},
		"a failure beside outages":  {[][]error{{errors.Join(errBroken, errBusy)}, {errors.Join(errBroken, errBusy)}}, []string{degraded}},
		"interruptions":             {[][]error{{errRefused}, {context.Canceled}}, nil},
		"a refusal clears nothing":  {[][]error{{errBroken}, {errRefused}}, []string{degraded}},
		"unprintable text":          {[][]error{{errors.New("x\n\xffy")}}, []string{"Available Degraded(a: x \ufffdy)"}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := lead(t, nil)
				l.wrote("Available")
				for _, results := range tc.passes {
					l.do("a", results...)
				}
				l.wrote(tc.want...)
			})
		})
	}
}

func TestTroubleDoesNotTieUpAWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tracker Tracker
		began := time.Now()
		for i := range 1000 {
			_ = tracker.Do(t.Context(), fmt.Sprint(i%100), script(new(int), errBusy))
		}
		if slept := time.Since(began); slept > 200*time.Millisecond {
			t.Errorf("a hundred failing keys held the worker for %v, want one blip's time", slept)
		}
	})
}

func TestASlowFailureIsNoBlip(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		attempts := 0
		_ = new(Tracker).Do(t.Context(), "a", func(context.Context) error {
			attempts++
			time.Sleep(quickRetryWindow)
			return errBusy
		})
		if attempts != 1 {
			t.Errorf("it made %d attempts, want 1", attempts)
		}
	})
}

func TestItsOwnDegradedKeepsUpDuringTheFirstPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t, nil, "a", "b", "c")
		l.do("a", errBroken)
		l.do("b", errBroken)
		l.wrote("Available Progressing", "Available Progressing Degraded(a: broken)", "Available Progressing Degraded(a: broken\nb: broken)")
	})
}

func TestAnEndedContextIsNotDegraded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t, nil)
		ctx, cancel := context.WithCancel(t.Context())
		_ = l.Do(ctx, "a", func(context.Context) error {
			cancel()
			return errors.New("a library's own word for it")
		})
		l.wrote("Available")
	})
}

func TestHandover(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old := lead(t, nil, "a", "b")
		old.do("b", errBroken)
		old.do("a", nil)
		old.wrote("Available Progressing", "Available Progressing Degraded(b: broken)", "Available Degraded(b: broken)")

		time.Sleep(time.Hour)
		next := lead(t, old.stored, "a", "b")
		next.do("a", nil)
		next.do("b", errBroken)
		next.wrote()

		last := lead(t, next.stored, "b")
		last.do("b", nil)
		last.wrote("Available")
		for conditionType, age := range map[string]time.Duration{Available: time.Hour, Progressing: time.Hour, Degraded: 0} {
			if got := time.Since(meta.FindStatusCondition(last.stored, conditionType).LastTransitionTime.Time); got != age {
				t.Errorf("%s last changed %v ago, want %v", conditionType, got, age)
			}
		}
	})
}

func TestBeginForgetsTheLastTerm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t, nil)
		l.do("deleted since", errBroken)
		l.Begin()
		synctest.Wait()
		l.wrote("Available", "Available Degraded(deleted since: broken)", "Available")
	})
}

func TestApplyLeavesWhatIsNotItsOwn(t *testing.T) {
	theirs := []metav1.Condition{
		{Type: Available, Status: metav1.ConditionFalse, Reason: "NoReplicas"},
		{Type: "Upgradeable", Status: metav1.ConditionTrue, Reason: "Fine"},
	}
	stored := slices.Clone(theirs)
	new(Tracker).Apply(&stored, 7)
	if !slices.Equal(stored[:2], theirs) || meta.FindStatusCondition(stored, Degraded).ObservedGeneration != 7 {
		t.Errorf("got %+v", stored)
	}
}

func TestManyHugeFailuresGiveOneStableMessage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := lead(t, nil)
		huge := errors.New(strings.Repeat("€", 500))
		failAll := func(err error) {
			var workers sync.WaitGroup
			for i := range 25 {
				workers.Go(func() { _ = l.Do(t.Context(), fmt.Sprint(i, huge), script(new(int), err)) })
			}
			workers.Wait()
			synctest.Wait()
		}
		failAll(errors.Join(errBroken, huge))
		if message := meta.FindStatusCondition(l.stored, Degraded).Message; !strings.HasSuffix(message, "...\nand 15 more") {
			t.Errorf("the message ends in %q", message[len(message)-40:])
		}
		l.writes = nil
		failAll(errors.Join(huge, errBroken, errBroken))
		l.wrote()
	})
}
