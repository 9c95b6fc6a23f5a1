package proxy

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"
)

// batchSize is about how many bytes of events are passed on in one write.
const batchSize = 32 << 10

// A batch is the whole events that came from the server at one moment.
type batch struct {
	data []byte
	err  error
	at   time.Time
}

// stream copies a watch's events to the client. It reads ahead, so that a lag
// is counted from when the server sent each event and does not add up.
func (p *Proxy) stream(ctx context.Context, w http.ResponseWriter, watch Request, resp *http.Response) bool {
	batches := make(chan batch, 1024)
	p.running.Go(func() {
		events := bufio.NewReaderSize(resp.Body, batchSize)
		protobuf := strings.HasSuffix(resp.Header.Get("Content-Type"), "protobuf;stream=watch")
		for {
			b := p.readBatch(events, protobuf, watch)
			select {
			case batches <- b:
			case <-ctx.Done():
				return
			}
			if b.err != nil {
				return
			}
		}
	})

	for http.NewResponseController(w).Flush() == nil {
		select {
		case <-ctx.Done():
			return false
		case b := <-batches:
			if fault := p.rules.forEvents(watch); !fault.hold(b.at, fault.holdEvents, ctx.Done()) {
				return false
			}
			if _, err := w.Write(b.data); err != nil || b.err != nil {
				return errors.Is(b.err, io.EOF)
			}
		}
	}
	return false
}

func (p *Proxy) readBatch(events *bufio.Reader, protobuf bool, watch Request) (b batch) {
	for more := true; more; more = b.err == nil && events.Buffered() > 0 && len(b.data) < batchSize {
		var event []byte
		if event, b.err = readEvent(events, protobuf); !p.rules.drops(watch, event) {
			b.data = append(b.data, p.alias.Load().swap(watch.URI, event)...)
		}
	}
	b.at = time.Now()
	return b
}

// readEvent reads one event with its framing. A protobuf event follows its length,
// and a JSON event is one line.
func readEvent(events *bufio.Reader, protobuf bool) ([]byte, error) {
	if !protobuf {
		return events.ReadBytes('\n')
	}
	const prefixSize = 4
	prefix, err := events.Peek(prefixSize)
	if err != nil {
		return nil, err
	}
	event := make([]byte, prefixSize+binary.BigEndian.Uint32(prefix))
	n, err := io.ReadFull(events, event)
	return event[:n], err
}
