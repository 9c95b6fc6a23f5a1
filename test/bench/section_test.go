package main

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestChoose(t *testing.T) {
	if chosen, err := choose("guard, growth,guard"); err != nil || len(chosen) != 2 || chosen[0].name != "growth" {
		t.Errorf("got %v and %v, want growth and then guard", chosen, err)
	}
	if chosen, err := choose(""); err != nil || len(chosen) != len(sections) {
		t.Errorf("got %v and %v, want every section", chosen, err)
	}
	if _, err := choose("guard,speed"); err == nil {
		t.Error("an unknown section is accepted")
	}
}

func TestEachSectionIsReportedWhenItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errBroken := errors.New("broken")
		lasting := func(d time.Duration, err error) step {
			return func(_ *bench, ctx context.Context) error { return errors.Join(sleep(ctx, d), err) }
		}
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()

		b := &bench{began: time.Now()}
		var got []string
		err := b.measure(ctx, []section{
			{name: "both", waits: lasting(2*time.Second, nil), timed: lasting(3*time.Second, errBroken)},
			{name: "waiting", waits: lasting(time.Second, nil)},
			{name: "interrupted", timed: lasting(time.Hour, nil)},
			{name: "never begun", timed: lasting(time.Second, nil)},
		}, func(s section, took timing) error {
			got = append(got, time.Since(b.began).String()+": "+s.name+" took "+took.String())
			return nil
		})

		want := []string{"1s: waiting took 1s beside other sections", "5s: both took 2s beside other sections, and then 3s", "10s: interrupted took 5s"}
		if !slices.Equal(got, want) || !errors.Is(err, errBroken) {
			t.Errorf("got %q and %v, want %q and %v", got, err, want, errBroken)
		}
	})
}
