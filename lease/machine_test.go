package lease

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"
)

// Each line of a transcript is a time and an event. What follows an arrow is the
// machine's doing, and is compared; the rest is done to it. The timings are 15 s,
// 10 s and 2 s. A record is a version, a holder and perhaps a duration.
func TestMachine(t *testing.T) {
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
		"a dead predecessor is not waited for": standby + `
			1s     watch v2 dead
			1s     -> #2 acquire on v2`,
		"a conflict is followed by a read": acquiring + `
			0s     #2 conflict
			0s     -> #3 read
			0s     #3 v2 rival
			4s     nothing`,
		"a record that names the candidate is no victory": acquiring + `
			0.1s   watch v2 me
			1s     -> #3 acquire on v2, reconnecting
			1s     #3 ok
			1s     -> holding`,
		"an answer after the deadline is no victory": acquiring + `
			0s     sleep
			10s    #2 ok
			10s    -> #3 acquire on v2`,
		"an answer that a rival has overtaken is no victory": acquiring + `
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
		"Retry-After is honoured until the last chance": leader + `
			2s     -> #3 renew on v2
			2s     #3 throttled
			3s     -> #4 renew on v2
			3s     sleep
			9s     #4 throttled
			9.6s   -> #5 renew on v2, reconnecting`,
		"old trouble does not spoil the last chance": leader + `
			2s     -> #3 renew on v2
			2s     sleep
			9.6s   nothing
			9.6s   -> #4 renew on v2, reconnecting
			9.7s   #3 timeout
			9.7s   #4 conflict
			9.7s   -> #5 read
			9.7s   #5 v3 me
			9.7s   -> #6 renew on v3`,
		"an old Retry-After does not spoil the last chance": leader + `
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
			2s     -> settled`,
		"a release leaves a successor alone": leader + `
			1s     release
			1s     -> #3 release on v2
			1s     #3 conflict
			1s     -> #4 read
			1s     #4 v3 rival
			1s     -> settled`,
		"an unanswered acquisition that may yet land is fenced": acquiring + `
			0.5s   release
			0.5s   -> #3 fence on v1
			0.5s   #3 ok
			0.5s   -> settled`,
		"an acquisition that conflicted with itself is released": acquiring + `
			0s     #2 conflict
			0s     -> #3 read
			0s     release
			0s     -> #4 read
			0s     #4 v2 me
			0s     -> #5 release on v2`,
		"an acquisition that was never sent needs no settling": acquiring + `
			0s     #2 refused
			0s     release
			0s     -> settled`,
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
			3s     -> settled`,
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
			1s     -> settled`,
	} {
		t.Run(name, func(t *testing.T) {
			timings, _ := Kubernetes.timings()
			m := newMachine(timings, strings.HasPrefix(name, "for life"), func() float64 { return 0 }, func(id string) bool { return id == "dead" })
			m.become("me", false)
			p := player{machine: m, t: t}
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

// A player drives a machine as an Elector does.
type player struct {
	*machine
	t         *testing.T
	now, wake time.Duration
	// asleep skips the timers before the next event, as a paused process does.
	asleep bool
	held   bool
	sent   []*request
	played []string
}

// play returns the line in the form in which it is recorded.
func (p *player) play(when string, event []string) string {
	at, err := time.ParseDuration(when)
	must(p.t, err)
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
	now := origin.Add(p.now)
	p.expire(now)
	change(now)
	switch {
	case p.state == holding && !p.held:
		p.note("-> holding")
	case p.state == observing && p.held:
		p.note("-> lost: %v", p.loss)
	case p.state == settling && !p.owing():
		p.note("-> settled")
		p.abandon()
	}
	p.held = p.state == holding

	req, wake := p.next(now)
	for ; req != nil; req, wake = p.next(now) {
		p.sent = append(p.sent, req)
		text := string(req.verb)
		if req.verb != verbRead {
			text += map[bool]string{true: " on v" + req.base.version, false: " on nothing"}[req.base.exists]
		}
		if req.reconnect {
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
		p.acquire()
	case "release":
		p.release()
	case "polling":
		p.watching(false)
	case "watch":
		p.watched(now, parseRecord(strings.Join(event[1:], " ")))
	default:
		n, _ := strconv.Atoi(event[0][1:])
		if n > len(p.sent) {
			p.t.Fatalf("request %d was not sent:\n%s", n, strings.Join(p.played, "\n"))
		}
		req, r := p.sent[n-1], record{}
		err := map[string]error{"conflict": errConflict, "refused": errRefused, "throttled": errThrottled, "timeout": context.DeadlineExceeded}[event[1]]
		if event[1] == "ok" {
			base, _ := strconv.Atoi(req.base.version)
			r = record{claim: req.written(), exists: true, version: strconv.Itoa(base + 1)}
		} else if err == nil {
			r = parseRecord(strings.Join(event[1:], " "))
		}
		p.answered(now, req, r, err)
	}
}

// parseRecord makes each version a renewal, unless it is marked as relabelled.
func parseRecord(text string) (r record) {
	r.exists, r.duration = true, 15*time.Second
	for word := range strings.FieldsSeq(text) {
		switch duration, err := time.ParseDuration(word); {
		case word == "missing":
			return record{version: r.version}
		case word == "released":
			r.duration = releasedDuration
		case word == "relabelled":
			r.renewed--
		case word == "blank":
		case word[0] == 'v':
			r.version = word[1:]
			r.renewed, _ = strconv.ParseInt(r.version, 10, 64)
		case err == nil:
			r.duration = duration
		default:
			r.holder = word
		}
	}
	return r
}
