package tap

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/cache"
)

// This file has the lists that the tap sends by itself. For all of them, it must have
// seen one of the informer's requests.

const (
	// pageSize is the one that reflectors use. Without a watch cache, a list with no limit
	// would read the whole collection from etcd at once.
	pageSize = "500"

	// permissionTimeout is a little more than the server may wait for its watch cache. A
	// refusal comes sooner.
	permissionTimeout = 4 * time.Second
)

// AtLeast reports whether version is wanted, or comes after it. Both AtLeast and
// [IsBefore] are false for versions that cannot be compared.
func AtLeast(version, wanted string) bool {
	order, err := resourceversion.CompareResourceVersion(version, wanted)
	return err == nil && order >= 0
}

// IsBefore reports whether version comes before other.
func IsBefore(version, other string) bool { return version != other && AtLeast(other, version) }

// ask repeats one of the tap's own requests until it succeeds, ctx ends, or it fails in a
// way that is not worth a retry. Meanwhile the failure is the stream's problem.
func (s *Stream) ask(ctx context.Context, send func(*endpoint) error, isWorthARetry func(error) bool) error {
	defer s.listProblem.clear()
	for failures := (streak{}); ; {
		// The endpoint is loaded again after the wait, for the latest credentials.
		err := s.endpoint.Load().try(ctx, &failures, nil, func() error { return send(s.endpoint.Load()) })
		if err == nil || ctx.Err() != nil || !isWorthARetry(err) {
			return cmp.Or(ctx.Err(), err)
		}
		s.listProblem.set(s, failures)
		if AnswerOf(err).Code == http.StatusUnauthorized {
			s.RestartWatch() // the credentials that we copied have expired, and a new watch brings new ones
		}
	}
}

// List reads the metadata of the informer's whole collection, with every write that was
// complete when it was called, and returns the version of that list. It tries until it has
// succeeded or ctx has ended. begin is called before each attempt, and returns the Visitor
// for that attempt.
func (s *Stream) List(ctx context.Context, begin func() Visitor) (version string, err error) {
	calledAt := time.Now()
	err = s.ask(ctx, func(e *endpoint) (err error) {
		version, err = e.listSince(ctx, calledAt, begin)
		return err
	}, func(error) bool { return true })
	return version, err
}

// A consistentRead says that every write to a resource before sentAt is at or below version.
type consistentRead struct {
	sentAt  time.Time
	version string
}

// listSince lists the collection with every write from before the given time.
//
// Usually that is one consistent list. But a whole list of any version is as good, if it turns
// out to be no older than a consistent read that was sent after that time. A watch cache
// answers such a list at once and in one piece, which matters in two cases:
//
//   - The collection has more than one page. A watch cache walks all the remaining objects for
//     each page, and before Kubernetes 1.34 pages come from etcd.
//   - The resource has an informer in each of many namespaces. On a busy cluster, each
//     consistent read waits for up to 100 ms until the watch cache has heard from etcd.
func (e *endpoint) listSince(ctx context.Context, since time.Time, begin func() Visitor) (string, error) {
	visit, shared := begin(), &e.resource().read
	read := shared.Load()
	if read == nil || !read.sentAt.After(since) {
		sentAt, objects := time.Now(), map[cache.ObjectName]string{}
		first, err := e.page(ctx, url.Values{"limit": {pageSize}}, func(name cache.ObjectName, version string) { objects[name] = version })
		if err != nil {
			return "", err
		}
		read = &consistentRead{sentAt, first.version}
		shared.Store(read)
		if first.next == "" { // this page is the whole list
			for name, version := range objects {
				visit(name, version)
			}
			return first.version, nil
		}
	}

	version, err := e.list(ctx, url.Values{"resourceVersion": {"0"}}, visit)
	if err != nil || AtLeast(version, read.version) {
		return version, err
	}
	// etcd has served the consistent read, and nothing moves a quiet watch cache forward. So a
	// request for "not older than" would only fail after three seconds.
	return e.list(ctx, url.Values{}, begin())
}

// list reads page by page, and returns the version of the list.
func (e *endpoint) list(ctx context.Context, query url.Values, visit Visitor) (string, error) {
	query.Set("limit", pageSize)
	first, err := e.page(ctx, query, visit)
	for p := first; err == nil && p.next != ""; {
		p, err = e.page(ctx, url.Values{"limit": {pageSize}, "continue": {p.next}}, visit)
	}
	return first.version, err
}

func ignore(cache.ObjectName, string) {}

// AwaitListPermission returns once a list is not forbidden, and passes each refusal to
// report. A streaming list takes only the watch verb, so an informer can sync without
// that permission. version is one that the informer has reached.
func (s *Stream) AwaitListPermission(ctx context.Context, version string, report func(error)) error {
	if s.hasListed.Load() {
		return nil
	}
	// The watch cache has this version already, so the request costs little.
	query := url.Values{
		"limit": {"1"}, "resourceVersion": {cmp.Or(version, "0")},
		"resourceVersionMatch": {string(metav1.ResourceVersionMatchNotOlderThan)},
	}
	_ = s.ask(ctx, func(e *endpoint) error {
		ctx, cancel := context.WithTimeout(ctx, permissionTimeout)
		defer cancel()
		_, err := e.page(ctx, query, ignore)
		return err
	}, func(err error) bool {
		// Any other failure says nothing about the permission, and may pass.
		isForbidden := AnswerOf(err).Code == http.StatusForbidden
		if isForbidden {
			report(err)
		}
		return isForbidden
	})
	return ctx.Err()
}

// checkForRestore asks whether the server's version is below the one from which a watch
// has just resumed. After a restore of etcd such a watch is accepted, and delivers
// nothing until the server has caught up with it.
func (s *Stream) checkForRestore(ctx context.Context, e *endpoint, resumedFrom string) {
	var first page
	_ = s.ask(ctx, func(e *endpoint) (err error) {
		first, err = e.page(ctx, url.Values{"limit": {"1"}}, ignore)
		return err
	}, func(err error) bool { return AnswerOf(err).mayPass() })
	if ctx.Err() != nil {
		return // the next watch asks again
	}
	s.mayBeRestored.Store(false)
	if !IsBefore(first.version, resumedFrom) {
		return
	}
	s.Doubt()
	e.server.foundStalledWatch()
	s.relistUnlessPending(Ahead(resumedFrom, first.version))
}

// Ahead is the reason to rebuild a store whose version the server has not reached.
func Ahead(store, server string) error {
	return fmt.Errorf("it is at version %s and the server at %s, as after a restore of etcd", store, server)
}
