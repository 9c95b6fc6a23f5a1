package catchup

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/cache"

	"github.com/stepdown/stepdown/internal/scope"
	"github.com/stepdown/stepdown/internal/sleep"
)

const (
	// replayDelay keeps a replay, which takes about a second, from being started
	// beside a list that is about to finish.
	replayDelay = 200 * time.Millisecond
	// usualTimePerObject is about how long a list takes for each object.
	usualTimePerObject = 10 * time.Microsecond
)

// A round is the checks that one call began. They share what they learn of the
// server's version, also with other rounds after the same win, because a consistent
// read can be held for up to 100 ms if it follows another of the same resource.
type round struct {
	// waiting ends when the caller stops waiting for the checks.
	waiting context.Context

	// versions maps a roundKey to a version.
	versions *sync.Map

	mu sync.Mutex
	// cacheLags is set once a watch cache has been found behind a consistent read.
	// That happens where etcd, and not the cache, serves those reads.
	cacheLags bool
	// passed holds the resources of the checks that have passed.
	passed sets.Set[string]
	// leftBehind holds the resources of the checks that are no longer waited for.
	leftBehind sets.Set[string]
}

// A roundKey is one resource of one cluster. A proxy can serve several clusters on
// one host, and tells them apart by the start of the path.
type roundKey struct {
	server       *server
	resourcePath string
}

func newRound(waiting context.Context) *round {
	return &round{waiting: waiting, versions: &scope.WinOf(waiting).Versions, passed: sets.New[string](), leftBehind: sets.New[string]()}
}

func (r *round) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

// passedOtherThan reports whether a check of some other resource has passed.
func (r *round) passedOtherThan(resource string) (passed bool) {
	r.locked(func() { passed = len(r.passed) > 1 || len(r.passed) == 1 && !r.passed.Has(resource) })
	return passed
}

// isFirstLeftBehind is true once for each resource, which may have an informer for each
// of many namespaces.
func (r *round) isFirstLeftBehind(resource string) (first bool) {
	r.locked(func() {
		first = !r.leftBehind.Has(resource)
		r.leftBehind.Insert(resource)
	})
	return first
}

// evidence is what one attempt to list has found. If it is empty, the store has
// been proved current without a list.
type evidence struct {
	diff *diff
	// ahead is set if the store has a version that the server has not reached.
	ahead error
}

// An outline is what a check needs to know about a store in order to plan its requests.
// Nothing that it proves depends on an outline, so one may be out of date.
type outline struct {
	objects int
	// namespace is that of any one object.
	namespace string
}

// outlineOf takes milliseconds for a large store, which can be counted only by listing it.
func outlineOf(store cache.Store) outline {
	keys := store.ListKeys()
	if len(keys) == 0 {
		return outline{}
	}
	namespace, _, _ := cache.SplitMetaNamespaceKey(keys[0]) // an informer's keys all have this form
	return outline{len(keys), namespace}
}

// gather lists the collection of e for a comparison with the store. If thorough is
// set, it takes no shortcut: the list is whole, and is its own consistent read.
func (r *round) gather(ctx context.Context, i *Informer, e *listEndpoint, store outline, thorough bool) (evidence, error) {
	key, before, large := roundKey{e.server, e.resourcePath()}, i.storeVersion(), store.objects >= pageSize
	var version string
	if known, ok := r.versions.Load(key); ok && !thorough {
		version, _ = known.(string)
	}

	var d *diff
	// A store that is past the shared version has either moved on since it was read, or
	// is ahead of the server. Only a new read can tell which.
	if version == "" || isBefore(version, before) {
		var err error
		if large {
			version, err = e.currentVersion(ctx, store.namespace)
		} else if d, err = listDiff(ctx, i, e, ""); err == nil {
			version = d.version
		}
		if err != nil {
			return evidence{}, err
		}
		if isBefore(version, before) {
			return evidence{ahead: fmt.Errorf("it is at version %s and the server at %s, as after a restore of etcd", before, version)}, nil
		}
		r.versions.Store(key, version)
	}

	var err error
	switch {
	case d != nil:
	case large && !thorough:
		d, err = r.listOrShortcut(ctx, i, e, version, time.Duration(store.objects)*usualTimePerObject)
	default:
		d, err = r.listAtLeast(ctx, i, e, version)
	}
	return evidence{diff: d}, err
}

// listAtLeast returns a diff against a list that is no older than version.
//
// It first asks for any version. A watch cache answers that at once and in one
// piece, and the consistent read has usually just brought it up to date. Without a
// watch cache, etcd answers in pages. Asking for "not older than" instead would
// wait three seconds and fail where nothing moves a quiet cache forward.
func (r *round) listAtLeast(ctx context.Context, i *Informer, e *listEndpoint, version string) (*diff, error) {
	var cacheLags bool
	r.locked(func() { cacheLags = r.cacheLags })
	if !cacheLags {
		if d, err := listDiff(ctx, i, e, "0"); err != nil || atLeast(d.version, version) {
			return d, err
		}
		r.locked(func() { r.cacheLags = true })
	}
	return listDiff(ctx, i, e, "")
}

// listOrShortcut is listAtLeast for a large store, whose list takes about listTime. It
// returns a nil diff if the store is shown to have reached version before the list arrives.
func (r *round) listOrShortcut(ctx context.Context, i *Informer, e *listEndpoint, version string, listTime time.Duration) (*diff, error) {
	if atLeast(i.storeVersion(), version) {
		return nil, nil
	}
	// The first of the three to return an error cancels the others.
	errReached, errListed := errors.New("reached"), errors.New("listed")
	group, ctx := errgroup.WithContext(ctx)
	reach := func(version string) error {
		if poll(ctx, func() bool { return atLeast(i.storeVersion(), version) }) {
			return errReached
		}
		return nil
	}

	// On a busy resource, the next event carries the store past version.
	group.Go(func() error { return reach(version) })
	// On a quiet one, a second watch can show that nothing is left to wait for.
	group.Go(func() error {
		if sleep.For(ctx, replayDelay) {
			if last, err := e.lastChange(ctx, i.storeVersion(), version); err == nil {
				return reach(last)
			}
		}
		return nil
	})
	// Only the list always works. But the server builds all of it even if we cancel, and
	// that delays the next event and the first writes. So if an event is expected sooner
	// than the list could arrive, the list waits until that event is overdue.
	var d *diff
	group.Go(func() (err error) {
		if wait := i.stream.untilOverdue(); wait > 0 && wait < listTime && !sleep.For(ctx, wait) {
			return ctx.Err()
		}
		if d, err = r.listAtLeast(ctx, i, e, version); err != nil {
			return err
		}
		return errListed
	})

	switch err := group.Wait(); {
	case errors.Is(err, errReached):
		return nil, nil
	case errors.Is(err, errListed):
		return d, nil
	default:
		return nil, err
	}
}

func listDiff(ctx context.Context, i *Informer, e *listEndpoint, resourceVersion string) (_ *diff, err error) {
	d := newDiff(i.GetStore())
	d.version, err = e.list(ctx, resourceVersion, d.add)
	return d, err
}
