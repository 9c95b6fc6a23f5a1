package catchup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

// This file follows informers that something else has started.
//
// Their requests carry no mark. So the tap keeps a list of the open watches that
// look like a reflector's, and a Factory looks there for the one watch that fits
// each of its informers. It then ends that watch. The reflector opens another with
// the same context and address, which the tap passes to the informer's stream.

var (
	errAdopting  = errors.New("its watch is being taken over")
	errAmbiguous = errors.New("something else has started it, and its requests cannot be told from those of another informer: " +
		"leave it to informers.Factory to start the factory")
)

// A watchKey is what stays the same from one request of a reflector to the next.
type watchKey struct {
	tap        *tap
	stop       <-chan struct{}
	collection string
	asMetadata bool
}

func keyOf(t *tap, req *http.Request) watchKey {
	collection := *req.URL
	collection.RawQuery = selectorsOf(req.URL).Encode()
	stop := req.Context().Done()
	if _, ok := req.Context().Deadline(); ok {
		stop = nil // a client with a timeout gives each request a context of its own
	}
	return watchKey{t, stop, collection.String(), strings.Contains(req.Header.Get("Accept"), "as=PartialObjectMetadata")}
}

// A foreignWatch is the response body of a watch that no stream owns.
type foreignWatch struct {
	io.ReadCloser
	key      watchKey
	endpoint *listEndpoint
	openedAt time.Time
	ctx      context.Context
	cancel   context.CancelCauseFunc
	kind     atomic.Pointer[string] // nil until it has been discovered
}

// foreign is global because a factory does not lead to its client's tap.
var foreign struct {
	mu      sync.Mutex
	open    map[*foreignWatch]struct{}
	adopted map[watchKey]*stream
}

// adoptedStream returns the stream that has adopted the reflector behind req, or nil.
func adoptedStream(t *tap, req *http.Request) (s *stream) {
	foreign.mu.Lock()
	if len(foreign.adopted) > 0 {
		s = foreign.adopted[keyOf(t, req)]
	}
	foreign.mu.Unlock()
	// The program may use the same context and address for requests of its own.
	if s == nil || s.isWatching() || !req.URL.Query().Has("resourceVersion") && !isReflectorWatch(req) {
		return nil
	}
	return s
}

// isReflectorWatch goes by the timeout, which a reflector always sets.
func isReflectorWatch(req *http.Request) bool {
	return strings.Contains(req.URL.RawQuery, "watch=true") && strings.Contains(req.URL.RawQuery, "timeoutSeconds=")
}

// noteWatch sends req unchanged, and lists its watch for as long as it is open.
func noteWatch(t *tap, req *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	resp, err := t.next.RoundTrip(req.WithContext(passThrough(ctx)))
	if err != nil {
		cancel(nil)
		return nil, err
	}
	w := &foreignWatch{ReadCloser: resp.Body, key: keyOf(t, req), endpoint: t.endpointOf(req), openedAt: time.Now(), ctx: ctx, cancel: cancel}
	resp.Body = w

	foreign.mu.Lock()
	defer foreign.mu.Unlock()
	if foreign.open == nil {
		foreign.open, foreign.adopted = map[*foreignWatch]struct{}{}, map[watchKey]*stream{}
	}
	foreign.open[w] = struct{}{}
	return resp, nil
}

func (w *foreignWatch) Read(p []byte) (int, error) {
	n, err := w.ReadCloser.Read(p)
	if err != nil && errors.Is(context.Cause(w.ctx), errRestart) {
		err = io.EOF
	}
	return n, err
}

func (w *foreignWatch) Close() error {
	foreign.mu.Lock()
	delete(foreign.open, w)
	foreign.mu.Unlock()
	w.cancel(nil)
	return w.ReadCloser.Close()
}

// adopt takes one step towards passing the requests of i, which has synced, to its
// stream. It returns the reason why they do not arrive there yet.
func adopt(ctx context.Context, i *Informer, m member, namespace *string) error {
	foreign.mu.Lock()
	watches, isAdopted := slices.Collect(maps.Keys(foreign.open)), slices.Contains(slices.Collect(maps.Values(foreign.adopted)), i.stream)
	foreign.mu.Unlock()
	if isAdopted {
		return errAdopting
	}

	var fitting []*foreignWatch
	for _, w := range watches {
		if _, in := resourceOf(&w.endpoint.url); w.ctx.Err() != nil || namespace != nil && in != "" && in != *namespace {
			continue
		}
		if fits, err := w.fits(ctx, m); err != nil {
			return fmt.Errorf("looking for its watch: %w", err)
		} else if fits {
			fitting = append(fitting, w)
		}
	}
	// A watch of all namespaces fits a factory of one only if the resource has none.
	inNamespace := func(w *foreignWatch) bool { _, in := resourceOf(&w.endpoint.url); return in != "" }
	if namespace != nil && slices.ContainsFunc(fitting, inNamespace) {
		fitting = slices.DeleteFunc(fitting, func(w *foreignWatch) bool { return !inNamespace(w) })
	}

	switch {
	case len(fitting) == 0:
		return errUntapped
	case len(fitting) > 1:
		return errAmbiguous
	case time.Since(fitting[0].openedAt) >= minWatchAge:
		foreign.mu.Lock()
		foreign.adopted[fitting[0].key] = i.stream
		foreign.mu.Unlock()
		fitting[0].cancel(errRestart)
	}
	return errAdopting
}

func forgetAdopted(s *stream) {
	foreign.mu.Lock()
	defer foreign.mu.Unlock()
	maps.DeleteFunc(foreign.adopted, func(_ watchKey, adopter *stream) bool { return adopter == s })
}

// fits reports whether w watches the resource of m, in the form that m stores it.
func (w *foreignWatch) fits(ctx context.Context, m member) (bool, error) {
	resource, _ := resourceOf(&w.endpoint.url)
	if m.goType == nil {
		storesMetadata := strings.Contains(m.informer.HasSyncedChecker().Name(), "PartialObjectMetadata")
		return resource == m.resource && w.key.asMetadata == storesMetadata, nil
	}
	if w.key.asMetadata {
		return false, nil
	}
	kind, err := w.discoverKind(ctx)
	if err != nil || kind != m.goType.Elem().Name() {
		return false, err
	}
	// Two groups can have a kind of the same name. For built-in types we know which is which.
	object, _ := reflect.TypeAssert[runtime.Object](reflect.New(m.goType.Elem()))
	known, _, err := scheme.Scheme.ObjectKinds(object)
	return err != nil || slices.Contains(known, resource.GroupVersion().WithKind(kind)), nil
}

// discoverKind asks the server for the kind of the watched resource, once.
func (w *foreignWatch) discoverKind(ctx context.Context) (string, error) {
	if kind := w.kind.Load(); kind != nil {
		return *kind, nil
	}
	ctx, cancel := context.WithTimeout(ctx, firstListTimeout)
	defer cancel()

	e := *w.endpoint
	resource, namespace := resourceOf(&e.url)
	e.selectors, e.url.Path = url.Values{}, strings.TrimSuffix(e.url.Path, "/"+resource.Resource)
	if namespace != "" {
		e.url.Path = strings.TrimSuffix(e.url.Path, "/namespaces/"+namespace)
	}
	resp, err := e.get(ctx, nil, runtime.ContentTypeJSON)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	var list metav1.APIResourceList
	if err := json.NewDecoder(resp.Body).Decode(&list); err != nil {
		return "", fmt.Errorf("reading the discovery document of %s: %w", resource.GroupVersion(), err)
	}
	var kind string
	if n := slices.IndexFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == resource.Resource }); n >= 0 {
		kind = list.APIResources[n].Kind
	}
	w.kind.Store(&kind)
	return kind, nil
}
