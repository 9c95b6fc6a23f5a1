package tap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

const (
	// answerTimeout is a little more than the API server's own limit on a request.
	answerTimeout = 70 * time.Second

	asMetadata = "as=PartialObjectMetadata"
	asList     = ";g=meta.k8s.io;v=v1;" + asMetadata + "List"
	// An aggregated API may offer only plain JSON.
	acceptList = runtime.ContentTypeProtobuf + asList + "," + runtime.ContentTypeJSON + asList + "," + runtime.ContentTypeJSON
)

var errNoAnswer = errors.New("the server did not answer in time")

// A Collection is what an informer lists and watches, apart from its selectors.
type Collection struct {
	Resource schema.GroupVersionResource
	// Namespace is empty for all namespaces.
	Namespace string
	// MetadataOnly is true if the informer asks for PartialObjectMetadata.
	MetadataOnly bool
}

// collectionOf reads the path from its end, since a proxy may have put a prefix on it.
func collectionOf(req *http.Request) Collection {
	segments := strings.Split(req.URL.Path, "/")
	fromEnd := func(n int) string { return segments[max(0, len(segments)-n)] }

	c, depth := Collection{MetadataOnly: strings.Contains(req.Header.Get("Accept"), asMetadata)}, 0
	if fromEnd(3) == "namespaces" {
		c.Namespace, depth = fromEnd(2), 2
	}
	c.Resource.Version, c.Resource.Resource = fromEnd(depth+2), fromEnd(1)
	if fromEnd(depth+4) == "apis" {
		c.Resource.Group = fromEnd(depth + 3)
	}
	return c
}

// String names the resource as kubectl would, and its namespace.
func (c Collection) String() string {
	if c.Namespace == "" {
		return c.Resource.GroupResource().String()
	}
	return c.Resource.GroupResource().String() + " in namespace " + c.Namespace
}

// selectorsOf returns the query parameters that choose the objects.
func selectorsOf(u *url.URL) url.Values {
	selectors := u.Query()
	for _, other := range []string{
		"watch", "allowWatchBookmarks", "sendInitialEvents", "resourceVersion", "resourceVersionMatch",
		"limit", "continue", "timeout", "timeoutSeconds",
	} {
		selectors.Del(other)
	}
	return selectors
}

// An endpoint is a collection and the way to reach it. All of it is copied from one of
// the informer's requests, so the tap's own requests use the informer's host, selectors,
// connection pool and credentials.
type endpoint struct {
	Collection
	server    *server
	transport http.RoundTripper
	header    http.Header
	url       url.URL
}

// groupPath is the path of the API group and version, with any prefix that a proxy needs.
func (e *endpoint) groupPath() string {
	path := strings.TrimSuffix(e.url.Path, "/"+e.Resource.Resource)
	if e.Namespace != "" {
		path = strings.TrimSuffix(path, "/namespaces/"+e.Namespace)
	}
	return path
}

// page reads one page of the collection's metadata. It fails if nothing arrives for
// answerTimeout, but a list that keeps arriving may take any time.
func (e *endpoint) page(ctx context.Context, query url.Values, visit Visitor) (page, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	idle := time.AfterFunc(answerTimeout, func() { cancel(errNoAnswer) })
	defer idle.Stop()

	target, all := e.url, selectorsOf(&e.url)
	maps.Copy(all, query)
	target.RawQuery = all.Encode()
	resp, err := e.get(ctx, target, acceptList)
	if err != nil {
		return page{}, causeOr(ctx, err)
	}
	defer resp.Body.Close()
	scan := scanJSON
	if strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeProtobuf) {
		scan = scanProtobuf
	}
	p, err := scan(notifyingReader{resp.Body, func() { idle.Reset(answerTimeout) }}, visit)
	return p, causeOr(ctx, err)
}

// DiscoverKind asks the server for the kind of the stream's resource. It is empty if the
// server does not know the resource. The tap must have seen a request.
func (s *Stream) DiscoverKind(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	e := s.endpoint.Load()
	resp, err := e.get(ctx, url.URL{Scheme: e.url.Scheme, Host: e.url.Host, Path: e.groupPath()}, runtime.ContentTypeJSON)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	var list metav1.APIResourceList
	if err := json.NewDecoder(resp.Body).Decode(&list); err != nil {
		return "", fmt.Errorf("reading the discovery document of %s: %w", e.Resource.GroupVersion(), err)
	}
	for _, resource := range list.APIResources {
		if resource.Name == e.Resource.Resource {
			return resource.Kind, nil
		}
	}
	return "", nil
}

func (e *endpoint) get(ctx context.Context, target url.URL, accept string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(passThrough(ctx), http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}
	req.Header = e.header.Clone()
	req.Header.Set("Accept", accept)
	req.Header.Set("Accept-Encoding", "identity")                        // within a cluster, gzip takes longer than it saves
	req.Header.Set("User-Agent", e.header.Get("User-Agent")+"/catch-up") // for the audit log

	resp, err := e.transport.RoundTrip(req)
	if err == nil && resp.StatusCode != http.StatusOK {
		return nil, readAnswer(resp)
	}
	return resp, err
}

// causeOr replaces a non-nil err with the reason why ctx ended, if it has.
func causeOr(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// A notifyingReader calls onData each time that it reads something.
type notifyingReader struct {
	io.Reader
	onData func()
}

func (r notifyingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if n > 0 {
		r.onData()
	}
	return n, err
}
