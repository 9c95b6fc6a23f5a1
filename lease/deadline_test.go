package lease

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
	"github.com/stepdown/stepdown/lease/internal/check"
)

// A slowServer takes a fixed time over each write, and gives up at the write's deadline.
func slowServer(needs time.Duration) transport {
	return func(req *http.Request) (*http.Response, error) {
		timeout := cmp.Or(callersTimeout(req.URL), time.Minute)
		if !sleep.For(req.Context(), min(needs, timeout)) {
			return nil, req.Context().Err()
		}
		if needs > timeout {
			return ownFailure(http.StatusGatewayTimeout), nil
		}
		return respond(http.StatusOK, "{}"), nil
	}
}

// ownFailure is an answer from the API server itself.
func ownFailure(code int) *http.Response {
	resp := respond(code, "{}")
	resp.Header.Set("Audit-Id", "1")
	return resp
}

func (p *process) put(t *testing.T, server transport, path string) (status int) {
	req, _ := http.NewRequestWithContext(t.Context(), http.MethodPut, nowhere+path, nil)
	resp, err := p.guarded(t, rest.Config{Host: nowhere, Transport: server}).Do(req)
	check.NoError(t, err)
	defer resp.Body.Close()
	return resp.StatusCode
}

func (w *world) claimDuration() (d time.Duration) {
	w.locked(func() { d = w.lease.Duration })
	return d
}

func TestAWritesDeadlineComesBeforeAnyTakeover(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		sent := func(path string) (timeout time.Duration) {
			a.put(t, func(req *http.Request) (*http.Response, error) {
				timeout = callersTimeout(req.URL)
				return respond(http.StatusOK, ""), nil
			}, path)
			return timeout
		}
		wantBetween(t, "after a renewal", sent(configMaps), 12900*time.Millisecond, 13*time.Second)
		wantBetween(t, "with a long timeout of the caller's", sent(configMaps+"?timeout=30s"), 12900*time.Millisecond, 13*time.Second)
		check.Equal(t, "with a short one", sent(configMaps+"?timeout=3s"), 3*time.Second)
		check.Equal(t, "through a proxy", sent("/api/v1/namespaces/ns/services/s/proxy/backup"), 0)

		w.outage(outages["refused"])
		time.Sleep(9 * time.Second)
		wantBetween(t, "just before the renew deadline", sent(configMaps), 3900*time.Millisecond, 4*time.Second)
	})
}

func TestASlowWriteSucceedsWhenItIsTriedAgain(t *testing.T) {
	for _, needs := range []time.Duration{20 * time.Second, 30 * time.Second, 59 * time.Second} {
		for _, pause := range []time.Duration{0, time.Hour} {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a := w.spawn("a")
				a.mustWin()
				check.Equal(t, "the first attempt", a.put(t, slowServer(needs), configMaps), http.StatusGatewayTimeout)
				time.Sleep(pause)
				check.Equal(t, "the second", a.put(t, slowServer(needs), configMaps), http.StatusOK)

				// Once the writes are quick again, a crash costs no more than before.
				time.Sleep(3 * time.Minute)
				a.put(t, slowServer(0), configMaps)
				time.Sleep(70 * time.Second)
				a.put(t, slowServer(0), configMaps)
				check.Equal(t, "the claim afterwards", w.claimDuration(), w.LeaseDuration)
			})
		}
	}
}

// The API server resets the stream if its handler begins to answer just as the time runs out.
func TestOnlyAResetAtItsDeadlineShowsThatAWriteIsSlow(t *testing.T) {
	for late, wantLonger := range map[time.Duration]bool{-5 * time.Second: false, time.Millisecond: true, 30 * time.Second: false} {
		inWorld(t, plain, func(t *testing.T, w *world) {
			a := w.spawn("a")
			a.mustWin()
			resets := transport(func(req *http.Request) (*http.Response, error) {
				time.Sleep(callersTimeout(req.URL) + late)
				return nil, io.ErrUnexpectedEOF
			})
			req, _ := http.NewRequestWithContext(t.Context(), http.MethodPut, nowhere+configMaps, nil)
			_, err := a.guarded(t, rest.Config{Host: nowhere, Transport: resets}).Do(req) //nolint:bodyclose // there is no response
			check.Equal(t, "the first attempt fails", err != nil, true)
			status := a.put(t, slowServer(20*time.Second), configMaps)
			check.Equal(t, fmt.Sprint("a longer claim after a reset at ", late), status == http.StatusOK, wantLonger)
		})
	}
}

func TestAWriteThatTimesOutInTheServersQueueGetsMoreTime(t *testing.T) {
	// Priority and fairness rejects a request that has queued for a quarter of its timeout.
	queue := func(wait time.Duration) transport {
		return func(req *http.Request) (*http.Response, error) {
			limit := callersTimeout(req.URL) / 4
			if time.Sleep(min(wait, limit) + time.Millisecond); wait > limit {
				return respond(http.StatusTooManyRequests, ""), nil
			}
			return respond(http.StatusOK, "{}"), nil
		}
	}
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		for range 2 {
			a.put(t, queue(7*time.Second), configMaps+"?timeout=4s")
		}
		check.Equal(t, "the claim after the caller's own timeout", w.claimDuration(), w.LeaseDuration)
		check.Equal(t, "the first attempt", a.put(t, queue(7*time.Second), configMaps), http.StatusTooManyRequests)
		check.Equal(t, "the second", a.put(t, queue(7*time.Second), configMaps), http.StatusOK)
	})
}

func TestAStandbyWaitsForALengthenedClaim(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		a.mustWin()
		won := w.spawn("b").standBy()
		a.put(t, slowServer(time.Hour), configMaps)
		var deadline time.Time
		a.put(t, func(req *http.Request) (*http.Response, error) {
			deadline = time.Now().Add(callersTimeout(req.URL))
			return respond(http.StatusOK, ""), nil
		}, configMaps)

		time.Sleep(10 * time.Second) // later renewals must not take the time back
		a.kill()
		wantBetween(t, "the takeover after the write's deadline", (<-won).Sub(deadline), time.Second, 9*time.Second)
	})
}

func TestTheSuccessorHearsOfSlowWrites(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a, b := w.spawn("a"), w.spawn("b")
		term, won := a.mustWin(), b.standBy()
		a.put(t, slowServer(20*time.Second), configMaps)
		check.NoError(t, term.Release(t.Context()))
		<-won
		check.Equal(t, "its first attempt", b.put(t, slowServer(20*time.Second), configMaps), http.StatusOK)
	})
}

func TestWorkThatWasCutOffLeavesTheLeaseToExpire(t *testing.T) {
	for name, c := range map[string]struct {
		ago         time.Duration
		least, most time.Duration
	}{
		"just now":             {0, 13 * time.Second, 15*time.Second + 5*hop},
		"a lease duration ago": {15 * time.Second, 0, 5 * hop},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, plain, func(t *testing.T, w *world) {
				a := w.spawn("a")
				log := a.logging()
				term, won := a.mustWin(), w.spawn("b").standBy()
				end, err := term.(scope.Account).Begin("terraform")
				check.NoError(t, err)
				end(true)
				time.Sleep(c.ago)

				began := time.Now()
				check.NoError(t, term.Release(t.Context()))
				var wonBack <-chan time.Time
				if c.least > 0 {
					wonBack = a.standBy() // as after Resign
				}
				select {
				case at := <-won:
					wantBetween(t, "the handover", at.Sub(began), c.least, c.most)
				case <-wonBack:
					t.Error("the old leader took the Lease back")
				}
				check.Equal(t, "the work is named", len(log.Matching("terraform")) > 0, c.least > 0)
			})
		})
	}
}

func TestAReleaseWithUncountedWorkIsFollowedByAQuietPeriod(t *testing.T) {
	inWorld(t, plain, func(t *testing.T, w *world) {
		a := w.spawn("a")
		term, won := a.mustWin(), w.spawn("b").standBy()
		term.(scope.Account).HasUncountedWork()
		check.Error(t, call(a.ctx, a.guarded(t, rest.Config{Host: nowhere, Transport: answerAfter(0)}), http.MethodPut, configMaps), "stepping down")
		check.NoError(t, term.Release(t.Context()))
		released := time.Now()
		wantBetween(t, "the takeover", (<-won).Sub(released), quiet, quiet+5*hop)
	})
}
