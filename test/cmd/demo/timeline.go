package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
	"github.com/stepdown/stepdown/internal/drill/replica"
)

const columnWidth = 48

type event struct {
	at     time.Time
	column int
	text   string
}

func (h *handover) print(out io.Writer) {
	events := []event{{h.signalled, 0, "TERM"}}
	for column, r := range []*replica.Replica{h.leader, h.standby} {
		for _, line := range r.Lines() {
			events = append(events, event{line.Time, column, describeLine(line)})
		}
		for _, write := range h.Recorder.Requests(r.Sent, proxy.Write, proxy.Succeeded) {
			events = append(events, event{write.Reached, column, h.describeWrite(write)})
		}
	}
	events = slices.DeleteFunc(events, func(e event) bool { return e.text == "" || e.at.Before(h.signalled) })
	slices.SortStableFunc(events, func(a, b event) int { return a.at.Compare(b.at) })

	fmt.Fprintf(out, "\n%8s  %-*s%s\n", "ms", columnWidth, "a, the leader", "b, the standby")
	for _, e := range events {
		fmt.Fprintf(out, "%8.1f  %s%s\n", h.millis(e.at), strings.Repeat(" ", e.column*columnWidth), e.text)
	}
	fmt.Fprintf(out, "\nEach > is a write as it reached the API server. The rest is from the replicas' logs.\n")
	fmt.Fprintf(out, "From TERM to the successor's first copy: %.1f ms\n", h.millis(h.firstWrite.Reached))
}

func (h *handover) millis(t time.Time) float64 { return t.Sub(h.signalled).Seconds() * 1000 }

func describeLine(line replica.Line) string {
	f := line.Fields
	switch {
	case line.Is("Phase changed", "phase", "stopped"):
	case line.Is("Phase changed"):
		return f["phase"]
	case line.Is("Goroutine collected"):
		return fmt.Sprintf("%s has returned (%s)", f["name"], f["role"])
	case line.Is("Exiting"):
		return "exit " + f["code"]
	}
	return ""
}

func (h *handover) describeWrite(w proxy.Request) string {
	switch {
	case proxy.Release(w):
		return "> RELEASES THE LEASE"
	case proxy.Claim(w) && w.Sent.Lease.Spec.AcquireTime.Equal(w.Sent.Lease.Spec.RenewTime):
		return "> ACQUIRES THE LEASE"
	case h.Copy(w):
		return "> WRITES THE COPY"
	case w.Sent.ConfigMap == nil:
		return ""
	case w.Sent.ConfigMap.Data["leader"] == "":
		return "> writes its final status"
	}
	return "> writes the status"
}
