package catchup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/stepdown/stepdown/internal/tap"
)

const (
	// A store that is behind gets a new watch after restartAfter of silence, which costs little.
	// A rebuild costs a full list, so it comes only after another rebuildAfter.
	restartAfter = 500 * time.Millisecond
	rebuildAfter = 3 * time.Second

	// applyTimeout is far longer than an informer takes to put a list into its store. The limit
	// is for a store that never has a version, as with client-go's AtomicFIFO feature off.
	applyTimeout = 5 * time.Second
)

// A check proves one informer's store, and repairs it if need be. It runs until it has
// succeeded or the informer stops, whether or not anybody is still waiting.
type check struct {
	informer *Informer
	stream   *tap.Stream
	// epoch is the one that the check proves. It began no later than the check.
	epoch tap.Epoch
	// These play no part in the proof. They limit the wait of a read, and serve IsRecent.
	began          time.Time
	versionAtStart string
	// done is closed when the check has succeeded.
	done chan struct{}

	waitingFor atomic.Pointer[error]
}

func (c *check) status() error {
	if err := c.waitingFor.Load(); err != nil {
		return *err
	}
	return errors.New("there is no list to compare it with yet")
}

// run returns nil once the store has every write that was complete when the check began.
// It fails only if ctx ends.
func (c *check) run(ctx context.Context) error {
	var h horizon
	if c.stream.Activity().Holding {
		// The store is as old as the reflector's last list, and its next one is ready to go.
		h.version = c.rebuild(ctx, errors.New("it cannot be watched"))
	}
	c.stream.Hurry()

	for {
		d, err := c.compare(ctx, h)
		if err != nil {
			return err
		}
		switch v, reason := c.await(ctx, d); {
		case ctx.Err() != nil:
			return ctx.Err()
		case v == current:
			return nil
		case v == unsure:
			// The next list shows whether the objects that the store lacks still exist.
			h = horizon{d.version, d.pending}
		default:
			// The rebuild's own list may be cut short on its way, so the store is compared again.
			h = horizon{version: c.rebuild(ctx, reason)}
		}
	}
}

// compare lists the collection, and returns how the store differs from it.
func (c *check) compare(ctx context.Context, h horizon) (d *diff, err error) {
	c.waitingFor.Store(nil)
	store, before := c.informer.GetStore(), c.informer.storeVersion()
	version, err := c.stream.List(ctx, func() tap.Visitor {
		d = newDiff(store, before, h)
		return d.add
	})
	if err != nil {
		return nil, err
	}
	// The server serves the resource, so a reflector that it had refused need not wait on.
	c.stream.Hurry()
	d.version = version
	return d, nil
}

// await waits for the store to agree with the list behind d. If the verdict is wrong, the
// store has to be rebuilt, for the reason that it returns.
func (c *check) await(ctx context.Context, d *diff) (v verdict, reason error) {
	if d.isAhead() {
		return wrong, tap.Ahead(d.before, d.version)
	}
	listedAt := time.Now()
	// The wait for the next repair begins anew after each repair, and when the store moves.
	restarted, waitingSince, version := false, listedAt, c.informer.storeVersion()
	poll(ctx, func() bool {
		if v = d.judge(); v != lagging {
			reason = fmt.Errorf("its watch has lost events: %w", d.describe())
			return true
		}
		behind := d.describe()
		c.waitingFor.Store(&behind)
		if now := c.informer.storeVersion(); now != version {
			waitingSince, version = time.Now(), now
		}

		activity := c.stream.Activity()
		switch stalledFor := min(activity.SilentFor, time.Since(waitingSince)); {
		case activity.Listing:
			// The reflector is replacing the store by itself, however slowly.
		case activity.CannotWatch:
			// No event will come, and the reflector's next list may be a minute away.
			v, reason = wrong, fmt.Errorf("it cannot be watched, and %w", behind)
		case !d.isShortOfList() && time.Since(listedAt) >= restartAfter+rebuildAfter:
			// Versions are missing, or cannot be compared. However busy the watch is, one
			// later change can then keep the store and the list different for good.
			v, reason = wrong, behind
		case !restarted && stalledFor >= restartAfter:
			// The server may have dropped the watch without ending it.
			c.stream.RestartWatch()
			restarted, waitingSince = true, time.Now()
		case restarted && stalledFor >= rebuildAfter:
			// The event was lost, or something between us and the server holds watches back.
			v, reason = wrong, fmt.Errorf("its watch delivers nothing: %w", behind)
		}
		return v != lagging
	})
	return v, reason
}

// rebuild has the informer replace its store with a consistent list. It returns the version
// of that list, or "" if the store was not seen to reach it.
func (c *check) rebuild(ctx context.Context, reason error) (reached string) {
	c.waitingFor.Store(new(fmt.Errorf("it is being rebuilt, because %w", reason)))
	result := make(chan string, 1)
	c.stream.Relist(&tap.Relist{
		Reason: reason,
		// An informer does not say when it has applied a list, and the list may have the
		// version that the store has now. So the store gives up its version, and has one
		// again only when its contents have been replaced.
		Begins: func() { c.informer.GetStore().Bookmark("") },
		Arrived: func(version string) {
			ctx, cancel := context.WithTimeout(ctx, applyTimeout)
			defer cancel()
			if !poll(ctx, func() bool { return c.informer.storeVersion() == version }) {
				version = ""
			}
			result <- version
		},
	})
	select {
	case reached = <-result:
	case <-ctx.Done():
	}
	return reached
}

// poll reports whether done became true before ctx ended. Polling is the only way to
// follow a store's version, because a bookmark reaches no event handler.
func poll(ctx context.Context, done func() bool) bool {
	backoff := wait.Backoff{Duration: 500 * time.Microsecond, Factor: 1.125, Steps: math.MaxInt, Cap: 50 * time.Millisecond}
	return backoff.DelayFunc().Until(ctx, true, true, func(context.Context) (bool, error) { return done(), nil }) == nil
}
