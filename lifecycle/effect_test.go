package lifecycle_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stepdown/stepdown/lifecycle"
)

// calls returns a loop that makes one side effect, which takes d unless it is cancelled.
func (w *world) calls(d time.Duration) loop {
	return func(ctx context.Context) error {
		w.note("Do: %v", lifecycle.Do(ctx, w.job("call", d)))
		return idle(ctx)
	}
}

func TestWhatEndsADo(t *testing.T) {
	for name, c := range map[string]struct {
		takes time.Duration
		act   func(*world)
		want  string
	}{
		"a shutdown does not": {time.Minute, (*world).stop, `
			1s: stop
			1m0s: call done, Do: <nil>, release, close, returned`},
		"the shutdown's deadline does, and the lease is left to expire": {time.Hour, (*world).stop, `
			1s: stop
			1m56s: call aborted, Do: context canceled: the shutdown is running out of time, abandon, close, returned`},
		"the loss of the lease does": {time.Minute, (*world).lose, `
			1s: lost, call aborted, Do: context canceled: lease lost, close, returned`},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
				w.Lead("x", w.calls(c.takes))
				w.run()
				w.forget()
				w.pass(time.Second)
				c.act(w)
				_ = w.wait()
				w.expect(c.want)
			})
		})
	}
}

func TestTheCallerCanEndItsDo(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.Lead("x", lifecycle.Task(func(ctx context.Context) error {
			limited, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			w.note("%v", lifecycle.Do(limited, w.job("first", time.Hour)))
			w.note("%v", lifecycle.Do(limited, w.job("second", 0)))
			cancelled, cancel := context.WithCancel(ctx)
			time.AfterFunc(time.Second, cancel)
			w.note("%v", lifecycle.Do(cancelled, w.job("third", time.Hour)))
			return nil
		}))
		w.run()
		w.pass(time.Minute)
		w.expect(`
			0s: won, open
			1s: first aborted, context deadline exceeded, context deadline exceeded
			2s: third aborted, context canceled`)
	})
}

func TestDoWorksFromAnyGoroutineOfTheLeaderAndNoOther(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.onCampaign = w.job("campaign", time.Second)
		contexts := make(chan context.Context, 3)
		keep := func(ctx context.Context) error { contexts <- context.WithoutCancel(ctx); return idle(ctx) }
		w.Background("background", keep)
		w.Lead("loop", keep)
		w.run()
		background := <-contexts
		expect := func(when string, ctx context.Context, want bool) {
			t.Helper()
			ran := false
			err := lifecycle.Do(ctx, func(context.Context) error { ran = true; return nil })
			_, leading := lifecycle.Leading(ctx)
			if ran != want || errors.Is(err, lifecycle.ErrNotLeading) == want || errors.Is(leading, lifecycle.ErrNotLeading) == want {
				t.Errorf("%s: it ran: %v, Do returned %v and Leading %v", when, ran, err, leading)
			}
		}
		expect("on a standby", background, false)
		expect("on a standby, with a bare context", context.Background(), false)

		w.pass(time.Second)
		firstTerm := <-contexts
		expect("in a write loop", firstTerm, true)
		expect("in a background loop", background, true)
		expect("with a bare context", context.Background(), true)

		w.lose()
		expect("after the loss", firstTerm, false)
		w.pass(time.Second)
		expect("in the next term", background, true)
		expect("in a loop of the last term", firstTerm, false)

		w.stop()
		w.ends()
		expect("after the shutdown", background, false)
		expect("in a unit test with no Runner", context.Background(), true)
	})
}

func TestTheReleaseWaitsForADoOfABackgroundLoopButAdmitsNoMore(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(_ *testing.T, w *world) {
		w.Background("x", func(ctx context.Context) error {
			time.Sleep(time.Second)
			time.AfterFunc(2*time.Second, func() { w.note("%v", lifecycle.Do(ctx, w.job("later", 0))) })
			_ = lifecycle.Do(ctx, func(ctx context.Context) error {
				time.Sleep(3 * time.Second)
				return lifecycle.Do(ctx, w.job("nested", time.Second))
			})
			return idle(ctx)
		})
		w.run()
		w.pass(2 * time.Second)
		w.stop()
		w.ends()
		w.expect(`
			0s: won, open
			2s: stop
			3s: not leading: this process is stepping down
			5s: nested done, release, close, returned`)
	})
}

func TestADoThatMisbehaves(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Lead("x", lifecycle.Task(func(ctx context.Context) error {
			wantContains(t, fmt.Sprint(lifecycle.Do(ctx, nil)), "nothing to run")
			wantError(t, lifecycle.Do(ctx, func(context.Context) error { panic("boom") }), "panic: boom")
			go lifecycle.Do(ctx, w.hang) //nolint:errcheck // it never returns
			return nil
		}))
		w.run()
		w.stop()
		w.ends("shutdown timed out waiting for Do in x")
		w.expect(`
			0s: won, open, stop
			2m0s: abandon, close, returned`)
	})
}

func TestAGroupStopsWhenItsDoHasReturned(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.addGroup("g", nil, leads(func(ctx context.Context) error {
			go lifecycle.Do(ctx, w.job("call", time.Minute)) //nolint:errcheck // the transcript has the result
			return idle(ctx)
		}))
		w.run()
		w.note("%v", w.StopGroup(t.Context(), "g"))
		w.expect(`
			0s: won, open
			1m0s: call done, <nil>`)
	})
}

func TestAnItemThatIsCutOffAtTheDeadlineKeepsTheLease(t *testing.T) {
	bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
		w.Lead("x", func(ctx context.Context) error {
			defer lifecycle.Track(ctx, "ns/a")()
			return w.job("item", time.Hour)(lifecycle.Finishing(ctx))
		})
		w.run()
		w.stop()
		w.pass(progressInterval)
		wantList(t, w.logged("Waiting for goroutines", "items"), `[x is on "ns/a"]`)
		w.ends()
		w.expect(`
			0s: won, open, stop
			1m55s: item aborted, abandon, close, returned`)
		wantList(t, w.logged("Lease left to expire", "work"), `"ns/a" in x`)
	})
}

const progressInterval = 5 * time.Second

type transport func(*http.Request) (*http.Response, error)

func (f transport) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestGuardHTTP(t *testing.T) {
	answer := func(code int, length int64) transport {
		return func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: code, ContentLength: length, Body: io.NopCloser(strings.NewReader("ok"))}, nil
		}
	}
	fail := func(op string) transport {
		return func(*http.Request) (*http.Response, error) { return nil, &net.OpError{Op: op, Err: errBoom} }
	}
	// Each request takes 2 s, and its caller then takes 1 s to read the body.
	for name, c := range map[string]struct {
		server transport
		want   string
	}{
		"an answer":           {answer(http.StatusOK, 2), "2s: release"},
		"a stream":            {answer(http.StatusOK, -1), "3s: release"},
		"the service's error": {answer(http.StatusInternalServerError, 2), "2s: release"},
		"a gateway's timeout": {answer(http.StatusGatewayTimeout, 2), "2s: abandon"},
		"no connection":       {fail("dial"), "2s: release"},
		"a lost connection":   {fail("read"), "2s: abandon"},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, lifecycle.Options{}, func(t *testing.T, w *world) {
				client := &http.Client{Transport: w.GuardHTTP(transport(func(req *http.Request) (*http.Response, error) {
					if err := sleep(req.Context(), 2*time.Second); err != nil {
						return nil, err
					}
					return c.server(req)
				}))}
				get := func() error {
					resp, err := client.Get("http://127.0.0.1/disks")
					if err == nil {
						time.Sleep(time.Second)
						_, err = io.ReadAll(resp.Body)
						_ = resp.Body.Close()
					}
					return err
				}
				if err := get(); !errors.Is(err, lifecycle.ErrNotLeading) {
					t.Errorf("before the term: got %v", err)
				}
				w.run()
				go get() //nolint:errcheck // the transcript shows the outcome
				synctest.Wait()
				w.Stop("asked")
				w.ends()
				w.expect("0s: won, open\n" + c.want + ", close, returned")
			})
		})
	}
}

func TestResignEndsWithTheShutdownTimeoutIfAWriteIsNeverAnswered(t *testing.T) {
	bubble(t, lifecycle.Options{Rejoin: true}, func(t *testing.T, w *world) {
		w.onRelease = func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
		w.run()
		w.onCampaign = func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }
		wantError(t, w.Resign("asked"), "")
		w.pass(time.Hour)
		w.expect(`
			0s: won, open, release
			2m0s: abandon`)
	})
}
