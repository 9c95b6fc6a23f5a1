package replica

import (
	"context"
	"fmt"
	"time"

	"github.com/stepdown/stepdown/internal/drill/proxy"
)

// Sent matches the replica's requests.
func (r *Replica) Sent(req proxy.Request) bool { return req.Client == r.Name }

// Await is [proxy.Recorder.Wait] for the replica's own requests. It gives up
// soon after the process has exited.
func (r *Replica) Await(ctx context.Context, since time.Time, matches ...proxy.Match) (proxy.Request, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		code, err := r.Wait(ctx)
		if err != nil {
			return
		}
		select {
		case <-ctx.Done():
		case <-time.After(5 * time.Second): // Its last request may still be on its way.
			cancel(fmt.Errorf("%s exited with code %d", r.Name, code))
		}
	}()
	return r.recorder.Wait(ctx, since, append([]proxy.Match{r.Sent}, matches...)...)
}
