package metricsserver

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/internal/handover"
	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lifecycle"
)

// A scriptedElector wins a term from each predecessor that it is sent.
type scriptedElector struct {
	predecessors chan handover.Predecessor
	term         *scriptedTerm
}

type scriptedTerm struct {
	context.Context
	end context.CancelCauseFunc
}

func (e *scriptedElector) Campaign(ctx context.Context) (lifecycle.Term, error) {
	select {
	case p := <-e.predecessors:
		scope.From(ctx).Won(scope.Notice{Predecessor: p})
		e.term = &scriptedTerm{}
		e.term.Context, e.term.end = context.WithCancelCause(context.Background())
		return e.term, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (*scriptedElector) Close(context.Context) error { return nil }
func (*scriptedTerm) Identity() string               { return "me" }
func (*scriptedTerm) Open()                          {}
func (*scriptedTerm) Abandon()                       {}
func (*scriptedTerm) Grace() time.Duration           { return time.Minute }
func (*scriptedTerm) Release(context.Context) error  { return errors.New("no answer") }
func (t *scriptedTerm) Lost() <-chan struct{}        { return t.Done() }
func (t *scriptedTerm) Err() error                   { return context.Cause(t.Context) }

// win begins a term whose gap began 15 s ago, and lets d pass.
func (e *scriptedElector) win(holder string, cause handover.Cause, from handover.Mark, d time.Duration) {
	e.predecessors <- handover.Predecessor{Holder: holder, Cause: cause, GapFrom: from, GapStart: time.Now().Add(-15 * time.Second)}
	time.Sleep(d)
	synctest.Wait()
}

func (e *scriptedElector) lose() {
	e.term.end(errors.New("it was\ntaken"))
	synctest.Wait()
}

// A slowCache takes two seconds to catch up.
type slowCache struct{}

func (slowCache) Run(ctx context.Context, report func(error)) error {
	report(nil)
	<-ctx.Done()
	return nil
}

func (slowCache) CatchUp(ctx context.Context) error {
	sleep.For(ctx, 2*time.Second)
	return ctx.Err()
}

func startElected(t *testing.T) (*process, *scriptedElector) {
	e := &scriptedElector{predecessors: make(chan handover.Predecessor)}
	p := newProcessOn(t, lifecycle.New(lifecycle.Options{Elector: e, Rejoin: true}), Options{Filter: askPassword})
	p.runner.Cache("cache", slowCache{})
	return p.start(), e
}

func (p *process) count(url, text string) int {
	_, body := p.get(url, nil)
	return strings.Count(body, text)
}

func TestHandoversAppearOnThePageAndInTheMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, e := startElected(t)
		p.expect(metricsURL+"/metrics", 200, `stepdown_handovers_total{cause="expired"} 0`, `stepdown_handover_gap_seconds_count{cause="expired"} 0`)

		e.win("<b>\n\x1b\xff", handover.Expired, handover.LastRenewal, time.Minute)
		p.expect(metricsURL+"/metrics", 200, `stepdown_last_handover_info{cause="expired",previous_holder="<b>\\n\\x1b�"} 1`)
		e.lose()
		e.win("b", handover.ProvedDead, handover.FirstRead, time.Minute)
		must(t, p.runner.Resign("asked"))
		e.win("c", handover.Released, handover.Release, time.Second)

		p.expect(metricsURL+"/metrics", 200,
			`stepdown_handovers_total{cause="expired"} 1`, `stepdown_handover_gap_seconds_sum{cause="expired"} 17`,
			`stepdown_handovers_total{cause="proved-dead"} 1`, `stepdown_handover_gap_seconds_count{cause="proved-dead"} 0`,
			`stepdown_handovers_total{cause="released"} 0`, "stepdown_handover_catch_up_seconds_sum 4",
			`stepdown_last_handover_info{cause="proved-dead",previous_holder="b"} 1`)
		p.expect(metricsURL+"/debug/lifecycle", 200, `
TERM  WON                   CAUSE        PREVIOUS HOLDER  GAP                    CATCH-UP  ENDED                 OUTCOME
me    2000-01-01T00:02:05Z  released     c                -                      -         -                     -
me    2000-01-01T00:01:00Z  proved-dead  b                17s from first-read    2s        2000-01-01T00:02:00Z  no answer
me    2000-01-01T00:00:00Z  expired      <b>\n\x1b�       17s from last-renewal  2s        2000-01-01T00:01:00Z  it was; taken
`)
		p.expect(metricsURL+"/debug/lifecycle?format=json", 200,
			`"terms":[{"identity":"me","won":"2000-01-01T00:02:05Z","cause":"released","previousHolder":"c"},`+
				`{"identity":"me","won":"2000-01-01T00:01:00Z","cause":"proved-dead","previousHolder":"b","gapSeconds":17,"gapFrom":"first-read",`+
				`"catchUpSeconds":2,"ended":"2000-01-01T00:02:00Z","outcome":"no answer"},`)
	})
}

func TestManyHandoversAddNoSeriesAndFewRows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, e := startElected(t)
		var series int
		for i := range 2 * handover.MaxTerms {
			e.win(strings.Repeat("a", i), handover.Expired, handover.LastRenewal, time.Minute)
			e.lose()
			if i == 0 {
				series = p.count(metricsURL+"/metrics", "\nstepdown_")
			}
		}
		if got := p.count(metricsURL+"/metrics", "\nstepdown_"); got != series {
			t.Errorf("there are %d series, and there were %d after one handover", got, series)
		}
		if got := p.count(metricsURL+"/debug/lifecycle", "expired"); got != handover.MaxTerms {
			t.Errorf("the page lists %d terms, want %d", got, handover.MaxTerms)
		}
		p.expect(metricsURL+"/metrics", 200, `stepdown_handovers_total{cause="expired"} 32`)
	})
}

func TestNoHandoverWithoutAnElection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProcess(t, Options{}).start()
		p.expect(metricsURL+"/metrics", 200, `stepdown_phase{phase="leading"} 1`)
		if n := p.count(metricsURL+"/metrics", "handover") + p.count(metricsURL+"/debug/lifecycle", "TERM") + strings.Count(p.log.String(), "Handover complete"); n > 0 {
			t.Errorf("a handover is mentioned %d times", n)
		}
	})
}
