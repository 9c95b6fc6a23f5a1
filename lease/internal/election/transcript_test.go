package election_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/stepdown/stepdown/lease/internal/check"
	"github.com/stepdown/stepdown/lease/internal/election"
	"github.com/stepdown/stepdown/lease/internal/pacing"
)

// TestTranscripts runs one candidate and its pacer through scripted events. Each line
// has a time and an event. A line with an arrow is what the candidate is expected to
// do, and any other line is done to it. "#2 ok" answers the second request. A record
// is written as a version, a holder and perhaps a duration. The timings are 15 s,
// 10 s and 2 s.
func TestTranscripts(t *testing.T) {
	const (
		standby = `
			0s     -> #1 read
			0s     acquire
			0s     #1 v1 rival`
		acquiring = `
			0s     -> #1 read
			0s     acquire
			0s     #1 v1 released
			0s     -> #2 acquire on v1`
		leader = acquiring + `
			0s     #2 ok
			0s     -> holding`
		creating = `
			0s     -> #1 read
			0s     acquire
			0s     #1 missing
			0s     -> #2 acquire on nothing`
	)
	for name, transcript := range map[string]string{
		"a standby is quiet until the release": standby + `
			2s     watch v2 rival
			6s     watch v3 rival
			9s     watch v4 released
			9s     -> #2 acquire on v4`,
		"client-go's release is followed by a quiet period": standby + `
			1s     watch v2 released-by-client-go
			1.5s   -> #2 acquire on v2`,
		"so it is if the release is the first thing to be seen": `
			0s     -> #1 read
			0s     acquire
			0s     #1 v1 released-by-client-go
			0.5s   -> #2 acquire on v1`,
		"an earlier holder's farewell does not speak for client-go": standby + `
			1s     watch v2 released-with-an-old-note
			1.5s   -> #2 acquire on v2`,
		"a leader claims an emptied lock again": leader + `
			1s     watch v3 emptied
			1s     -> #3 renew on v3`,
		"a standby checks a silence, and tries at the moment of expiry": `
			0s     -> #1 read
			0s     acquire
			0.5s   #1 v1 rival 8s
			5s     -> #2 read
			5s     #2 v1 rival 8s
			7s     -> #3 read
			7s     #3 v1 rival 8s
			8.5s   -> #4 acquire on v1`,
		"a standby without a watch polls": standby + `
			0s     polling
			2s     -> #2 read
			2s     #2 v2 rival
			4s     -> #3 read`,
		"a stalled read does not hold up a release": standby + `
			4.5s   -> #2 read
			4.6s   watch v2 released
			4.6s   -> #3 acquire on v2`,
		"a dead process's lock is freed before the campaign": `
			0s     -> #1 read
			0s     #1 v1 dead
			0s     -> #2 shorten on v1
			0s     #2 ok
			0.5s   -> #3 release on v2
			0.5s   #3 ok
			1s     acquire
			1s     -> #4 acquire on v3`,
		"a restarted process lets the standbys try first": standby + `
			1s     watch v2 dead
			1s     -> #2 release on v2
			1s     #2 ok
			1.25s  -> #3 acquire on v3`,
		"a restarted process leaves the winner alone": `
			0s     -> #1 read
			0s     acquire
			0s     #1 v1 dead 1s
			0.5s   -> #2 release on v1
			0.5s   #2 conflict
			0.5s   -> #3 read
			0.5s   #3 v2 rival
			4s     nothing`,
		"a conflict is followed by a read": acquiring + `
			0s     #2 conflict
			0s     -> #3 read
			0s     #3 v2 rival
			4s     nothing`,
		"a record that names the candidate does not win the lock": acquiring + `
			0.1s   watch v2 me
			1s     -> #3 acquire on v2, reconnecting
			1s     #3 ok
			1s     -> holding`,
		"an answer after the deadline does not win the lock": acquiring + `
			0s     sleep
			10s    #2 ok
			10s    -> #3 acquire on v2`,
		"an answer that a rival has overtaken does not win the lock": acquiring + `
			0.1s   watch v3 rival
			0.2s   #2 ok`,
		"the deadline runs from the sending": leader + `
			2s     -> #3 renew on v2
			2.9s   #3 ok
			2.9s   sleep
			12s    nothing
			12s    -> lost: no renewal succeeded within the renew deadline of 10s
			12s    -> #4 read`,
		"a late answer does not reopen a term": leader + `
			2s     -> #3 renew on v2
			2s     sleep
			10s    #3 ok
			10s    -> lost: no renewal succeeded within the renew deadline of 10s`,
		"a record that names the leader extends nothing": leader + `
			2s     -> #3 renew on v2
			2s     sleep
			9s     watch v3 me
			9s     -> #4 renew on v3, reconnecting
			9.6s   -> #5 renew on v3, reconnecting
			10s    -> lost: no renewal succeeded within the renew deadline of 10s`,
		"failures back off": leader + `
			2s     -> #3 renew on v2
			2s     #3 refused
			2.025s -> #4 renew on v2
			2.025s #4 timeout
			2.075s -> #5 renew on v2, reconnecting`,
		"Retry-After is honoured until the last attempt": leader + `
			2s     -> #3 renew on v2
			2s     #3 throttled
			3s     -> #4 renew on v2
			3s     sleep
			9s     #4 throttled
			9.6s   -> #5 renew on v2, reconnecting`,
		"old trouble does not spoil the last attempt": leader + `
			2s     -> #3 renew on v2
			2s     sleep
			9.6s   nothing
			9.6s   -> #4 renew on v2, reconnecting
			9.7s   #3 timeout
			9.7s   #4 conflict
			9.7s   -> #5 read
			9.7s   #5 v3 me
			9.7s   -> #6 renew on v3`,
		"an old Retry-After does not spoil the last attempt": leader + `
			2s     -> #3 renew on v2
			2s     sleep
			9.6s   nothing
			9.6s   -> #4 renew on v2, reconnecting
			9.7s   #3 throttled
			9.7s   #4 conflict
			9.7s   -> #5 read`,
		"conflicts that no read explains back off": acquiring + `
			0s     #2 conflict
			0s     -> #3 read
			0s     #3 v1 released
			0s     -> #4 acquire on v1
			0s     #4 conflict
			25ms   -> #5 read
			25ms   #5 v1 released
			25ms   -> #6 acquire on v1
			25ms   #6 conflict
			75ms   -> #7 read
			75ms   #7 v2 released
			75ms   -> #8 acquire on v2
			75ms   #8 conflict
			75ms   -> #9 read`,
		"a leader ignores old records, and yields to a new one": leader + `
			1s     watch v1 rival
			1.5s   watch v3 rival
			1.5s   -> lost: it is now held by "rival"`,
		"a leader yields when it is blanked": leader + `
			1s     watch v3 blank
			1s     -> lost: its holder was blanked`,
		"a leader recreates a deleted lock": leader + `
			1s     watch v3 missing
			1s     -> #3 renew on nothing`,
		"a read is believed after a restore of etcd": standby + `
			1s     watch v9 rival
			5.5s   -> #2 read
			5.5s   #2 v3 released
			5.5s   -> #3 acquire on v3`,
		"versions that cannot be ordered are read": standby + `
			1s     watch vX released
			1s     -> #2 read`,
		"a release overtaken by a renewal is repeated": leader + `
			2s     -> #3 renew on v2
			2s     release
			2s     -> #4 release on v2
			2s     #3 ok
			2s     #4 conflict
			2s     -> #5 release on v3
			2s     #5 ok
			2s     -> released`,
		"a release leaves a successor alone": leader + `
			1s     release
			1s     -> #3 release on v2
			1s     #3 conflict
			1s     -> #4 read
			1s     #4 v3 rival
			1s     -> released`,
		"an unanswered acquisition that may yet land is fenced": acquiring + `
			0.5s   release
			0.5s   -> #3 invalidate on v1
			0.5s   #3 ok
			0.5s   -> released`,
		"an acquisition that conflicted with itself is released": acquiring + `
			0s     #2 conflict
			0s     -> #3 read
			0s     release
			0s     -> #4 read
			0s     #4 v2 me
			0s     -> #5 release on v2`,
		"an acquisition that was never sent needs no release": acquiring + `
			0s     #2 refused
			0s     release
			0s     -> released`,
		"an unanswered create is fenced by a free lock": creating + `
			0s     release
			1s     -> #3 release on nothing, reconnecting`,
		"a create that lost is forgotten": creating + `
			1s     -> #3 acquire on nothing, reconnecting
			1s     #3 conflict
			1s     -> #4 read
			1s     #4 v1 rival
			2s     watch v2 missing
			3s     release
			3s     -> released`,
		"a lagging watch does not make a create forgotten": creating + `
			0.1s   watch v1 rival
			0.2s   release
			1s     -> #3 read, reconnecting
			1s     #3 v3 me
			1s     -> #4 release on v3`,
		"for life: a create under way is awaited and deleted": creating + `
			0s     release
			0.1s   #2 ok
			0.1s   -> #3 release on v1`,
		"for life: a read from before a create says nothing of it": `
			0s     -> #1 read
			0s     acquire
			1s     -> #2 read, reconnecting
			1s     #2 missing
			1s     -> #3 acquire on nothing
			1s     release
			1.1s   #1 missing
			1.2s   #3 ok
			1.2s   -> #4 release on v1`,
		"for life: a create without an answer is looked for": creating + `
			0s     release
			1s     -> #3 read, reconnecting
			1s     #3 missing
			1s     -> released`,
	} {
		t.Run(name, func(t *testing.T) {
			p := newPlayer(t, strings.HasPrefix(name, "for life"))
			var lines []string
			for line := range strings.Lines(strings.TrimSpace(transcript)) {
				fields := strings.Fields(line)
				lines = append(lines, p.play(fields[0], fields[1:]))
			}
			if got, want := strings.Join(p.played, "\n"), strings.Join(lines, "\n"); got != want {
				t.Errorf("got:\n%s\nwant:\n%s", got, want)
			}
		})
	}
}

var origin = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)

var failures = map[string]error{
	"conflict":  apierrors.NewConflict(schema.GroupResource{}, "lock", errors.New("modified")),
	"refused":   &net.OpError{Op: "dial", Err: errors.New("connection refused")},
	"throttled": apierrors.NewTooManyRequests("throttled", 1),
	"timeout":   context.DeadlineExceeded,
}

// A player does for a transcript what the driver does for a real server.
type player struct {
	t         *testing.T
	candidate *election.Candidate
	pacer     *pacing.Pacer
	term      *election.Term
	releasing bool

	now, wake time.Duration
	// asleep skips the timers before the next event, as a paused process does.
	asleep bool
	sent   []*election.Request
	played []string
}

func newPlayer(t *testing.T, forLife bool) *player {
	timings := pacing.Timings{Timings: election.Timings{LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second}, RetryPeriod: 2 * time.Second}
	c := election.NewCandidate(timings.Timings, []election.LockConfig{{Name: "lock", ForLife: forLife}}, election.Dead{Identities: []string{"dead"}, ProvedAt: origin})
	return &player{t: t, candidate: c, pacer: pacing.New(c.Locks()[0], timings, func() float64 { return 0 })}
}

// play advances the clock, applies the event unless it is an expectation, and returns
// the line in the form in which the player records it.
func (p *player) play(when string, event []string) string {
	at, err := time.ParseDuration(when)
	check.NoError(p.t, err)
	text := strings.Join(event, " ")
	for !p.asleep && p.wake <= at {
		p.now = p.wake
		p.step(func(time.Time) {})
	}
	if p.now = at; event[0] != "->" {
		p.note("%s", text)
		p.step(func(now time.Time) { p.apply(now, event) })
	}
	return fmt.Sprint(at, " ", text)
}

func (p *player) note(format string, args ...any) {
	p.played = append(p.played, fmt.Sprint(p.now, " ", fmt.Sprintf(format, args...)))
}

func (p *player) step(change func(time.Time)) {
	now, c := origin.Add(p.now), p.candidate
	c.Expire(now)
	change(now)
	c.Advance(now)
	switch won := c.BeginTerm(now); {
	case won != nil:
		p.term = won
		p.note("-> holding")
	case p.term != nil && p.term.Lost():
		p.note("-> lost: %v", errors.Unwrap(p.term.Err()))
		p.term = nil
	case p.releasing && !c.Releasing():
		p.note("-> released")
		p.releasing = false
	}

	attempt, wake := p.pacer.Next(now)
	for ; attempt != nil; attempt, wake = p.pacer.Next(now) {
		p.sent = append(p.sent, attempt.Request)
		text := string(attempt.Verb)
		if attempt.Verb != election.Read {
			text += map[bool]string{true: " on v" + attempt.Base.Version, false: " on nothing"}[attempt.Base.Exists]
		}
		if attempt.Reconnect {
			text += ", reconnecting"
		}
		p.note("-> #%d %s", len(p.sent), text)
	}
	p.wake = wake.Sub(origin)
}

func (p *player) apply(now time.Time, event []string) {
	p.asleep = event[0] == "sleep"
	switch event[0] {
	case "sleep", "nothing":
	case "acquire":
		check.NoError(p.t, p.candidate.Campaign("me"))
	case "release":
		if p.releasing = true; p.term != nil {
			p.term.TryRelease(now)
		} else {
			p.candidate.Withdraw(now)
		}
	case "polling":
		p.pacer.WatchFailed(nil)
	case "watch":
		p.pacer.Watched(now, parseRecord(strings.Join(event[1:], " ")))
	default:
		n, _ := strconv.Atoi(event[0][1:])
		if n > len(p.sent) {
			p.t.Fatalf("request %d was not sent:\n%s", n, strings.Join(p.played, "\n"))
		}
		p.answer(now, p.sent[n-1], strings.Join(event[1:], " "))
	}
}

func (p *player) answer(now time.Time, req *election.Request, result string) {
	switch err := failures[result]; {
	case err != nil:
		p.pacer.Failed(now, req, err)
	case result == "ok":
		base, _ := strconv.Atoi(req.Base.Version)
		r := election.Record{Claim: req.Claim, Note: req.Note, Exists: true, Version: strconv.Itoa(base + 1)}
		if req.Verb == election.Invalidate {
			r.Claim = req.Base.Claim
		}
		p.pacer.Succeeded(now, req, r)
	default:
		p.pacer.Succeeded(now, req, parseRecord(result))
	}
}

// parseRecord makes each version a renewal, unless it is marked as relabelled.
func parseRecord(text string) (r election.Record) {
	r.Exists, r.Duration = true, 15*time.Second
	for word := range strings.FieldsSeq(text) {
		switch duration, err := time.ParseDuration(word); {
		case word == "missing":
			return election.Record{Version: r.Version}
		case word == "released":
			r.Duration, r.Note.Farewell.Drained = election.ReleasedDuration, true
		case word == "released-by-client-go":
			r.Duration = election.ReleasedDuration
		case word == "released-with-an-old-note":
			r.Duration, r.Transitions, r.Note.Farewell.Drained = election.ReleasedDuration, 1, true
		case word == "emptied":
			r.Duration = 0
		case word == "relabelled":
			r.Renewed--
		case word == "blank":
		case word[0] == 'v':
			r.Version = word[1:]
			r.Renewed, _ = strconv.ParseInt(r.Version, 10, 64)
		case err == nil:
			r.Duration = duration
		default:
			r.Holder = word
		}
	}
	return r
}
