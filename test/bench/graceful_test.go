package main

import (
	"testing"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

func TestOverlappingRequestsAreCountedOnce(t *testing.T) {
	at := func(second int64) time.Time { return time.Unix(second, 0) }
	request := func(from, until int64) proxy.Request { return proxy.Request{Arrived: at(from), Answered: at(until)} }
	requests := []proxy.Request{request(1, 5), request(2, 3), request(4, 6), request(8, 9), request(20, 21)}
	if got := timeWithout(requests, at(0), at(13)); got != 7*time.Second {
		t.Errorf("got %v, want 1 s before, 2 s between and 4 s after the requests", got)
	}
}
