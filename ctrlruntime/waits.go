package ctrlruntime

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"

	"github.com/stepdown/stepdown/internal/catchup"
	"github.com/stepdown/stepdown/internal/sleep"
)

// This file decides how long the replica, a new leader and a runnable wait for informers.
//
// Only awaitHeld is there for safety. The other waits may end early, because each
// controller waits for its own kinds, and each read passes a gate. They have to end early
// for a kind that is in trouble: a runnable that has yet to start may install its CRD, and
// its conversion webhook may be reachable only once this replica is ready.

const (
	// waitPoll is how often a wait looks for a reason to give up. It notices success at once.
	waitPoll = 100 * time.Millisecond

	// patience is how long the replica waits for trouble that may pass by itself, and how
	// long any wait may take without being logged.
	patience = 5 * time.Second

	// slowProof is how long a kind that is slow to be proved holds up the others at a win.
	slowProof = time.Second
)

// Run starts the informers that the controllers will use, and reports that the caches
// are ready once each informer has synced or is in trouble.
func (c *caches) Run(ctx context.Context, report func(error)) error {
	c.mu.Lock()
	controllers, added := c.waiting, slices.Clone(c.added)
	c.waiting = nil
	c.inSetup.Store(false)
	c.mu.Unlock()
	c.starter.open(ctx)

	sources := map[*followedCache][]*kindSource{}
	for _, controller := range controllers {
		ofController, _ := controller.prepare()
		for _, source := range ofController {
			sources[source.owner] = append(sources[source.owner], source)
		}
	}

	var syncing sync.WaitGroup
	for _, followed := range added {
		syncing.Go(func() { c.awaitAdded(ctx, followed, sources[followed]) })
	}
	c.startInformers(ctx, sources[c.own], report)
	if c.parent != nil {
		c.awaitUsed(ctx, report)
	} else {
		if !c.own.followed.Load() {
			warnNotFollowed(klog.FromContext(ctx), nameCache, errors.New("NewCache returned a type that does not embed the result of cache.New"))
		}
		c.own.awaitAll(ctx, report) // no group has started yet
		close(c.synced)
		c.requireProvable(ctx, report)
	}
	syncing.Wait()

	if ctx.Err() == nil {
		report(nil)
	}
	<-ctx.Done()
	return nil
}

// requireProvable blocks if an informer's requests do not pass the tap, which nothing will
// change. A replica that could never lead must not look ready, or a rollout would replace
// the good replicas with it.
func (c *caches) requireProvable(ctx context.Context, report func(error)) {
	listed := slices.DeleteFunc(c.own.informers(), func(i *informer) bool { return !i.hasListed() })
	if err := awaitCurrent(ctx, listed); err != nil && ctx.Err() == nil {
		report(err)
		klog.FromContext(ctx).Error(err, "This replica could not lead, so it stays unready")
		<-ctx.Done()
	}
}

// awaitAdded is the wait of Run for a cache other than the manager's. It may be of a cluster
// that is down, or its Start may be waiting for a win, so it gets only a short time.
func (c *caches) awaitAdded(ctx context.Context, added *followedCache, sources []*kindSource) {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	c.startInformers(limited, sources, func(error) {})
	if limited.Err() == nil { // or else discovery may hang with the cache's lock held
		added.awaitAll(limited, func(error) {})
	}
	if limited.Err() != nil && ctx.Err() == nil {
		klog.FromContext(ctx).Info("Warning: going on without a cache that has not synced. Its controllers and reads will wait for it",
			"name", added.name, "server", added.server, "reason", unsynced(added.informers()))
	}
}

// awaitAll returns once the cache says that it has synced, or only informers in trouble are left.
func (c *followedCache) awaitAll(ctx context.Context, report func(error)) {
	waitUnless(ctx, func(ctx context.Context) {
		// Only the cache itself knows whether it has started.
		for !c.inner.WaitForCacheSync(ctx) && ctx.Err() == nil {
			sleep.For(ctx, waitPoll)
		}
	}, func(waited time.Duration) bool { return onlyTroubleLeft(c.informers(), waited, report) })
}

// awaitUsed is like awaitAll for those informers of the manager's cache that this user
// has asked for. So no user waits for another's.
func (c *caches) awaitUsed(ctx context.Context, report func(error)) {
	c.mu.Lock()
	awaited := maps.Clone(c.requested)
	c.mu.Unlock()
	waitUnless(ctx, func(ctx context.Context) {
		for _, informer := range awaited {
			for listed := false; !listed && !informer.IsStopped() && ctx.Err() == nil; {
				listed = awaitListed(ctx, informer)
			}
		}
	}, func(waited time.Duration) bool { return onlyTroubleLeft(c.users.informersOf(c.user), waited, report) })
}

// awaitListed reports whether informer has its first list, and waits briefly for that.
// It cannot wait for longer, because nothing announces that an informer was removed.
func awaitListed(ctx context.Context, informer cache.Informer) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	return toolscache.WaitFor(ctx, "", informer.HasSyncedChecker())
}

// onlyTroubleLeft reports whether some informers have not synced, and waiting is
// unlikely to help any of them. It passes their reasons to report.
func onlyTroubleLeft(informers []*informer, waited time.Duration, report func(error)) bool {
	reasons := unsynced(informers)
	if reasons == nil {
		return false
	}
	report(reasons)

	// Unless the server blames the kind, it may be out of reach altogether. The replica
	// could then not lead, and must not look ready.
	serverWorks := slices.ContainsFunc(informers, (*informer).hasListed)
	return !slices.ContainsFunc(informers, func(i *informer) bool {
		inTrouble := i.HasOwnProblem() || i.Problem() != nil && serverWorks && waited >= patience
		return !i.hasListed() && !inTrouble
	})
}

func unsynced(informers []*informer) error {
	var all []*catchup.Informer
	for _, i := range informers {
		all = append(all, i.Informer)
	}
	return catchup.Unsynced(all)
}

// CatchUp starts the proofs of the user's informers. The manager then waits for them,
// and fails if the server proves none, so that a replica that can work may lead.
func (c *caches) CatchUp(ctx context.Context) error {
	own := c.users.informersOf(c.user)
	all := slices.Clone(own)
	for _, added := range c.addedCaches() {
		all = append(all, added.informers()...)
	}
	all = slices.DeleteFunc(all, (*informer).Current) // which starts each proof
	if c.parent != nil {
		return nil // all that a group runs waits for its own informers
	}

	held := sets.New(c.heldOf(c.own)...)
	var err error
	gaveUp := waitUnless(ctx, func(ctx context.Context) { err = awaitCurrent(ctx, all) }, func(waited time.Duration) bool {
		serverWorks := slices.ContainsFunc(own, (*informer).Current)
		return !slices.ContainsFunc(all, func(i *informer) bool {
			switch {
			case i.Current() || i.IsStopped() || i.HasOwnProblem():
				return false
			case waited < slowProof:
				return true
			case i.cache != c.own: // its cluster may be down
				return false
			case held.Has(i) && i.Problem() == nil:
				// It is only large. Leader init and the loops that are registered with the
				// Operator may read its store, and nothing else would make them wait.
				return true
			}
			return !serverWorks
		})
	})
	if gaveUp { // package catchup has said what is wrong with each that is left
		return nil
	}
	return err
}

// awaitHeld returns nil once the informers that the program uses directly are current.
//
// The stock manager starts no runnable before those have synced, and programs rely on
// it: to one that cleans up orphans, an empty store says that everything is one. Their
// handlers are not waited for, as one may be blocked on the very runnable that is waiting.
func (c *caches) awaitHeld(ctx context.Context) error {
	for _, followed := range append(c.addedCaches(), c.own) {
		if err := awaitCurrent(ctx, c.heldOf(followed)); err != nil {
			return err
		}
	}
	return nil
}

// awaitCurrent returns nil once each informer is current or has been removed.
func awaitCurrent(ctx context.Context, informers []*informer) error {
	for _, i := range informers {
		slow := time.AfterFunc(patience, func() {
			klog.FromContext(ctx).Info("Waiting for an informer", "resource", i.String(), "reason", i.Problem())
		})
		err := i.Await(ctx)
		slow.Stop()
		// If the proof and a stop come together, the proof counts. Elected may have closed
		// on it, and the program may have stopped in response.
		if err != nil && !i.IsStopped() && (ctx.Err() == nil || !i.Current()) {
			return fmt.Errorf("cannot catch up on %s: %w", i, err)
		}
	}
	return nil
}

// waitUnless calls wait, and ends its context once hopeless returns true. It reports
// whether that has happened.
func waitUnless(ctx context.Context, wait func(context.Context), hopeless func(waited time.Duration) bool) (gaveUp bool) {
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		defer cancel()
		for began := time.Now(); !gaveUp && sleep.For(ctx, waitPoll); {
			gaveUp = hopeless(time.Since(began))
		}
	})
	wait(ctx)
	cancel()
	watching.Wait()
	return gaveUp
}
