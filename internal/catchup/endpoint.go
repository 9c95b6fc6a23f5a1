package catchup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	// pageSize is the one that reflectors use.
	pageSize = 500
	// answerTimeout is a little more than the API server's own limit on a request.
	answerTimeout = 70 * time.Second
	// absentName is for a list that is wanted only for its version. It does no harm if
	// an object has this name.
	absentName = "stepdown-version-check"

	asObject = ";g=meta.k8s.io;v=v1;as=PartialObjectMetadata"
	asList   = asObject + "List"
	// An aggregated API may offer only plain JSON.
	acceptList  = runtime.ContentTypeProtobuf + asList + "," + runtime.ContentTypeJSON + asList + "," + runtime.ContentTypeJSON
	acceptWatch = runtime.ContentTypeJSON + asObject + "," + runtime.ContentTypeJSON
)

var errNoAnswer = errors.New("the server did not answer in time")

// A listEndpoint is the collection that an informer lists and watches, and the way
// to reach it. All of it is copied from the informer's latest request, so a check
// always uses the informer's own host, connection pool and credentials.
type listEndpoint struct {
	server    *server
	transport http.RoundTripper
	header    http.Header
	url       url.URL
	// selectors are the query parameters that choose the objects.
	selectors url.Values

	// timeout limits how long a list may go without receiving anything.
	timeout time.Duration
	// onConn, if set, is told which connection each request uses.
	onConn func(net.Conn)
}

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

// resourceOf reads the path from its end, since a proxy may have put a prefix on it.
func resourceOf(u *url.URL) (_ schema.GroupVersionResource, namespace string) {
	segments := strings.Split(u.Path, "/")
	fromEnd := func(n int) string { return segments[max(0, len(segments)-n)] }

	depth := 0
	if fromEnd(3) == "namespaces" {
		namespace, depth = fromEnd(2), 2
	}
	resource := schema.GroupVersionResource{Version: fromEnd(depth + 2), Resource: fromEnd(1)}
	if fromEnd(depth+4) == "apis" {
		resource.Group = fromEnd(depth + 3)
	}
	return resource, namespace
}

// resourcePath is the path of the collection without its namespace.
func (e *listEndpoint) resourcePath() string {
	resource, namespace := resourceOf(&e.url)
	if namespace == "" {
		return e.url.Path
	}
	return strings.TrimSuffix(e.url.Path, "namespaces/"+namespace+"/"+resource.Resource) + resource.Resource
}

// String names the resource as kubectl would, and its namespace.
func (e *listEndpoint) String() string {
	resource, namespace := resourceOf(&e.url)
	if namespace == "" {
		return resource.GroupResource().String()
	}
	return resource.GroupResource().String() + " in namespace " + namespace
}

// list calls visit for each object, page by page, and returns the version of the
// list. An empty resourceVersion asks for a consistent read.
func (e *listEndpoint) list(ctx context.Context, resourceVersion string, visit visitor) (version string, err error) {
	query := url.Values{"limit": {strconv.Itoa(pageSize)}}
	if resourceVersion != "" {
		query.Set("resourceVersion", resourceVersion)
	}
	first, err := e.page(ctx, query, visit)
	query.Del("resourceVersion")
	for p := first; err == nil && p.next != ""; {
		query.Set("continue", p.next)
		p, err = e.page(ctx, query, visit)
	}
	return first.version, err
}

// currentVersion learns the server's version from a consistent list of at most one
// object. namespace is that of any object in the collection, or empty if they have none.
//
// A watch cache collects the whole collection before it applies a limit, but it looks
// up a single name directly. Either way the list has the version of the whole resource.
// So currentVersion asks for a name that no object is expected to have. An aggregated
// API may answer that with any error, and a Role may not allow it. Then it relies on the limit.
func (e *listEndpoint) currentVersion(ctx context.Context, namespace string) (string, error) {
	terms := append([]string{"metadata.name=" + absentName}, e.selectors["fieldSelector"]...)
	if namespace != "" {
		terms = append(terms, "metadata.namespace="+namespace)
	}
	ignore := func(string, string) {}
	p, err := e.page(ctx, url.Values{"limit": {"1"}, "fieldSelector": {strings.Join(terms, ",")}}, ignore)
	if a := answerOf(err); a.code != 0 && !a.isOverload() || err == nil && p.version == "" {
		p, err = e.page(ctx, url.Values{"limit": {"1"}}, ignore)
	}
	return p.version, err
}

func (e *listEndpoint) page(ctx context.Context, query url.Values, visit visitor) (page, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	idle := time.AfterFunc(e.timeout, func() { cancel(errNoAnswer) })
	defer idle.Stop()

	resp, err := e.get(ctx, query, acceptList)
	if err != nil {
		return page{}, causeOr(ctx, err)
	}
	defer resp.Body.Close()
	scan := scanJSON
	if strings.HasPrefix(resp.Header.Get("Content-Type"), runtime.ContentTypeProtobuf) {
		scan = scanProtobuf
	}
	p, err := scan(notifyingReader{resp.Body, func() { idle.Reset(e.timeout) }}, visit)
	return p, causeOr(ctx, err)
}

// lastChange replays the changes after the version since, until the replay has
// reached the version current. It returns the version of the last change, or since
// if there was none. On a quiet resource only a bookmark gets the replay there, and
// the server does not have to send one.
func (e *listEndpoint) lastChange(ctx context.Context, since, current string) (version string, err error) {
	if !atLeast(current, since) {
		return "", fmt.Errorf("the version %q does not come before %q", since, current)
	}
	resp, err := e.get(ctx, url.Values{
		"watch": {"true"}, "resourceVersion": {since}, "allowWatchBookmarks": {"true"},
		"timeoutSeconds": {"3"}, // the server sends a bookmark two seconds before the end
	}, acceptWatch)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()

	for events, seen := json.NewDecoder(resp.Body), since; !atLeast(seen, current); {
		var event struct {
			Type   watch.EventType
			Object object
		}
		if err := events.Decode(&event); err != nil {
			return "", fmt.Errorf("reading the watch: %w", err)
		}
		switch seen = event.Object.Metadata.ResourceVersion; event.Type {
		case watch.Added, watch.Modified, watch.Deleted:
			since = seen
		case watch.Bookmark:
		default:
			return "", fmt.Errorf("the watch sent an event of type %q", event.Type)
		}
	}
	return since, nil
}

func (e *listEndpoint) get(ctx context.Context, query url.Values, accept string) (*http.Response, error) {
	if e.onConn != nil {
		ctx = traceConn(ctx, e.onConn)
	}
	all, target := maps.Clone(e.selectors), e.url
	maps.Copy(all, query)
	target.RawQuery = all.Encode()
	req, err := http.NewRequestWithContext(passThrough(ctx), http.MethodGet, target.String(), nil)
	if err != nil {
		return nil, err
	}
	req.Header = e.header.Clone()
	req.Header.Set("Accept", accept)
	req.Header.Set("Accept-Encoding", "identity") // within a cluster, gzip takes longer than it saves

	resp, err := e.transport.RoundTrip(req)
	if err == nil && resp.StatusCode != http.StatusOK {
		return nil, readAnswer(resp)
	}
	return resp, err
}

func traceConn(ctx context.Context, onConn func(net.Conn)) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { onConn(info.Conn) }})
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
